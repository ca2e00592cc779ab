//! Who may read and write what is stored.
//!
//! The owner, group and mode of the cache's root folder decide, and nothing inside allows more than the root does.
//! There is one exception. A plain `mkdir` opens a folder to everyone, while a model may be private. So what the root
//! allows to *others* (users outside its owner and group) counts only if the cache is set to be public.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use super::os;
use super::scratch::unique_name;
use super::walk::walk;
use crate::error::{At, Result};

const ANYONE_WRITES: u32 = 0o222;
const GROUP_OR_OTHERS_WRITE: u32 = 0o022;
const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const OTHERS_ENTER: u32 = 0o001;
const OTHERS_READ: u32 = 0o004;
/// Sticky and writable by all: the mode of a folder like `/tmp`, whose users do not trust each other.
const LIKE_TMP: u32 = 0o1002;

/// The mode and ownership that new files and folders get in a cache that can be written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    /// The mode of folders. Files get only its read and write bits.
    mode: u32,
    user: u32,
    group: u32,
}

impl Access {
    /// Reads the permissions of the cache at `root`, creating that folder if it is missing.
    ///
    /// Fails if the folder's mode lets nobody write, even for the superuser.
    pub fn of_root(root: &Path, is_public: bool) -> Result<Self> {
        let meta = fs::metadata(root).or_else(|_| create_root(root, is_public)).at("create the cache folder", root)?;
        if meta.mode() & ANYONE_WRITES == 0 {
            return Err(io::Error::from(ErrorKind::ReadOnlyFilesystem)).at("write to", root);
        }
        let is_like_tmp = meta.mode() & LIKE_TMP == LIKE_TMP;
        let mut mode = meta.mode() & if is_like_tmp { 0o755 } else { 0o2777 };
        if !is_public {
            mode &= !OTHERS;
        }
        Ok(Self { mode: mode | 0o700, user: meta.uid(), group: meta.gid() })
    }

    /// Whether other users rely on the mode, so that the umask must not narrow it.
    fn is_shared(self) -> bool {
        self.mode & (GROUP_OR_OTHERS_WRITE | OTHERS) != 0
    }

    /// Whether what this process creates needs another owner or mode before the cache's users, and only they, can use
    /// it.
    fn needs_adjusting(self) -> bool {
        let has_other_group = self.mode & GROUP != 0 && os::group() != self.group;
        self.is_shared() || has_other_group || (os::is_root() && self.user != 0)
    }

    /// Gives `file` the cache's ownership and `mode`. Failures are ignored: a filesystem without owners or modes
    /// refuses, and lets everyone in anyway.
    fn adjust(self, file: &File, mode: u32) {
        let _ = fchown(file, os::is_root().then_some(self.user), Some(self.group));
        // A user who is not in the cache's group cannot give the file to it. The group that the file has instead are
        // outsiders, and get no more than others do.
        let has_other_group = file.metadata().is_ok_and(|meta| meta.gid() != self.group);
        if has_other_group && mode & OTHERS == 0 {
            let _ = file.set_permissions(Permissions::from_mode(mode & !GROUP));
        } else if self.is_shared() {
            let _ = file.set_permissions(Permissions::from_mode(mode));
        }
    }

    /// Creates a file. No other process may be looking for `path` yet, since the permissions are set afterwards.
    pub fn create_file(self, path: &Path) -> io::Result<File> {
        let mode = self.mode & 0o666;
        let file = File::options().read(true).write(true).create_new(true).mode(mode).open(path)?;
        if self.needs_adjusting() {
            self.adjust(&file, mode);
        }
        Ok(file)
    }

    /// Creates a folder and those above it, unless they exist.
    pub fn create_dirs(self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        let created = match (self.create_dir(path), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
                self.create_dirs(parent).and_then(|()| self.create_dir(path))
            }
            (other, _) => other,
        };
        // Another process may have created it meanwhile.
        if created.is_err() && path.is_dir() { Ok(()) } else { created }
    }

    /// Creates one folder. If its permissions need adjusting, that is done under a temporary name, so that other users
    /// never find a folder that they cannot use, even if this process is killed.
    fn create_dir(self, path: &Path) -> io::Result<()> {
        if !self.needs_adjusting() {
            return DirBuilder::new().mode(self.mode).create(path);
        }
        let draft = path.with_file_name(format!(".{}", unique_name()));
        DirBuilder::new().mode(self.mode).create(&draft)?;
        let adjusted = File::open(&draft).map(|folder| self.adjust(&folder, self.mode));
        let renamed = adjusted.and_then(|()| os::rename_no_replace(&draft, path));
        if renamed.is_err() {
            let _ = fs::remove_dir(&draft);
        }
        renamed
    }

    /// Gives others the cache's permissions on `folder` and on the folders between it and `root`. The files in them
    /// keep their modes.
    pub fn open_to_others(self, root: &Path, folder: &Path) {
        let wanted = self.mode & OTHERS;
        for path in folder.ancestors().take_while(|path| *path != root) {
            if let Ok(meta) = fs::metadata(path)
                && meta.mode() & wanted != wanted
            {
                // This fails unless the folder is this user's.
                let _ = fs::set_permissions(path, Permissions::from_mode(meta.mode() | wanted));
            }
        }
    }
}

/// Creates the cache's root folder. It is for its owner alone, unless the cache is public.
fn create_root(root: &Path, is_public: bool) -> io::Result<fs::Metadata> {
    if let Some(parent) = root.parent() {
        fs::create_dir_all(parent)?;
    }
    let mode = if is_public { 0o755 } else { 0o700 };
    match DirBuilder::new().mode(mode).create(root) {
        // Undo the umask. A filesystem without modes refuses, and lets everyone in anyway.
        Ok(()) if is_public => _ = fs::set_permissions(root, Permissions::from_mode(mode)),
        Err(error) if !root.is_dir() => return Err(error),
        _ => {}
    }
    fs::metadata(root)
}

/// Whether others may enter `folder`.
pub(crate) fn others_can_enter(folder: &Path) -> bool {
    fs::metadata(folder).is_ok_and(|meta| meta.mode() & OTHERS_ENTER != 0)
}

/// Whether others who have reached `root` can read all the files in `folder`, which is below it.
pub(crate) fn others_can_read(root: &Path, folder: &Path) -> bool {
    let allows = |path: &Path| {
        let needed = if path.is_dir() { OTHERS_ENTER } else { OTHERS_READ };
        fs::metadata(path).is_ok_and(|meta| meta.mode() & needed != 0)
    };
    let mut is_open = folder.ancestors().take_while(|path| path.starts_with(root)).all(allows);
    walk(folder, &mut |path, _| is_open &= allows(path)).is_ok() && is_open
}
