//! The local folder that is pushed: its chosen files, opened and checked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::outgoing::Outgoing;
use super::walk::{Walked, walk};
use super::{PushOptions, recorded};
use crate::base::error::some_of;
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::layout;
use crate::model::{Need, check_local_is_idle, links};
use crate::transfer::SourceFile;
use crate::{Error, ErrorKind, FileChoice, Model, Pattern, Result, Source};

/// The names of files, each with the path that it leads to, which has no links in it.
pub(super) type Targets = BTreeMap<String, PathBuf>;

pub(super) struct SourceFolder {
    /// Its path, with no links in it.
    pub root: PathBuf,
    /// The indexes come last, as they must be written.
    pub files: Vec<Outgoing>,
    pub targets: Targets,
    /// The name of a folder that was not entered ends in a slash.
    pub left_out: BTreeSet<String>,
    choice: FileChoice,
}

impl SourceFolder {
    /// Fails if the folder is not fit to be published. `destination` is given if it is local.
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
        let (start, wishes) = (root.clone(), options.clone());
        let Walked { taken, left_out } = blocking(move || walk(&start, destination, &wishes)).await?;
        if taken.is_empty() {
            return Err(nothing_to_push(folder, &left_out, &options.choice));
        }
        check_names(folder, &taken, &left_out, &options.choice)?;
        check_weights_are_whole(context, folder, &options.choice).await?;
        let files = open_files(context, folder, taken.keys().cloned().collect()).await?;
        let source = Self { root, files, targets: taken, left_out, choice: options.choice.clone() };
        if !options.follow_links {
            source.check_links()?;
        }
        recorded::check(context, &source).await?;
        Ok(source)
    }

    /// The walk has checked the links to folders. A link to a file may also lead to weights, wherever they are.
    fn check_links(&self) -> Result<()> {
        for own in &self.files {
            let target = &self.targets[own.name()];
            let is_weights = own.header.is_some() || links::is_named_like_weights(target);
            if !target.starts_with(&self.root) && !is_weights && !links::is_in_a_cache(target) {
                return Err(links::leads_outside(Path::new(&own.file.label), target));
            }
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.targets.contains_key(name)
    }

    /// Whether the file `name` is left out, or would be left out by a pattern if the folder had it.
    pub fn leaves_out(&self, name: &str) -> bool {
        let mut folders = name.match_indices('/').map(|(slash, _)| &name[..=slash]);
        self.left_out.contains(name)
            || folders.any(|folder| self.left_out.contains(folder))
            || !self.choice.takes(name, true)
    }
}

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

/// Fails if a folder's only numbered set lacks a part, or if all the weights lie in checkpoints that are left out.
fn check_names(folder: &Path, taken: &Targets, left_out: &BTreeSet<String>, choice: &FileChoice) -> Result<()> {
    let mut by_parent = BTreeMap::<_, Vec<_>>::new();
    for name in taken.keys() {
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
    if !checkpoints.is_empty() && !choice.may_remove() && !taken.keys().any(|name| layout::is_payload(name)) {
        let message =
            format!("`{}` holds no weights but those of checkpoints: {}", folder.display(), some_of(checkpoints));
        return Err(Error::new(ErrorKind::NotFound, message, "push one checkpoint's folder, or pass --all"));
    }
    Ok(())
}

/// A folder may hold several sets of weights, or one that this build cannot read, but not half of one.
async fn check_weights_are_whole(context: &Arc<Context>, folder: &Path, choice: &FileChoice) -> Result<()> {
    let source = Source::from(folder).without_manifest().for_files(choice.clone());
    match Model::open(context.clone(), source, Need::Weights).await {
        Err(error) if !matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) => Err(error),
        _ => Ok(()),
    }
}

async fn open_files(context: &Arc<Context>, folder: &Path, mut names: Vec<String>) -> Result<Vec<Outgoing>> {
    names.sort_by_key(|name| layout::is_any_index(name));
    os::allow_open_files(2 * names.len() + 100);
    let (shared, root) = (context.clone(), folder.to_owned());
    let open =
        move || names.iter().map(|name| SourceFile::local(&shared, &root, name, None)).collect::<Result<Vec<_>>>();
    let files = blocking(open).await?;
    check_local_is_idle(context, folder).await?;
    all(files.into_iter().map(Outgoing::new).collect(), 16).await
}
