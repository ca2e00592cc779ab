//! Joins the CRCs of consecutive pieces into the CRC of the whole, without their bytes.
//!
//! `crc_fast::checksum_combine` does this with bit matrices, which takes about as long as the CRC of a block itself.
//! Multiplying polynomials takes microseconds.

use crc_fast::CrcAlgorithm;
use mega_remote::Algorithm;

/// The parameters of a reflected CRC whose initial value and final XOR are all ones. Every store's CRC is of this kind.
#[derive(Clone, Copy, Debug)]
pub(super) struct CrcKind {
    algorithm: CrcAlgorithm,
    bits: u32,
    /// Reflected: the top bit stands for x^0.
    polynomial: u64,
}

impl CrcKind {
    /// The parameters of `algorithm`, or `None` if it is a hash.
    pub fn of(algorithm: Algorithm) -> Option<Self> {
        let (algorithm, bits, polynomial) = match algorithm {
            Algorithm::Crc32 => (CrcAlgorithm::Crc32IsoHdlc, 32, 0xedb8_8320),
            Algorithm::Crc32c => (CrcAlgorithm::Crc32Iscsi, 32, 0x82f6_3b78),
            Algorithm::Crc64Nvme => (CrcAlgorithm::Crc64Nvme, 64, 0x9a6c_9329_ac4b_c9b5),
            Algorithm::Sha256 | Algorithm::Sha1 | Algorithm::Md5 | Algorithm::GitBlob => return None,
        };
        Some(Self { algorithm, bits, polynomial })
    }

    pub fn digest(self) -> crc_fast::Digest {
        crc_fast::Digest::new(self.algorithm)
    }

    /// `crc` in big-endian bytes, as a store writes it.
    pub fn to_bytes(self, crc: u64) -> Vec<u8> {
        crc.to_be_bytes()[8 - self.bits as usize / 8..].to_vec()
    }

    /// The CRC of two pieces together, of which the second has `second_len` bytes.
    pub fn join(self, first: u64, second: u64, second_len: u64) -> u64 {
        // Each byte that follows the first piece multiplies its CRC by x^8.
        let mut power = 1 << (self.bits - 1 - 8);
        let mut shifted = first;
        let mut bytes = second_len;
        while bytes > 0 {
            if bytes & 1 == 1 {
                shifted = self.multiply(shifted, power);
            }
            power = self.multiply(power, power);
            bytes >>= 1;
        }
        shifted ^ second
    }

    /// The product of two polynomials, modulo this CRC's.
    fn multiply(self, a: u64, mut b: u64) -> u64 {
        let mut product = 0;
        for bit in (0..self.bits).rev() {
            product ^= b * (a >> bit & 1);
            b = (b >> 1) ^ (self.polynomial * (b & 1));
        }
        product
    }
}

/// The CRC-32C of two pieces together, of which the second has `second_len` bytes.
pub(crate) fn join_crc32c(first: u32, second: u32, second_len: u64) -> u32 {
    let kind = CrcKind::of(Algorithm::Crc32c).expect("it is a CRC");
    kind.join(first.into(), second.into(), second_len) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joining_agrees_with_the_library_for_any_length() {
        let mut random = fastrand::Rng::with_seed(1);
        for kind in [Algorithm::Crc32, Algorithm::Crc32c, Algorithm::Crc64Nvme].map(|it| CrcKind::of(it).unwrap()) {
            for bits in 1..44 {
                let [first, second] = [(); 2].map(|()| random.u64(..) >> (64 - kind.bits));
                let len = random.u64(1..1 << bits);
                assert_eq!(
                    kind.join(first, second, len),
                    crc_fast::checksum_combine(kind.algorithm, first, second, len)
                );
            }
        }
    }
}
