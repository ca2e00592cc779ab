//! The hashes in manifests and journals, which are written in hexadecimal.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A hash of `N` bytes. It displays and serialises in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Hash<const N: usize>(pub [u8; N]);

/// A SHA-256 hash.
pub(crate) type Sha = Hash<32>;
/// An XXH3 hash of 128 bits. It is used only to find a chunk that is already at hand, so it need not resist forgery:
/// whatever is put together from chunks is then checked by SHA-256.
pub(crate) type ChunkHash = Hash<16>;

impl Sha {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl<const N: usize> std::fmt::Display for Hash<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl<const N: usize> Serialize for Hash<N> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Hash<N> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut bytes = [0; N];
        hex::decode_to_slice(String::deserialize(deserializer)?, &mut bytes).map_err(serde::de::Error::custom)?;
        Ok(Self(bytes))
    }
}
