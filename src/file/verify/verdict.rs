//! What a read can say about the bytes that it returns.

use std::sync::{Arc, OnceLock};

use serde::Serialize;

/// Whose checksums the bytes of a file were compared with. It serialises, and displays, in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CheckedBy {
    /// Its model's signature, by way of a hash for each block that the signature vouches for.
    Signature,
    /// The hashes in the manifest beside it.
    Manifest,
    /// The hub's hash of it.
    Hub,
    /// The checksum that its store keeps of it.
    Store,
    /// Its own checksums, as a MEGA or ZIP file has.
    File,
    /// Nobody's, for at least some of the bytes.
    None,
}

impl std::fmt::Display for CheckedBy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What a read knows about the bytes that it is about to return from one file.
pub(crate) struct Evidence {
    /// They were all checked block by block on their way, or a transfer has just read the whole file. Mapped pages are
    /// not, nor is what a driver reads from a local file.
    pub were_seen: bool,
    /// They have all passed the checksums that the file holds itself.
    pub passed_own_checksums: bool,
}

/// Whose checksums the bytes of one read were compared with.
#[derive(Clone)]
pub(crate) enum Verdict {
    Final(CheckedBy),
    /// They are unchecked so far. The cell is set if later reads complete the file, and it passes.
    Pending(Arc<OnceLock<CheckedBy>>),
}

impl Verdict {
    /// The verdict at this moment.
    pub fn so_far(&self) -> CheckedBy {
        match self {
            Self::Final(checked_by) => *checked_by,
            Self::Pending(outcome) => outcome.get().copied().unwrap_or(CheckedBy::None),
        }
    }

    /// The verdict on the bytes of two reads together: unchecked if either read's are, and otherwise this one.
    pub fn and(self, later: Self) -> Self {
        if later.so_far() != CheckedBy::None {
            return self;
        }
        if self.so_far() != CheckedBy::None {
            return later;
        }
        match (&self, &later) {
            (Self::Pending(first), Self::Pending(second)) if Arc::ptr_eq(first, second) => self,
            _ => Self::Final(CheckedBy::None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_unchecked_read_makes_both_unchecked() {
        let checked = Verdict::Final(CheckedBy::Store);
        let unchecked = Verdict::Final(CheckedBy::None);
        assert_eq!(checked.clone().and(checked.clone()).so_far(), CheckedBy::Store);
        assert_eq!(checked.clone().and(unchecked.clone()).so_far(), CheckedBy::None);
        assert_eq!(unchecked.and(checked).so_far(), CheckedBy::None);
    }

    #[test]
    fn pending_reads_pass_together_only_if_they_wait_for_the_same_file() {
        let outcome = Arc::new(OnceLock::new());
        let pending = || Verdict::Pending(outcome.clone());
        let same_file = pending().and(pending());
        let other_file = pending().and(Verdict::Pending(Arc::default()));
        let with_unchecked = pending().and(Verdict::Final(CheckedBy::None));
        assert_eq!(same_file.so_far(), CheckedBy::None);

        outcome.set(CheckedBy::Hub).unwrap();
        assert_eq!(same_file.so_far(), CheckedBy::Hub);
        assert_eq!(other_file.so_far(), CheckedBy::None);
        assert_eq!(with_unchecked.so_far(), CheckedBy::None);
    }
}
