//! A file that is to be published, and its checksums.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::survey::etag_of;
use crate::base::os;
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::manifest::{FileChecksums, Manifest};
use crate::format::{Header, layout, refuse_pointer};
use crate::model::{claims_to_be_weights, header_of};
use crate::ops::describe::{Described, describe};
use crate::transfer::{SourceFile, files_at_once};
use crate::{ErrorKind, Phase, Result};

/// Git LFS allows a pointer file no more bytes.
const LARGEST_POINTER: u64 = 1024;

pub(crate) struct Outgoing {
    pub(super) file: Arc<SourceFile>,
    /// If it is a weight file that mega can read.
    pub(super) header: Option<Arc<Header>>,
    described: OnceCell<Described>,
}

/// Whether `name` has one of PyTorch's extensions, which all kinds of other files have too.
pub(super) fn has_generic_extension(name: &str) -> bool {
    let extension = name.rsplit('.').next().unwrap_or_default();
    ["bin", "pt", "pth", "ckpt"].contains(&&*extension.to_ascii_lowercase())
}

impl Outgoing {
    /// What only has a weight file's extension is taken as it is, but not a weight file that is broken.
    pub async fn new(file: Arc<SourceFile>) -> Result<Self> {
        // Headers are read only of the formats that mega can load.
        if layout::foreign_format(&file.name).is_some() && (1..=LARGEST_POINTER).contains(&file.size) {
            refuse_pointer(&file.read_at_source(0..file.size).await?, &file.label)?;
        }
        let header = match header_of(&file).await {
            Err(error) if error.is_lfs_pointer() => return Err(error),
            Err(error) if matches!(error.kind(), ErrorKind::InvalidFormat | ErrorKind::Unsupported) => None,
            Err(error) if error.kind() == ErrorKind::Corrupt && !claims_to_be_weights(&file).await? => None,
            header => header?,
        };
        Ok(Self { file, header, described: OnceCell::new() })
    }

    pub(super) fn name(&self) -> &str {
        &self.file.name
    }

    /// Call [`Outgoing::hash_all`] first.
    pub(super) fn described(&self) -> &Described {
        self.described.get().expect("the files have been hashed")
    }

    pub(super) fn sums(&self, etag: Option<String>) -> Arc<FileChecksums> {
        Arc::new(FileChecksums { etag, ..self.described().sums.clone() })
    }

    /// The manifest of `files`. Those that are in a bucket already keep their ETags, which hold at `location`.
    pub fn manifest(files: &[Self], location: Option<String>) -> Manifest {
        let entry = |own: &Self| (own.name().into(), own.sums(own.file.info().and_then(etag_of)));
        Manifest::new(location, files.iter().map(entry).collect())
    }

    /// Hashes `files` as a phase of its own, unless they have been hashed.
    pub(super) async fn hash_in_phase(context: &Context, files: &[Self]) -> Result<()> {
        if files.iter().all(|own| own.described.initialized()) {
            return Ok(());
        }
        context.reporter.begin_phase(Phase::Hashing);
        Self::hash_all(context, files, true).await
    }

    /// With `is_counted`, this counts towards progress.
    pub async fn hash_all(context: &Context, files: &[Self], is_counted: bool) -> Result<()> {
        let unhashed = || files.iter().filter(|file| !file.described.initialized());
        context.reporter.add_total(unhashed().filter(|_| is_counted).map(|own| own.file.size).sum());
        let hash = async |own: &Self| {
            own.described.get_or_try_init(|| describe(&own.file, own.header.clone(), is_counted)).await.map(drop)
        };
        // A local file is read with a quarter of the buffers.
        let is_local = files.iter().all(|own| own.file.info().is_none());
        let at_once = if is_local { (4 * files_at_once(context)).min(os::cores()) } else { files_at_once(context) };
        all(unhashed().map(hash).collect(), at_once).await.map(drop)
    }
}
