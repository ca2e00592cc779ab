//! Writing to a file by way of a mapping.
//!
//! ext4 and XFS let one thread at a time `write` to a file, which caps it at a few GB/s however many cores there are.
//! Pages that are written through a mapping need no such lock, but cost more, since they are zeroed first.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::{Advice, MmapOptions, MmapRaw};

/// A range of a file, mapped for writing.
#[derive(Debug)]
pub(crate) struct MappedRange(MmapRaw);

impl MappedRange {
    pub fn new(file: &File, range: Range<u64>) -> io::Result<Self> {
        let map = MmapOptions::new().offset(range.start).len((range.end - range.start) as usize).map_raw(file)?;
        // A child's copy would keep the file's locks alive.
        map.advise(Advice::DontFork)?;
        // Small pages cost four times as much.
        map.advise(Advice::HugePage)?;
        Ok(Self(map))
    }

    /// Writes `first` and then `second` at `offset` in the range. Returns false if that fails for any reason, in which
    /// case some of the bytes may have been written.
    pub fn write_both_at(&self, first: &[u8], second: &[u8], offset: usize) -> bool {
        let len = first.len() + second.len();
        assert!(offset + len <= self.0.len(), "bytes past the end of their range");
        let part = |start: *const u8, iov_len| libc::iovec { iov_base: start.cast_mut().cast(), iov_len };
        let from = [part(first.as_ptr(), first.len()), part(second.as_ptr(), second.len())];
        let to = part(self.0.as_ptr().wrapping_add(offset), len);
        // The kernel makes the copy, so that a full or failing disk gives an error and not SIGBUS.
        // SAFETY: it only reads the two slices, and writes within the mapping, to which there is no reference.
        unsafe { libc::process_vm_writev(libc::getpid(), from.as_ptr(), 2, &to, 1, 0) == len as isize }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn it_writes_its_own_bytes_and_fails_once_the_file_is_cut() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[9; 70_000], 0).unwrap();
        let range = MappedRange::new(&file, 65_536..70_000).unwrap();
        assert!(range.write_both_at(&[1; 3], &[2; 4100], 10));
        let mut bytes = vec![0; 70_000];
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(bytes, [&[9; 65_546][..], &[1; 3], &[2; 4100], &[9; 351]].concat());
        file.set_len(100).unwrap();
        assert!(!range.write_both_at(&[], &[1; 10], 0));
    }
}
