//! Checks a local folder that is handed over in place. Its user gets all that it holds, also what mega would leave out.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::contents::check_other_files;
use crate::base::os;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{HiddenKind, JOURNAL, MANIFEST};
use crate::format::signature::SIGNATURE;
use crate::resolve::file_set::FileSet;
use crate::resolve::signature_state::TrustedSignature;
use crate::resolve::source::{Address, Need};
use crate::resolve::written_files::WRITTEN_FILES;
use crate::{Error, ErrorKind, Result};

/// If `files` are in a local folder and have a trusted signature, fails unless that covers every file in the folder.
///
/// The files that `need` covers have been compared with the signature already. The others are compared now, except that
/// a caller who wants only the config and the tokenizer does not wait for the model's main weights to be read.
pub(crate) async fn check_local_folder(context: &Arc<Context>, files: &FileSet, need: Need) -> Result<()> {
    let (Some(signature), Address::Local(root)) = (&files.signature.trusted, &files.folder) else { return Ok(()) };
    let checked: HashSet<_> = files.needed(need).iter().map(|file| file.name.clone()).collect();
    let open_others = {
        let (context, signature, root) = (context.clone(), signature.clone(), root.clone());
        let manifest = files.manifest.parsed.clone();
        move || {
            let mut paths = Vec::new();
            walk(&signature, &root, "", &mut paths)?;
            paths.retain(|path| !checked.contains(path));
            os::allow_open_files(paths.len() + 300);
            paths.iter().map(|path| SourceFile::local(&context, &root, path, manifest.as_deref())).collect()
        }
    };
    let opened: Result<Vec<_>> = blocking(open_others).await;
    let mut others = opened?;
    if need == Need::Companions {
        others.retain(|file| !layout::is_main_weights(&file.name));
    }
    check_other_files(context, signature, &files.folder, others).await
}

/// Whether the file at `path` is the signature, or one that mega keeps in a folder. Any other file in mega's hidden
/// folders could be found by a program that searches for code or weights.
fn is_own_file(path: &str) -> bool {
    [SIGNATURE, MANIFEST, JOURNAL].contains(&path)
        || path.rsplit('/').next() == Some(WRITTEN_FILES)
        || HiddenKind::of(path).is_some()
}

/// Adds the files in the subfolder `prefix` of `root` to `paths`, and fails at the first that is not signed.
///
/// It follows links. One that leads in a circle ends the walk, since the signature cannot cover all that is behind it.
fn walk(signature: &TrustedSignature, root: &Path, prefix: &str, paths: &mut Vec<String>) -> Result<()> {
    let folder = root.join(prefix);
    let unlisted = |error| Error::io("list", folder.display(), &error);
    for item in fs::read_dir(&folder).map_err(unlisted)? {
        let item = item.map_err(unlisted)?;
        let path = format!("{prefix}{}", item.file_name().to_string_lossy());
        if item.path().is_dir() {
            walk(signature, root, &format!("{path}/"), paths)?;
        } else if is_own_file(&path) {
            continue;
        } else if signature.digest(&path).is_some() {
            paths.push(path);
        } else {
            let message = format!(
                "`{}` would be handed over with `{path}` in it, which `{}` does not cover",
                root.display(),
                signature.label()
            );
            let hint = "remove it, or take only the model's own files, with --to DIR or --cache-local";
            return Err(Error::new(ErrorKind::AccessDenied, message, hint));
        }
    }
    Ok(())
}
