//! The files that are to be published, and their checksums.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::OnceCell;

use super::survey::etag_of;
use crate::context::Context;
use crate::formats::Header;
use crate::manifest::{Described, JOURNAL, MANIFEST, Manifest, Sums, describe};
use crate::model::{Need, check_local_is_idle, header_of, layout};
use crate::runtime::{all, blocking};
use crate::transfer::{ModelFile, files_at_once};
use crate::{Error, ErrorKind, Model, Result, Source, os};

/// With more, the folder is not a model's.
const MOST_FILES: usize = 20_000;

pub(crate) struct Outgoing {
    pub(super) file: Arc<ModelFile>,
    header: Option<Arc<Header>>,
    described: OnceCell<Described>,
}

impl Outgoing {
    /// What only has a weight file's extension is taken as it is, but not a weight file that is broken.
    pub async fn new(file: Arc<ModelFile>) -> Result<Self> {
        let header = match header_of(&file).await {
            Err(error) if error.is_lfs_pointer() => return Err(error),
            Err(error) if matches!(error.kind(), ErrorKind::InvalidFormat | ErrorKind::Unsupported) => None,
            header => header?,
        };
        Ok(Self { file, header, described: OnceCell::new() })
    }

    /// All files below `folder` that are not hidden or in `except`. The indexes come last, as they must be written.
    pub(super) async fn gather(context: &Arc<Context>, folder: &Path, except: Option<&Path>) -> Result<Vec<Self>> {
        if folder.is_file() {
            return Err(Error::argument(format!("`{}` is not a folder", folder.display()), "push the model's folder"));
        }
        let except = except.and_then(|path| path.canonicalize().ok());
        if except.is_some() && except == folder.canonicalize().ok() {
            return Err(Error::argument(
                "the folder would be pushed onto itself",
                "to give it checksums, run `mega manifest`",
            ));
        }
        // A folder may hold several sets of weights, or one that this build cannot read, but not half of one.
        match Model::open(
            context.clone(),
            Source::from(folder).without_manifest().for_files(Default::default()),
            Need::Weights,
        )
        .await
        {
            Err(error) if !matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) => {
                return Err(error);
            }
            _ => {}
        }
        let (shared, root) = (context.clone(), folder.to_owned());
        let files = blocking(move || {
            let mut names = Vec::new();
            walk(&root, "", &mut except.into_iter().collect(), &mut names)?;
            names.retain(|name| ![MANIFEST, JOURNAL].contains(&&**name));
            names.sort_by_cached_key(|name| (layout::is_any_index(name), name.clone()));
            os::allow_open_files(names.len() + 100);
            names.iter().map(|name| ModelFile::local(&shared, &root, name, None)).collect::<Result<Vec<_>>>()
        });
        let files = files.await?;
        check_local_is_idle(context, folder).await?;
        all(files.into_iter().map(Self::new).collect(), 16).await
    }

    pub(super) fn name(&self) -> &str {
        &self.file.name
    }

    /// Call [`Outgoing::hash_all`] first.
    pub(super) fn described(&self) -> &Described {
        self.described.get().expect("the files have been hashed")
    }

    pub(super) fn sums(&self, etag: Option<String>) -> Arc<Sums> {
        Arc::new(Sums { etag, ..self.described().sums.clone() })
    }

    /// The manifest of `files`. Those that are in a bucket already keep their ETags, which hold at `location`.
    pub fn manifest(files: &[Self], location: Option<String>) -> Manifest {
        let entry = |own: &Self| (own.name().into(), own.sums(own.file.info().and_then(etag_of)));
        Manifest::new(location, files.iter().map(entry).collect())
    }

    /// With `is_counted`, this counts towards progress.
    pub async fn hash_all(context: &Context, files: &[Self], is_counted: bool) -> Result<()> {
        let unhashed = || files.iter().filter(|file| !file.described.initialized());
        context.total.fetch_add(unhashed().filter(|_| is_counted).map(|own| own.file.size).sum(), Relaxed);
        let hash = async |own: &Self| {
            own.described.get_or_try_init(|| describe(&own.file, own.header.clone(), is_counted)).await.map(drop)
        };
        // A local file is read with a quarter of the buffers.
        let is_local = files.iter().all(|own| own.file.info().is_none());
        let at_once = if is_local { (4 * files_at_once(context)).min(os::cores()) } else { files_at_once(context) };
        all(unhashed().map(hash).collect(), at_once).await.map(drop)
    }
}

/// Links are followed, as a hub's cache is made of them. `barred` has the folders above this one, and the destination.
fn walk(folder: &Path, prefix: &str, barred: &mut Vec<PathBuf>, names: &mut Vec<String>) -> Result<()> {
    let failed = |error| Error::io("list", folder.display(), &error);
    let real = folder.canonicalize().map_err(failed)?;
    if barred.contains(&real) {
        return Ok(());
    }
    barred.push(real);
    for item in fs::read_dir(folder).map_err(failed)? {
        let path = item.map_err(failed)?.path();
        let name = path.file_name().unwrap_or_default();
        if name.as_encoded_bytes().starts_with(b".") {
            continue;
        }
        let odd =
            || Error::argument(format!("the name of `{}` cannot be published", path.display()), "rename the file");
        let name = [prefix, name.to_str().filter(|name| mega_cache::is_safe_name(name)).ok_or_else(odd)?].concat();
        if path.is_dir() {
            walk(&path, &(name + "/"), barred, names)?
        } else {
            names.push(name)
        }
        if names.len() > MOST_FILES {
            let message = format!("the folder holds more than {MOST_FILES} files");
            return Err(Error::new(ErrorKind::Unsupported, message, "push the model's own folder"));
        }
    }
    barred.pop();
    Ok(())
}
