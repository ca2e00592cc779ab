//! SHA-256's compression function on two states at once, with x86's SHA instructions.
#![allow(unsafe_code)]

pub(super) use sha2::block_api::compress256 as compress;

pub(super) type State = [u32; 8];
pub(super) type Block = [u8; 64];

/// Whether [`compress_two`] is faster than two calls of [`compress`].
pub(super) fn is_pairing_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Adds each list of `blocks` to its state. The two must be of one length.
pub(super) fn compress_two(states: [&mut State; 2], blocks: [&[Block]; 2]) {
    assert_eq!(blocks[0].len(), blocks[1].len());
    #[cfg(target_arch = "x86_64")]
    if is_pairing_faster() {
        // SAFETY: the processor has the function's features.
        return unsafe { x86::compress_two(states, blocks) };
    }
    for (state, blocks) in states.into_iter().zip(blocks) {
        compress(state, blocks);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __m128i, _mm_add_epi32, _mm_alignr_epi8, _mm_set_epi64x, _mm_sha256msg1_epu32, _mm_sha256msg2_epu32,
        _mm_sha256rnds2_epu32, _mm_shuffle_epi8, _mm_shuffle_epi32,
    };
    use std::mem::transmute;

    use super::{Block, State};

    /// The constants of FIPS 180-4, four rounds' in each.
    // SAFETY: any bits are a valid vector.
    const CONSTANTS: [__m128i; 16] = unsafe {
        transmute::<[u32; 64], _>([
            0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5, 0xd807aa98,
            0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786,
            0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8,
            0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13,
            0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819,
            0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a,
            0x5b9cca4f, 0x682e6ff3, 0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
            0xc67178f2,
        ])
    };

    /// One message's working variables, in the order that the instructions want, and the last 16 words of its schedule.
    #[derive(Clone, Copy)]
    struct Lane {
        abef: __m128i,
        cdgh: __m128i,
        words: [__m128i; 4],
    }

    impl Lane {
        fn new(&[a, b, c, d, e, f, g, h]: &State) -> Self {
            // SAFETY: any bits are a valid vector.
            let [abef, cdgh] = unsafe { transmute::<State, [__m128i; 2]>([f, e, b, a, h, g, d, c]) };
            Self { abef, cdgh, words: [abef; 4] }
        }

        fn state(&self) -> State {
            // SAFETY: any bits are valid numbers.
            let [f, e, b, a, h, g, d, c] = unsafe { transmute::<[__m128i; 2], State>([self.abef, self.cdgh]) };
            [a, b, c, d, e, f, g, h]
        }

        #[inline]
        #[target_feature(enable = "sha,sse4.1")]
        fn begin(&mut self, block: &Block) {
            let from_big_endian = _mm_set_epi64x(0x0c0d_0e0f_0809_0a0b, 0x0405_0607_0001_0203);
            // SAFETY: any bits are a valid vector.
            let [a, b, c, d] = unsafe { transmute::<Block, [__m128i; 4]>(*block) };
            let swap = |words| _mm_shuffle_epi8(words, from_big_endian);
            self.words = [swap(a), swap(b), swap(c), swap(d)];
        }

        /// The four rounds from `4 * STEP`.
        #[inline]
        #[target_feature(enable = "sha,sse4.1")]
        fn four_rounds<const STEP: usize>(&mut self) {
            let [a, b, c, d] = self.words;
            let mut next = a;
            if STEP >= 4 {
                next = _mm_sha256msg2_epu32(_mm_add_epi32(_mm_sha256msg1_epu32(a, b), _mm_alignr_epi8::<4>(d, c)), d);
            }
            self.words = [b, c, d, next];
            let sums = _mm_add_epi32(next, CONSTANTS[STEP]);
            self.cdgh = _mm_sha256rnds2_epu32(self.cdgh, self.abef, sums);
            self.abef = _mm_sha256rnds2_epu32(self.abef, self.cdgh, _mm_shuffle_epi32::<0x0e>(sums));
        }

        #[inline]
        #[target_feature(enable = "sha,sse4.1")]
        fn end(&mut self, before: &Self) {
            self.abef = _mm_add_epi32(self.abef, before.abef);
            self.cdgh = _mm_add_epi32(self.cdgh, before.cdgh);
        }
    }

    #[target_feature(enable = "sha,sse4.1")]
    pub(super) fn compress_two([first_state, second_state]: [&mut State; 2], blocks: [&[Block]; 2]) {
        let (mut first, mut second) = (Lane::new(first_state), Lane::new(second_state));
        for (first_block, second_block) in blocks[0].iter().zip(blocks[1]) {
            let before = (first, second);
            first.begin(first_block);
            second.begin(second_block);
            // Written out, so that everything stays in registers.
            macro_rules! steps {
                ($($step:literal)*) => { $(first.four_rounds::<$step>(); second.four_rounds::<$step>();)* };
            }
            steps!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
            first.end(&before.0);
            second.end(&before.1);
        }
        (*first_state, *second_state) = (first.state(), second.state());
    }
}
