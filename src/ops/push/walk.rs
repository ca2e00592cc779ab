//! Finds the files of a local folder, and sorts them into those that a push takes and those that it leaves out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::PushOptions;
use crate::format::layout;
use crate::model::links;
use crate::{Error, ErrorKind, Result};

/// With more, the folder is not a model's.
const MOST_FILES: usize = 20_000;

#[derive(Default)]
pub(super) struct Walked {
    /// Each name with the path that it leads to, which has no links in it.
    pub taken: BTreeMap<String, PathBuf>,
    /// The name of a folder that was not entered ends in a slash.
    pub left_out: BTreeSet<String>,
}

struct Walk<'a> {
    root: &'a Path,
    options: &'a PushOptions,
    /// The folders above the current one, to which a link may lead back, and the destination.
    barred: Vec<PathBuf>,
    walked: Walked,
}

/// Neither path may have links in it. `destination` is passed over if it lies in `root`.
pub(super) fn walk(root: &Path, destination: Option<PathBuf>, options: &PushOptions) -> Result<Walked> {
    let mut walk = Walk { root, options, barred: destination.into_iter().collect(), walked: Walked::default() };
    walk.enter(root, "")?;
    Ok(walk.walked)
}

/// A folder's `name` ends in a slash.
fn is_taken_by_default(name: &str) -> bool {
    !layout::is_hidden(name) && !layout::is_training_leftover(name)
}

impl Walk<'_> {
    fn enter(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        if self.barred.iter().any(|barred| barred == folder) {
            return Ok(());
        }
        let items = match fs::read_dir(folder).and_then(|items| items.collect::<Result<Vec<_>, _>>()) {
            Ok(items) => items,
            Err(_) if !prefix.is_empty() && !self.takes_folder(prefix) => {
                self.walked.left_out.insert(prefix.into());
                return Ok(());
            }
            Err(error) => return Err(Error::io("list", folder.display(), &error)),
        };
        self.barred.push(folder.into());
        for item in items {
            let (path, name) = (item.path(), format!("{prefix}{}", item.file_name().to_string_lossy()));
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
                self.walked.left_out.insert(name);
            }
        }
        self.barred.pop();
        Ok(())
    }

    /// Whether the folder is wanted as a whole. If not, `--files` may still match something in it.
    fn takes_folder(&self, prefix: &str) -> bool {
        self.options.choice.takes(prefix, is_taken_by_default(prefix))
    }

    fn visit_folder(&mut self, path: &Path, prefix: &str) -> Result<()> {
        if !self.options.choice.enters(prefix, !layout::is_hidden(prefix)) {
            self.walked.left_out.insert(prefix.into());
            return Ok(());
        }
        let target = path.canonicalize().map_err(|error| Error::io("list", path.display(), &error))?;
        let is_allowed = self.options.follow_links || target.starts_with(self.root) || links::is_in_a_cache(&target);
        if is_allowed || self.barred.contains(&target) {
            return self.enter(&target, prefix);
        }
        if self.takes_folder(prefix) {
            return Err(links::leads_outside(path, &target));
        }
        self.walked.left_out.insert(prefix.into());
        Ok(())
    }

    fn take(&mut self, path: &Path, name: String) -> Result<()> {
        // A name that is not UTF-8 has been changed on its way here, and leads nowhere.
        if !mega_cache::is_safe_name(&name) || self.root.join(&name).symlink_metadata().is_err() {
            let message = format!("the name of `{}` cannot be published", path.display());
            return Err(Error::argument(message, "rename the file, or leave it out with --exclude-files"));
        }
        let target = path.canonicalize().map_err(|error| Error::io("open", path.display(), &error))?;
        self.walked.taken.insert(name, target);
        if self.walked.taken.len() > MOST_FILES {
            let message = format!("the folder holds more than {MOST_FILES} files");
            return Err(Error::new(ErrorKind::Unsupported, message, "push the model's own folder"));
        }
        Ok(())
    }
}
