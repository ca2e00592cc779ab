//! A manifest that a push or `mega manifest` has left in a destination.
//!
//! Loads hold a folder's files to its manifest. So before files are replaced or removed, their entries are taken out of
//! it. The other entries stay.

use std::fs::{self, File};
use std::io;

use super::compare::sha256_of;
use super::update::Changes;
use crate::base::error::some_of;
use crate::context::Context;
use crate::format::manifest::{FileChecksums, MANIFEST, Manifest};
use crate::ops::stage::StagingFolder;
use crate::{Error, ErrorKind, Result};

/// What happens to the manifest.
pub(super) enum Amendment {
    /// There is none, or it stays true.
    None,
    /// It is damaged, or of a later version, and is left alone.
    Unreadable,
    /// A manifest without these entries is staged.
    Drop(Vec<String>),
    /// No entry would be left.
    Remove,
}

impl Amendment {
    /// Stages the manifest that fits the folder after `changes`, whose files are staged.
    pub fn stage(stage: &StagingFolder, changes: &Changes) -> Result<Self> {
        let path = stage.folder.join(MANIFEST);
        if changes.remove.contains_key(MANIFEST) || !path.is_file() {
            return Ok(Self::None);
        }
        let Some(manifest) = fs::read(&path).ok().and_then(|bytes| Manifest::parse(&bytes, MANIFEST).ok()) else {
            return Ok(Self::Unreadable);
        };
        let stays_true = |name: &String, sums: &FileChecksums| {
            if !changes.write.contains(name) {
                return !changes.remove.contains_key(name);
            }
            let staged = stage.hidden_path.join(name);
            staged.metadata().is_ok_and(|meta| meta.len() == sums.size)
                && sha256_of(&staged).is_ok_and(|found| found == sums.sha256)
        };
        let mut entries = manifest.files;
        let dropped = entries.extract_if(.., |name, sums| !stays_true(name, sums));
        let dropped: Vec<_> = dropped.map(|(name, _)| name).collect();
        if dropped.is_empty() {
            return Ok(Self::None);
        }
        if path.is_symlink() && !changes.force {
            let message = format!("`{}` is a link, and lists files that would change", path.display());
            let hint = "remove the link, use another folder, or pass --force to replace it";
            return Err(Error::new(ErrorKind::Conflict, message, hint));
        }
        if entries.is_empty() {
            return Ok(Self::Remove);
        }
        let mut pushed = manifest.pushed;
        if let Some(names) = &mut pushed {
            names.retain(|name| entries.contains_key(name));
        }
        let mut amended = Manifest::new(manifest.location, entries);
        amended.pushed = pushed;
        stage.write(MANIFEST, &amended.to_bytes())?;
        // A file that is newer than its manifest is an edit, and must not come to look like damage.
        let keep_time = || File::open(stage.hidden_path.join(MANIFEST))?.set_modified(path.metadata()?.modified()?);
        keep_time().map_err(|error| stage.write_error(MANIFEST, &error))?;
        Ok(Self::Drop(dropped))
    }

    pub fn apply(self, context: &Context, stage: &StagingFolder) -> io::Result<()> {
        let what = match self {
            Self::None => return Ok(()),
            Self::Unreadable => "cannot be read, and may not match the new files".into(),
            Self::Drop(names) => {
                stage.move_in(MANIFEST)?;
                format!("no longer lists {}, which are replaced or removed", some_of(names))
            }
            Self::Remove => {
                stage.remove(MANIFEST)?;
                "is removed, since all the files that it listed are replaced or removed".into()
            }
        };
        let folder = stage.folder.display();
        let message = format!("the manifest of `{folder}` {what}; run `mega manifest` to give the new files checksums");
        context.reporter.warn("manifest", message);
        Ok(())
    }
}
