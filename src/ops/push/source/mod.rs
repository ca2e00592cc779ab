//! The local folder that is pushed: chooses its files, opens them, and checks that they are fit to publish.
//!
//! A [`SourceFolder`] exists only if its weights are complete, its links lead nowhere unexpected, and its files match
//! every checksum that is on record for them. All of that is known before anything is written.

mod cache_crcs;
mod known_checksums;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::walk::{FolderScan, RealPaths, walk};
use super::file_to_publish::FileToPublish;
use super::options::PushOptions;
use super::plan::{NewFile, SourceSummary};
use crate::base::error::some_of;
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::model::OpenModel;
use crate::resolve::{Address, Folder, Purpose, check_no_push_is_committing, links};
use crate::{Error, ErrorKind, FileChoice, Pattern, Result, Source};

/// The chosen files of the folder that is pushed.
pub(super) struct SourceFolder {
    /// The folder's path, with all links resolved.
    pub root: PathBuf,
    /// The files in the order in which they must be written: indexes come last.
    pub files: Vec<FileToPublish>,
    pub real_paths: RealPaths,
    /// The names that are not pushed. A subfolder that was skipped as a whole ends in a slash.
    pub left_out: BTreeSet<String>,
    choice: FileChoice,
}

impl SourceFolder {
    /// Opens and checks `folder`. `destination` is given if it is a local folder too.
    pub async fn open(
        context: &Arc<Context>,
        folder: &Path,
        destination: Option<&Path>,
        options: &PushOptions,
    ) -> Result<Self> {
        let root = folder.canonicalize().map_err(|error| Error::io("open", folder.display(), &error))?;
        if !root.is_dir() {
            return Err(Error::argument(format!("`{}` is not a folder", folder.display()), "push the model's folder"));
        }
        let destination = destination.and_then(|path| path.canonicalize().ok());
        if destination.as_ref() == Some(&root) {
            let hint = "to give it checksums, run `mega manifest`";
            return Err(Error::argument("the folder would be pushed onto itself", hint));
        }
        let (walk_root, walk_options) = (root.clone(), options.clone());
        let FolderScan { chosen, left_out } = blocking(move || walk(&walk_root, destination, &walk_options)).await?;
        if chosen.is_empty() {
            return Err(nothing_to_push(folder, &left_out, &options.choice));
        }
        check_names(folder, &chosen, &left_out, &options.choice)?;
        check_weights_are_whole(context, folder, &options.choice).await?;
        let files = open_files(context, folder, chosen.keys().cloned().collect()).await?;
        let source = Self { root, files, real_paths: chosen, left_out, choice: options.choice.clone() };
        if !options.follow_links {
            source.check_links()?;
        }
        known_checksums::check(context, &source.root, &source.real_paths, &source.files).await?;
        Ok(source)
    }

    /// Fails if a link to a file leads out of the folder, unless it leads to weights or into a cache. Links to folders
    /// are checked by the walk.
    fn check_links(&self) -> Result<()> {
        for file in &self.files {
            let target = &self.real_paths[file.name()];
            let is_weights = file.header.is_some() || links::is_named_like_weights(target);
            if !target.starts_with(&self.root) && !is_weights && !links::is_in_a_cache(target) {
                return Err(links::leads_outside(Path::new(&file.handle.label), target));
            }
        }
        Ok(())
    }

    /// Whether the file `name` is pushed.
    pub fn has(&self, name: &str) -> bool {
        self.real_paths.contains_key(name)
    }

    /// The facts that planning needs, with the hashes that are known so far.
    pub fn summary(&self) -> SourceSummary {
        let summarize = |file: &FileToPublish| {
            let sha256 = file.is_hashed().then(|| file.sha256());
            (file.name().to_owned(), NewFile { size: file.size(), sha256, has_header: file.header.is_some() })
        };
        SourceSummary {
            files: self.files.iter().map(summarize).collect(),
            left_out: self.left_out.clone(),
            choice: self.choice.clone(),
        }
    }
}

/// The error for a folder from which no file was chosen.
fn nothing_to_push(folder: &Path, left_out: &BTreeSet<String>, choice: &FileChoice) -> Error {
    let folder = folder.display();
    let is_unmatched = !choice.files.is_empty() && !left_out.iter().any(|name| Pattern::choose(&choice.files, name));
    let (message, hint) = if left_out.is_empty() {
        (format!("`{folder}` is empty"), "check the path")
    } else if is_unmatched {
        let patterns = some_of(choice.files.iter().map(Pattern::as_str));
        (format!("no file of `{folder}` matches {patterns}"), "a pattern must match the whole path, as `*.json` does")
    } else {
        let hint = "choose files with --all or --files, or exclude fewer";
        (format!("every file of `{folder}` is left out: {}", some_of(left_out)), hint)
    };
    Error::new(ErrorKind::NotFound, message, hint)
}

/// Fails if a folder's only numbered set of shards lacks one, or if the only weights are in checkpoint folders that are
/// left out.
fn check_names(folder: &Path, chosen: &RealPaths, left_out: &BTreeSet<String>, choice: &FileChoice) -> Result<()> {
    let mut by_parent = BTreeMap::<_, Vec<_>>::new();
    for name in chosen.keys() {
        by_parent.entry(layout::parent(name)).or_default().push(name.as_str());
    }
    let mut missing: Vec<_> = by_parent.values().flat_map(|names| layout::missing_parts(names)).collect();
    missing.retain(|name| choice.takes(name, true));
    if !missing.is_empty() {
        let message = format!("`{}` lacks {}", folder.display(), some_of(missing));
        return Err(Error::new(ErrorKind::NotFound, message, "finish the download or the copy, then push again"));
    }
    let is_checkpoint = |name: &&String| name.starts_with("checkpoint-") && layout::holds_weights(name);
    let checkpoints: Vec<_> = left_out.iter().filter(is_checkpoint).collect();
    if !checkpoints.is_empty() && !choice.may_remove() && !chosen.keys().any(|name| layout::is_payload(name)) {
        let message =
            format!("`{}` holds no weights but those of checkpoints: {}", folder.display(), some_of(checkpoints));
        return Err(Error::new(ErrorKind::NotFound, message, "push one checkpoint's folder, or pass --all"));
    }
    Ok(())
}

/// Fails if the folder's weights are incomplete or damaged. Several sets of weights are fine, and so is a format that
/// this build cannot read.
async fn check_weights_are_whole(context: &Arc<Context>, folder: &Path, choice: &FileChoice) -> Result<()> {
    let source = Source::from(folder).for_files(choice.clone());
    match OpenModel::open(context.clone(), source, Purpose::PushCheck).await {
        Err(error) if !matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) => Err(error),
        _ => Ok(()),
    }
}

/// Opens the files `names` and reads their headers. The result has the indexes last.
async fn open_files(context: &Arc<Context>, folder: &Path, mut names: Vec<String>) -> Result<Vec<FileToPublish>> {
    names.sort_by_key(|name| layout::is_any_index(name));
    os::allow_open_files(2 * names.len() + 100);
    let (shared, root) = (context.clone(), folder.to_owned());
    let open =
        move || names.iter().map(|name| SourceFile::local(&shared, &root, name, None)).collect::<Result<Vec<_>>>();
    let files = blocking(open).await?;
    check_no_push_is_committing(&Folder::unlisted(context, Address::Local(folder.into()))).await?;
    all(files.into_iter().map(FileToPublish::new).collect(), 16).await
}
