//! Compares a file of the user's with the model's file of the same name. One that cannot be read counts as different.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use sha2::{Digest as _, Sha256};

use crate::Result;
use crate::file::SourceFile;
use crate::format::manifest::{Hash, Sha};

const PIECE: u64 = 1 << 20;

pub(crate) fn files_differ(ours: &Path, theirs: &Path) -> bool {
    !File::open(ours).and_then(|ours| have_same_bytes(&ours, theirs)).unwrap_or(false)
}

/// Compares `file`, which is whole and has been checked, with the one at `theirs`.
pub(crate) fn whole_file_differs(file: &SourceFile, theirs: &Path) -> Result<bool> {
    file.with_whole(|ours, _| !have_same_bytes(ours, theirs).unwrap_or(false))
}

/// Whether the sizes, or a hash that the source publishes, show a difference before `file` is fetched.
pub(crate) fn is_known_to_differ(file: &SourceFile, theirs: &Path) -> bool {
    if !theirs.metadata().is_ok_and(|meta| meta.len() == file.size) {
        return true;
    }
    // With nothing left to fetch, the bytes themselves are compared soon enough.
    let Some(published) = published_sha256(file).filter(|_| !file.is_on_disk()) else { return false };
    !sha256_of(theirs).is_ok_and(|found| found.to_string().eq_ignore_ascii_case(&published))
}

fn published_sha256(file: &SourceFile) -> Option<String> {
    match file.info().and_then(|info| info.version.sha256()) {
        Some(published) => Some(published.into()),
        None => file.manifest_checksums().map(|sums| sums.sha256.to_string()),
    }
}

pub(super) fn sha256_of(path: &Path) -> io::Result<Sha> {
    let mut file = File::open(path)?;
    let mut hasher = Sha256::new();
    let mut piece = vec![0; PIECE as usize];
    loop {
        match file.read(&mut piece)? {
            0 => return Ok(Hash(hasher.finalize().into())),
            len => hasher.update(&piece[..len]),
        }
    }
}

fn have_same_bytes(ours: &File, theirs: &Path) -> io::Result<bool> {
    let theirs = File::open(theirs)?;
    let size = ours.metadata()?.len();
    if theirs.metadata()?.len() != size {
        return Ok(false);
    }
    let mut our_piece = vec![0; PIECE.min(size) as usize];
    let mut their_piece = our_piece.clone();
    for offset in (0..size).step_by(PIECE as usize) {
        let len = PIECE.min(size - offset) as usize;
        ours.read_exact_at(&mut our_piece[..len], offset)?;
        theirs.read_exact_at(&mut their_piece[..len], offset)?;
        if our_piece[..len] != their_piece[..len] {
            return Ok(false);
        }
    }
    Ok(true)
}
