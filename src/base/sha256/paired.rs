//! Hashers that find a partner by themselves.
//!
//! A thread takes pieces of many replies in turn. So it sets one hasher's piece aside, and hashes it along with the
//! next piece that another hasher is given.

use std::cell::Cell;
use std::sync::{Arc, Mutex, Weak};

use super::rounds::{Block, State, compress, compress_two, is_pairing_faster};
use crate::base::runtime::locked;

const INITIAL: State = [0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19];
const BLOCK: usize = 64;
/// With more bytes set aside than this, they would leave the core's cache, so they are hashed alone.
const MAX_WAITING: usize = 1 << 20;

thread_local! {
    /// The message whose bytes this thread has last set aside.
    static WAITING: Cell<Weak<Mutex<Message>>> = const { Cell::new(Weak::new()) };
}

/// The hashes of two whole messages.
pub(crate) fn hash_two(bytes: [&[u8]; 2]) -> [[u8; 32]; 2] {
    let (mut first, mut second) = (Message::new(), Message::new());
    let len = bytes[0].len().min(bytes[1].len()) / BLOCK * BLOCK;
    compress_two([&mut first.state, &mut second.state], bytes.map(|bytes| bytes[..len].as_chunks().0));
    [(first, bytes[0]), (second, bytes[1])].map(|(mut message, bytes)| {
        message.hashed = len as u64;
        message.add_alone(&bytes[len..]);
        message.finish()
    })
}

/// A message that is being hashed.
struct Message {
    state: State,
    /// How many bytes `state` has had.
    hashed: u64,
    /// The bytes that follow those.
    waiting: Vec<u8>,
}

impl Message {
    fn new() -> Self {
        Self { state: INITIAL, hashed: 0, waiting: Vec::new() }
    }

    /// Hashes what is waiting and then `bytes`, up to their last whole block.
    fn add_alone(&mut self, mut bytes: &[u8]) {
        self.fill_last_block(&mut bytes);
        compress(&mut self.state, self.waiting.as_chunks().0);
        self.take_waiting(self.waiting.len() / BLOCK * BLOCK);
        let (blocks, rest) = bytes.as_chunks();
        compress(&mut self.state, blocks);
        self.hashed += (blocks.len() * BLOCK) as u64;
        self.waiting.extend_from_slice(rest);
    }

    /// Hashes what is waiting and then `bytes`, for as long as `other` has bytes waiting. Returns the rest of `bytes`.
    fn add_with<'a>(&mut self, mut bytes: &'a [u8], other: &mut Self) -> &'a [u8] {
        self.fill_last_block(&mut bytes);
        let mut theirs = other.waiting.as_chunks().0;
        let before = theirs.len();
        let mut pair = |ours: &[Block]| {
            let count = ours.len().min(theirs.len());
            compress_two([&mut self.state, &mut other.state], [&ours[..count], &theirs[..count]]);
            theirs = &theirs[count..];
            count * BLOCK
        };
        let of_waiting = pair(self.waiting.as_chunks().0);
        let of_bytes = if of_waiting == self.waiting.len() { pair(bytes.as_chunks().0) } else { 0 };
        let of_other = (before - theirs.len()) * BLOCK;
        self.take_waiting(of_waiting);
        self.hashed += of_bytes as u64;
        other.take_waiting(of_other);
        &bytes[of_bytes..]
    }

    /// Moves so many of `bytes` to the waiting ones that those are whole blocks, or else all.
    fn fill_last_block(&mut self, bytes: &mut &[u8]) {
        let lacking = self.waiting.len().next_multiple_of(BLOCK) - self.waiting.len();
        self.waiting.extend_from_slice(bytes.split_off(..lacking.min(bytes.len())).unwrap_or_default());
    }

    /// Takes over the large buffer that `other` has just emptied, which is still in the core's cache. Both have less
    /// than a block waiting, and keep those bytes.
    fn take_buffer_of(&mut self, other: &mut Self) {
        let their_bytes = other.waiting.clone();
        let mut buffer = std::mem::replace(&mut other.waiting, their_bytes);
        buffer.clone_from(&self.waiting);
        self.waiting = buffer;
    }

    /// Notes that the first `len` waiting bytes have been hashed.
    fn take_waiting(&mut self, len: usize) {
        self.waiting.drain(..len);
        self.hashed += len as u64;
    }

    fn finish(&mut self) -> [u8; 32] {
        let len = self.hashed + self.waiting.len() as u64;
        self.waiting.push(0x80);
        self.waiting.resize((self.waiting.len() + 8).next_multiple_of(BLOCK) - 8, 0);
        self.add_alone(&(8 * len).to_be_bytes());
        let words = self.state.map(u32::to_be_bytes);
        words.as_flattened().try_into().expect("eight words are 32 bytes")
    }
}

/// A SHA-256 hasher that shares its work with the others that are fed on the same thread.
pub(crate) struct PairedHasher(Arc<Mutex<Message>>);

impl PairedHasher {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Message::new())))
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        let mut message = locked(&self.0);
        if !is_pairing_faster() {
            return message.add_alone(bytes);
        }
        // The partner is not waited for, since its own thread may be trying to lock this one.
        if let Some(partner) = WAITING.take().upgrade()
            && let Ok(mut other) = partner.try_lock()
        {
            bytes = message.add_with(bytes, &mut other);
            if other.waiting.len() >= BLOCK {
                message.waiting.extend_from_slice(bytes);
                return WAITING.set(Arc::downgrade(&partner));
            }
            if message.waiting.len() < BLOCK {
                message.take_buffer_of(&mut other);
            }
        }
        message.waiting.extend_from_slice(bytes);
        if message.waiting.len() > MAX_WAITING {
            message.add_alone(&[]);
        }
        WAITING.set(Arc::downgrade(&self.0));
    }

    pub fn finish(self) -> [u8; 32] {
        locked(&self.0).finish()
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    fn noise(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        rng.fill(&mut bytes);
        bytes
    }

    #[test]
    fn two_messages_of_any_lengths_have_their_usual_hashes() {
        let mut rng = fastrand::Rng::with_seed(11);
        for len in 0..300 {
            let other_len = rng.usize(..300);
            let (first, second) = (noise(&mut rng, len), noise(&mut rng, other_len));
            assert_eq!(
                hash_two([&first, &second]),
                [first, second].map(|bytes| <[u8; 32]>::from(Sha256::digest(bytes)))
            );
        }
    }

    #[test]
    fn hashers_that_take_turns_and_change_threads_give_the_usual_hashes() {
        let hashers: Vec<_> = (0..5).map(|_| Mutex::new((PairedHasher::new(), Sha256::new()))).collect();
        let feed = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..1500 {
                let len = if rng.u8(..) == 0 { MAX_WAITING + 7 } else { rng.usize(..2000) };
                let mut pair = locked(&hashers[rng.usize(..hashers.len())]);
                let bytes = noise(&mut rng, len);
                pair.0.update(&bytes);
                pair.1.update(&bytes);
                if rng.u8(..10) == 0 {
                    let (ours, usual) = std::mem::replace(&mut *pair, (PairedHasher::new(), Sha256::new()));
                    assert_eq!(ours.finish()[..], usual.finalize()[..]);
                }
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || feed(seed))));
    }
}
