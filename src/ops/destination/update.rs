//! Decides which files of a destination are written and removed, or refuses. It changes nothing itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::competing;
use super::sources::Sources;
use crate::base::error::some_of;
use crate::resolve::written_files::{WrittenFiles, folders_above, link_above, stamp_of};
use crate::{Error, ErrorKind, Result};

const MOVE_IT: &str = "move that away, or use another folder";

/// What a command wants of a folder. All names are paths below it.
pub(crate) struct Update {
    pub folder: PathBuf,
    pub written: WrittenFiles,
    /// The files to put there, in the order in which they should appear.
    pub incoming: Vec<String>,
    /// The files that mega wrote before and that are to be replaced or removed, if they are still mega's.
    pub superseded: BTreeSet<String>,
    /// What a load of the folder must choose afterwards. Empty if that does not matter.
    pub weights: Vec<String>,
    pub variant: Option<String>,
    /// The files that belong beside `weights`, and so never count as competing with them.
    pub expected: BTreeSet<String>,
    pub sources: Sources,
    /// Whether the user's files may be replaced, and removed if they would hide `weights`.
    pub force: bool,
}

pub(crate) struct Changes {
    /// The incoming files that the user does not have already, in their order.
    pub write: Vec<String>,
    /// What goes first, each with the stamp that it had when that was decided.
    pub remove: BTreeMap<String, String>,
    pub force: bool,
}

/// What is in the way of an incoming file.
enum Obstacle<'a> {
    /// A file or a link, at the name itself or where the name needs a subfolder.
    File(&'a str),
    /// A link to a folder, on the way to the name.
    LinkedFolder(&'a str),
    Folder,
}

impl Update {
    /// `differs` tells whether an incoming file is known to differ from the user's file of its name. If it is not, the
    /// user's stays, and stays the user's. So a plan that is made before the bytes are known is good only for refusing.
    pub fn plan(&self, differs: impl Fn(&str) -> Result<bool>) -> Result<Changes> {
        let mut remove = self.own_files_leaving();
        let mut write = Vec::new();
        let mut differing = BTreeMap::new();
        for name in &self.incoming {
            let path = self.folder.join(name);
            if !remove.contains_key(name) && path.is_file() && !differs(name)? {
                continue;
            }
            match self.obstacle(name) {
                None => {}
                Some(Obstacle::File(file)) if remove.contains_key(file) => {}
                Some(Obstacle::File(file)) if self.sources.contains(&self.folder, file) => {
                    let message = format!("`{}` would be both read and written", self.folder.join(file).display());
                    return Err(Error::new(ErrorKind::Conflict, message, "use another folder"));
                }
                Some(Obstacle::File(file)) => differing.extend(self.stamped(file)),
                Some(Obstacle::LinkedFolder(link)) => return Err(linked(&self.folder.join(link))),
                Some(Obstacle::Folder) if self.is_vacated(name, &remove) => {}
                Some(Obstacle::Folder) => {
                    let message = format!("`{}` is a folder, where the model has a file", path.display());
                    return Err(Error::new(ErrorKind::Conflict, message, MOVE_IT));
                }
            }
            write.push(name.clone());
        }
        let competitors = self.competitors(&remove)?;
        let is_free = differing.is_empty() && competitors.is_empty();
        if !is_free && !self.force {
            return Err(self.refusal(&differing.keys().collect::<Vec<_>>(), &competitors));
        }
        remove.extend(differing);
        remove.extend(competitors.iter().filter_map(|name| self.stamped(name)));
        Ok(Changes { write, remove, force: self.force })
    }

    fn stamped(&self, name: &str) -> Option<(String, String)> {
        stamp_of(&self.folder.join(name)).map(|stamp| (name.to_owned(), stamp))
    }

    fn own_files_leaving(&self) -> BTreeMap<String, String> {
        let mut leaving = BTreeMap::new();
        for (name, entry) in &self.written.files {
            let is_read = || self.sources.contains(&self.folder, name);
            if self.superseded.contains(name) && entry.is_untouched(&self.folder, name) && !is_read() {
                leaving.insert(name.clone(), entry.stamp.clone());
            }
        }
        leaving
    }

    fn obstacle<'a>(&self, name: &'a str) -> Option<Obstacle<'a>> {
        for above in folders_above(name) {
            let path = self.folder.join(above);
            let meta = path.symlink_metadata().ok()?;
            if meta.is_symlink() && !path.is_file() {
                return Some(Obstacle::LinkedFolder(above));
            } else if !meta.is_dir() {
                return Some(Obstacle::File(above));
            }
        }
        let meta = self.folder.join(name).symlink_metadata().ok()?;
        Some(if meta.is_dir() { Obstacle::Folder } else { Obstacle::File(name) })
    }

    /// Whether the subfolder `name` is one that mega made, and holds nothing but what is `leaving`.
    fn is_vacated(&self, name: &str, leaving: &BTreeMap<String, String>) -> bool {
        let path = self.folder.join(name);
        if !self.written.folders.contains(name) || path.is_symlink() {
            return false;
        }
        let goes = |item: fs::DirEntry| {
            let inner = format!("{name}/{}", item.file_name().to_string_lossy());
            leaving.contains_key(&inner) || self.is_vacated(&inner, leaving)
        };
        fs::read_dir(path).is_ok_and(|mut items| items.all(|item| item.is_ok_and(goes)))
    }

    /// The files that would keep a load from the new weights. Fails if even `--force` could not remove them.
    fn competitors(&self, leaving: &BTreeMap<String, String>) -> Result<Vec<String>> {
        let is_ignored = |name: &str| match name.strip_suffix('/') {
            Some(subfolder) => self.is_vacated(subfolder, leaving),
            None => leaving.contains_key(name) || self.expected.contains(name),
        };
        let competitors = competing::find(&self.folder, &self.weights, self.variant.as_deref(), is_ignored);
        let must_stay = |name: &&String| {
            name.ends_with('/') || link_above(&self.folder, name).is_some() || self.sources.contains(&self.folder, name)
        };
        let staying: Vec<_> = competitors.iter().filter(must_stay).collect();
        if staying.is_empty() {
            return Ok(competitors);
        }
        let message = format!("`{}` already holds other weights: {}", self.folder.display(), some_of(staying));
        Err(Error::new(ErrorKind::Conflict, message, MOVE_IT))
    }

    fn refusal(&self, differing: &[&String], competitors: &[String]) -> Error {
        let folder = self.folder.display();
        let mut reasons = Vec::new();
        match differing {
            [] => {}
            [name] => reasons.push(format!("`{folder}/{name}` exists, and differs from the model's")),
            names => reasons.push(format!("in `{folder}`, {} exist, and differ from the model's", some_of(names))),
        }
        if !competitors.is_empty() {
            reasons.push(format!("`{folder}` already holds other weights: {}", some_of(competitors)));
        }
        let hint = "this command replaces only what it wrote, and not once that is edited: \
                    move those files away, use another folder, or pass --force to lose them";
        Error::new(ErrorKind::Conflict, reasons.join("; "), hint)
    }
}

impl Changes {
    /// Fails if someone has written to a file that is about to be lost, since the changes were decided.
    pub(super) fn check_still_safe(&self, folder: &Path) -> Result<()> {
        for name in self.remove.keys().chain(&self.write) {
            if let Some(link) = link_above(folder, name).filter(|link| !self.remove.contains_key(*link)) {
                return Err(linked(&folder.join(link)));
            }
            let path = folder.join(name);
            let is_folder = path.symlink_metadata().is_ok_and(|meta| meta.is_dir());
            let is_as_planned = stamp_of(&path).is_none_or(|now| self.remove.get(name) == Some(&now));
            if !is_as_planned && !is_folder && !self.force {
                let message = format!("`{}` was written to while the model was on its way", path.display());
                let hint = "move it away, use another folder, or pass --force to lose it";
                return Err(Error::new(ErrorKind::Conflict, message, hint));
            }
        }
        Ok(())
    }
}

fn linked(link: &Path) -> Error {
    let message = format!("`{}` is a link, and mega writes nothing through one", link.display());
    Error::new(ErrorKind::Conflict, message, "remove the link, or use another folder")
}
