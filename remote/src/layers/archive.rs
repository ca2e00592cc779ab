//! Reads a layer that is a tar archive. Only ordinary files with names inside the model's folder are taken.
//!
//! Nothing is extracted here by its name. The caller gets each file's bytes, and the cache names them by a hash.

use std::cell::Cell;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tar::EntryType;

use crate::stores::registry::image::{ArchivedFile, safe_path};
use crate::stores::registry::manifest::quoted;
use crate::unpack_cache::UnpackedFile;
use crate::version::{Compression, Member, MemberCheck};

/// Where a "modelcar" has its model.
const MODEL_FOLDER: &str = "models";
/// RamaLama puts a link of this name beside the weights, which only says which file they are.
const RAMALAMA_LINK: &str = "model.file";
/// In a container's layer, a file whose name starts like this deletes what has the rest of the name.
const WHITEOUT: &str = ".wh.";
/// This one deletes all that earlier layers have in its folder.
const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";

/// The most files that one image may have.
pub(super) const MOST_FILES: usize = 20_000;
/// The most entries in one archive, which may be a container's whole system.
const MOST_ENTRIES: usize = 1_000_000;
/// The most bytes between two files. The tar library keeps a long name in memory, whatever length it claims.
const LONGEST_HEADERS: u64 = 1 << 20;
/// An archive may unpack to this many times its size, and [`EXPANSION_ALLOWANCE`] more. Weights shrink by a third.
const MOST_EXPANSION: u64 = 100;
const EXPANSION_ALLOWANCE: u64 = 256 << 20;

/// What an archive does to the model's folder. The cache stores this, so its serialised form is fixed.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Contents {
    pub files: Vec<ArchivedFile>,
    /// What it deletes of earlier layers: a path with all below it, or all below a path that is empty or ends in a slash.
    pub deleted: Vec<String>,
}

pub(super) enum Failure {
    /// The archive is wrong, in words that follow "the layer".
    Refused(String),
    Unreadable(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(error)
    }
}

/// One layer's archive.
#[derive(Clone, Copy)]
pub(super) struct Archive {
    pub layer_size: u64,
    pub compression: Option<Compression>,
    pub is_container: bool,
}

/// What an entry of an archive means for the model.
enum Meaning {
    Nothing,
    File(String),
    Deletion(String),
}

/// A reader that fails once it has given the bytes that are `allowed`.
struct Limited<'a, R> {
    reader: R,
    allowed: &'a Cell<u64>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(self.allowed.get().try_into().unwrap_or(usize::MAX));
        if len == 0 && !buffer.is_empty() {
            return Err(io::Error::other("the header of a file is past the limit of 1 MiB"));
        }
        let len = self.reader.read(&mut buffer[..len])?;
        self.allowed.set(self.allowed.get() - len as u64);
        Ok(len)
    }
}

impl Archive {
    /// Reads the archive from `layer`, up to its last file. `create` is given each file's path, size and place before
    /// its bytes, and may return a copy to fill, which is added to `copies`.
    pub fn read(
        self,
        layer: impl Read,
        create: impl Fn(&ArchivedFile) -> Option<Box<dyn UnpackedFile>>,
        copies: &mut Vec<Box<dyn UnpackedFile>>,
    ) -> Result<Contents, Failure> {
        let reader: Box<dyn Read> = match self.compression {
            None => Box::new(layer),
            Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(layer)),
            Some(Compression::Zstd) => Box::new(zstd::Decoder::new(layer)?),
        };
        let allowed = Cell::new(LONGEST_HEADERS);
        let mut archive = tar::Archive::new(Limited { reader, allowed: &allowed });
        let mut contents = Contents::default();
        let mut buffer = vec![0; 256 << 10];
        for (number, entry) in archive.entries()?.enumerate() {
            let mut entry = entry?;
            if number >= MOST_ENTRIES || contents.files.len() + contents.deleted.len() >= MOST_FILES {
                return Err(Failure::Refused(format!("holds more than {MOST_FILES} files")));
            }
            let (offset, size) = (entry.raw_file_position(), entry.size());
            self.check_end(offset.saturating_add(size))?;
            allowed.set(size + LONGEST_HEADERS);
            match self.meaning(&mut entry)? {
                Meaning::Nothing => _ = io::copy(&mut entry, &mut io::sink())?,
                Meaning::Deletion(path) => contents.deleted.push(path),
                Meaning::File(path) => {
                    let mut file = self.file(path, size, offset, MemberCheck::Sha256(String::new()));
                    let has_copy = create(&file).map(|copy| copies.push(copy)).is_some();
                    let copy = copies.last_mut().filter(|_| has_copy);
                    file.member.check = MemberCheck::Sha256(hash_and_copy(&mut entry, size, copy, &mut buffer)?);
                    contents.files.push(file);
                }
            }
            allowed.set(LONGEST_HEADERS);
        }
        Ok(contents)
    }

    /// The first file of an uncompressed archive, if its bytes start within `head`. Its member keeps the bytes before it.
    pub fn first_file(self, head: &[u8]) -> Result<Option<ArchivedFile>, Failure> {
        for entry in tar::Archive::new(head).entries()? {
            let Ok(mut entry) = entry else { return Ok(None) };
            let (offset, size) = (entry.raw_file_position(), entry.size());
            self.check_end(offset.saturating_add(size))?;
            match self.meaning(&mut entry)? {
                Meaning::Nothing if size == 0 => {}
                Meaning::File(path) => {
                    let check = MemberCheck::wrapped(&head[..offset as usize]);
                    return Ok(Some(self.file(path, size, offset, check)));
                }
                _ => return Ok(None),
            }
        }
        Ok(None)
    }

    fn file(self, path: String, size: u64, offset: u64, check: MemberCheck) -> ArchivedFile {
        let member = Member { layer_size: self.layer_size, compression: self.compression, offset, check };
        ArchivedFile { path, size, member }
    }

    /// Fails if a file claims to `end` where none can.
    fn check_end(self, end: u64) -> Result<(), Failure> {
        let most_unpacked = self.layer_size.saturating_mul(MOST_EXPANSION).saturating_add(EXPANSION_ALLOWANCE);
        match self.compression {
            None if end > self.layer_size => Err(Failure::Refused("ends in the middle of a file".into())),
            Some(_) if end > most_unpacked.min(1 << 60) => {
                Err(Failure::Refused(format!("unpacks to more than {MOST_EXPANSION} times its size")))
            }
            _ => Ok(()),
        }
    }

    fn meaning(self, entry: &mut tar::Entry<'_, impl Read>) -> Result<Meaning, Failure> {
        let kind = entry.header().entry_type();
        if matches!(kind, EntryType::Directory | EntryType::XGlobalHeader) {
            return Ok(Meaning::Nothing);
        }
        // Such a file's bytes do not lie in the archive as they do in the file.
        let is_sparse =
            |field: io::Result<tar::PaxExtension>| field.is_ok_and(|it| it.key_bytes().starts_with(b"GNU.sparse"));
        let has_holes =
            kind == EntryType::GNUSparse || entry.pax_extensions()?.is_some_and(|mut all| all.any(is_sparse));
        let bytes = entry.path_bytes();
        let name = String::from_utf8_lossy(&bytes);
        let refuse = |why: &str| Err(Failure::Refused(format!("holds {}, which {why}", quoted(&name))));
        let mut path = &*name;
        if self.is_container {
            path = path.trim_start_matches("./").trim_start_matches('/');
            if path.split('/').any(|part| part == "..") {
                return refuse("is no path inside a folder");
            }
            match path.strip_prefix(MODEL_FOLDER) {
                Some("") => return refuse("is no folder"),
                Some(rest) if rest.starts_with('/') => path = &rest[1..],
                _ if path == OPAQUE_WHITEOUT || path.strip_prefix(WHITEOUT) == Some(MODEL_FOLDER) => {
                    return Ok(Meaning::Deletion(String::new()));
                }
                _ => return Ok(Meaning::Nothing),
            }
        }
        let Some(path) = safe_path(path).filter(|_| str::from_utf8(&bytes).is_ok()) else {
            return refuse("is no path inside a folder");
        };
        let (folder, file_name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        match (file_name.strip_prefix(WHITEOUT).filter(|_| self.is_container), kind) {
            (Some(_), _) if file_name == OPAQUE_WHITEOUT => Ok(Meaning::Deletion(folder.into())),
            (Some(deleted), _) => Ok(Meaning::Deletion(format!("{folder}{deleted}"))),
            _ if has_holes => refuse("is a sparse file"),
            (_, EntryType::Regular | EntryType::Continuous) => Ok(Meaning::File(path.into())),
            (_, EntryType::Symlink) if self.is_container && path == RAMALAMA_LINK => Ok(Meaning::Nothing),
            (_, EntryType::Symlink | EntryType::Link) => refuse("is a link"),
            _ => refuse("is no ordinary file"),
        }
    }
}

/// Reads a file of `size` bytes into its `copy`, and returns its SHA-256 in hexadecimal.
fn hash_and_copy(
    mut file: impl Read,
    size: u64,
    mut copy: Option<&mut Box<dyn UnpackedFile>>,
    buffer: &mut [u8],
) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let mut left = size;
    while left > 0 {
        let len = left.min(buffer.len() as u64) as usize;
        let piece = &mut buffer[..len];
        file.read_exact(piece)?;
        hasher.update(&*piece);
        if let Some(copy) = &mut copy {
            copy.append(piece);
        }
        left -= len as u64;
    }
    Ok(hex::encode(hasher.finalize()))
}
