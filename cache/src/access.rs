//! Who may read and write what is stored. The cache's own folder says, and nothing in it allows more.
//!
//! A plain `mkdir` opens a folder to everyone, and a model may be private. So what the folder allows to users outside
//! its owner and group counts only in a cache that is public.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use crate::files::unique_name;
use crate::survey::walk;
use crate::{At, Cache, Result, os};

const WRITE: u32 = 0o222;
const OTHERS_WRITE: u32 = 0o022;
const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const OTHERS_ENTER: u32 = 0o001;
const OTHERS_READ: u32 = 0o004;
/// The mode of a folder like `/tmp`, whose users do not trust each other.
const LIKE_TMP: u32 = 0o1002;

/// How to create things in a cache that can be written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    /// For folders.
    mode: u32,
    user: u32,
    group: u32,
}

impl Cache {
    /// Fails if the folder's permissions let nobody write, whoever asks. A new one is its owner's alone, unless the
    /// cache is public.
    pub(crate) fn access(&self) -> Result<Access> {
        let root = self.root();
        let meta = fs::metadata(root).or_else(|_| self.create_root()).at("create the cache folder", root)?;
        if meta.mode() & WRITE == 0 {
            return Err(io::Error::from(ErrorKind::ReadOnlyFilesystem)).at("write to", root);
        }
        let mut mode = if meta.mode() & LIKE_TMP == LIKE_TMP { meta.mode() & 0o755 } else { meta.mode() & 0o2777 };
        if !self.0.is_public {
            mode &= !OTHERS;
        }
        Ok(Access { mode: mode | 0o700, user: meta.uid(), group: meta.gid() })
    }

    fn create_root(&self) -> io::Result<fs::Metadata> {
        let root = self.root();
        root.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mode = if self.0.is_public { 0o755 } else { 0o700 };
        match DirBuilder::new().mode(mode).create(root) {
            // The umask must not close it. A filesystem without modes refuses, and lets everyone in anyway.
            Ok(()) if self.0.is_public => _ = fs::set_permissions(root, fs::Permissions::from_mode(mode)),
            Err(error) if !root.is_dir() => return Err(error),
            _ => {}
        }
        fs::metadata(root)
    }

    /// In a cache that has become public, opens the folders from the root down to `folder`, so that others can reach
    /// what is about to be put there. The files that are in them keep their modes.
    pub(crate) fn open_way_to(&self, folder: &Path) {
        if !self.0.is_public {
            return;
        }
        let Ok(access) = self.access_if_present() else { return };
        let wanted = access.mode & OTHERS;
        for path in folder.ancestors().take_while(|path| *path != self.root()) {
            if let Ok(meta) = fs::metadata(path)
                && meta.mode() & wanted != wanted
            {
                // Only its owner may do this.
                let _ = fs::set_permissions(path, fs::Permissions::from_mode(meta.mode() | wanted));
            }
        }
    }

    /// Whether users outside the owner and the group may enter the cache's own folder.
    pub fn lets_others_enter(&self) -> bool {
        fs::metadata(self.root()).is_ok_and(|meta| meta.mode() & OTHERS_ENTER != 0)
    }

    /// Whether such users can read all the files of `folder`, which is in the cache, once they have reached the cache.
    pub fn lets_others_read(&self, folder: &Path) -> bool {
        let allows = |path: &Path| {
            let needed = if path.is_dir() { OTHERS_ENTER } else { OTHERS_READ };
            fs::metadata(path).is_ok_and(|meta| meta.mode() & needed != 0)
        };
        let mut is_open = folder.ancestors().take_while(|path| path.starts_with(self.root())).all(allows);
        walk(folder, &mut |path, _| is_open &= allows(path)).is_ok() && is_open
    }
}

impl Access {
    /// Whether other users count on the mode, so that the umask must not narrow it.
    fn is_shared(self) -> bool {
        self.mode & (OTHERS_WRITE | OTHERS) != 0
    }

    /// Whether what this process creates has to be handed over, for the folder's users, and only them, to work with it.
    fn hands_over(self) -> bool {
        let has_other_group = self.mode & GROUP != 0 && os::group() != self.group;
        self.is_shared() || has_other_group || os::is_root() && self.user != 0
    }

    /// A filesystem without owners or modes refuses, and lets everyone in anyway.
    fn hand_over(self, file: &File, mode: u32) {
        let _ = fchown(file, os::is_root().then_some(self.user), Some(self.group));
        // A user who is not in the folder's group cannot give the file to it. The file's own group are outsiders.
        let has_other_group = file.metadata().is_ok_and(|meta| meta.gid() != self.group);
        if has_other_group && mode & OTHERS == 0 {
            let _ = file.set_permissions(fs::Permissions::from_mode(mode & !GROUP));
        } else if self.is_shared() {
            let _ = file.set_permissions(fs::Permissions::from_mode(mode));
        }
    }

    /// Creates a file that no other process looks for yet.
    pub fn create_file(self, path: &Path) -> io::Result<File> {
        let mode = self.mode & 0o666;
        let file = File::options().read(true).write(true).create_new(true).mode(mode).open(path)?;
        if self.hands_over() {
            self.hand_over(&file, mode);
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
        created.or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })
    }

    /// Other users never meet it before it is theirs too, even if this process is killed.
    fn create_dir(self, path: &Path) -> io::Result<()> {
        if !self.hands_over() {
            return DirBuilder::new().mode(self.mode).create(path);
        }
        let draft = path.with_file_name(format!(".{}", unique_name()));
        DirBuilder::new().mode(self.mode).create(&draft)?;
        let opened = File::open(&draft).map(|folder| self.hand_over(&folder, self.mode));
        opened.and_then(|()| os::rename_new(&draft, path)).inspect_err(|_| _ = fs::remove_dir(&draft))
    }
}
