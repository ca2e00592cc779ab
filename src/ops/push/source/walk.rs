//! Walks a local folder, and divides its files into those that a push takes and those that it leaves out.
//!
//! The walk always ends: it never enters a folder that it is already inside, or the destination.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::chosen::{MAX_FILES, too_many_files};
use crate::format::layout;
use crate::ops::push::options::PushOptions;
use crate::resolve::links;
use crate::{Error, Result};

/// The names of files, each with its path after all links are resolved.
pub(super) type RealPaths = BTreeMap<String, PathBuf>;

/// The result of a walk.
#[derive(Default)]
pub(super) struct FolderScan {
    pub chosen: RealPaths,
    /// A subfolder that was skipped as a whole is named once, with a final slash.
    pub left_out: BTreeSet<String>,
}

struct Walk<'a> {
    root: &'a Path,
    options: &'a PushOptions,
    /// The destination, and the folders that the walk is inside, to which a link may lead back.
    excluded_folders: Vec<PathBuf>,
    scan: FolderScan,
}

/// Walks `root`, skipping `destination` if it is inside. Both paths must have their links resolved.
pub(super) fn walk(root: &Path, destination: Option<PathBuf>, options: &PushOptions) -> Result<FolderScan> {
    let mut walk =
        Walk { root, options, excluded_folders: destination.into_iter().collect(), scan: FolderScan::default() };
    walk.enter(root, "")?;
    Ok(walk.scan)
}

/// Whether `name` is pushed when no option says otherwise. The name of a folder ends in a slash.
fn is_taken_by_default(name: &str) -> bool {
    !layout::is_hidden(name) && !layout::is_training_leftover(name)
}

impl Walk<'_> {
    /// Visits everything in `folder`, whose path below the root is `prefix`.
    fn enter(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        if self.excluded_folders.iter().any(|excluded| excluded == folder) {
            return Ok(());
        }
        let items = match fs::read_dir(folder).and_then(|items| items.collect::<Result<Vec<_>, _>>()) {
            Ok(items) => items,
            Err(_) if !prefix.is_empty() && !self.takes_folder(prefix) => {
                self.scan.left_out.insert(prefix.into());
                return Ok(());
            }
            Err(error) => return Err(Error::io("list", folder.display(), &error)),
        };
        self.excluded_folders.push(folder.into());
        for item in items {
            let path = item.path();
            let name = format!("{prefix}{}", item.file_name().to_string_lossy());
            if layout::is_bookkeeping(&name) {
                continue;
            }
            if path.is_dir() {
                self.visit_folder(&path, &format!("{name}/"))?;
                continue;
            }
            if self.options.choice.takes(&name, is_taken_by_default(&name)) {
                self.take(&path, name)?;
            } else {
                self.scan.left_out.insert(name);
            }
        }
        self.excluded_folders.pop();
        Ok(())
    }

    /// Whether the folder is wanted as a whole. If not, `--files` may still match something in it.
    fn takes_folder(&self, prefix: &str) -> bool {
        self.options.choice.takes(prefix, is_taken_by_default(prefix))
    }

    /// Enters the subfolder at `path`, leaves it out, or fails if it is a link that must not be followed.
    fn visit_folder(&mut self, path: &Path, prefix: &str) -> Result<()> {
        if !self.options.choice.enters(prefix, !layout::is_hidden(prefix)) {
            self.scan.left_out.insert(prefix.into());
            return Ok(());
        }
        let target = path.canonicalize().map_err(|error| Error::io("list", path.display(), &error))?;
        let is_allowed = self.options.follow_links || target.starts_with(self.root) || links::is_in_a_cache(&target);
        if is_allowed || self.excluded_folders.contains(&target) {
            return self.enter(&target, prefix);
        }
        if self.takes_folder(prefix) {
            return Err(links::leads_outside(path, &target));
        }
        self.scan.left_out.insert(prefix.into());
        Ok(())
    }

    fn take(&mut self, path: &Path, name: String) -> Result<()> {
        // A name that is not UTF-8 was converted with loss, so no file has the converted name.
        if !mega_cache::is_safe_name(&name) || self.root.join(&name).symlink_metadata().is_err() {
            let message = format!("the name of `{}` cannot be published", path.display());
            return Err(Error::argument(message, "rename the file, or leave it out with --exclude-files"));
        }
        let target = path.canonicalize().map_err(|error| Error::io("open", path.display(), &error))?;
        self.scan.chosen.insert(name, target);
        if self.scan.chosen.len() > MAX_FILES {
            return Err(too_many_files());
        }
        Ok(())
    }
}
