//! `mega run`: prefetches a model, and runs a command on its folder.
//!
//! The command replaces this process and inherits its hold on the model. So signals, the terminal and the exit status
//! need no forwarding, and there is no mega process whose death could leave the command with an unprotected model.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind::NotFound;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::args::Run;
use super::invocation::Invocation;
use super::sharing::warn_if_private;
use super::text::{HOW_TO_CHOOSE_FILES, print_left_out};
use crate::{Error, HeldFolder, Result};

// The exit statuses that a shell gives to a command that it cannot start.
const NOT_FOUND: u8 = 127;
const NOT_EXECUTABLE: u8 = 126;

/// Prefetches the model, and returns its folder, which is safe from eviction for as long as it is held.
pub(super) fn prepare(invocation: &mut Invocation<'_>, arguments: &Run) -> Result<HeldFolder> {
    let source = invocation.common.source(&arguments.source);
    let folder = invocation.console.wait_for(invocation.loader.hold(source, arguments.fetching.options()))?;
    print_left_out(folder.left_out(), HOW_TO_CHOOSE_FILES);
    warn_if_private(invocation.loader, [folder.path()]);
    Ok(folder)
}

/// Replaces this process with `command`. Returns only if that cannot be started, with the error and the exit status.
///
/// `private_variables` are the environment variables that mega set for itself, which the command must not inherit.
pub(super) fn exec(folder: &HeldFolder, command: &[OsString], private_variables: &[&str]) -> (Error, u8) {
    let words: Vec<_> = command.iter().map(|word| expand_placeholders(word, folder)).collect();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("MEGA_MODEL_DIR", folder.path()).env("MEGA_VERSION", folder.version());
    for name in private_variables {
        command.env_remove(name);
    }
    let error = match folder.bequeath() {
        Ok(()) => command.exec(),
        Err(error) => error,
    };
    let status = if error.kind() == NotFound { NOT_FOUND } else { NOT_EXECUTABLE };
    (Error::io("run", words[0].display(), &error).with_hint("check the command after `--`, and PATH"), status)
}

/// Replaces `{}`, `{file}` and `{{}}` in one argument of the command.
fn expand_placeholders(word: &OsStr, folder: &HeldFolder) -> OsString {
    let file = folder.first_weights();
    let placeholders = [("{{}}", OsStr::new("{}")), ("{}", folder.path().as_os_str()), ("{file}", file.as_os_str())];
    let mut rest = word.as_bytes();
    let mut expanded = Vec::<u8>::new();
    while let Some(&first) = rest.first() {
        // After a key in JSON, `{}` is an empty object and not a placeholder.
        let is_json = expanded.trim_ascii_end().ends_with(b"\":") && rest.starts_with(b"{}");
        match placeholders.iter().find(|(placeholder, _)| rest.starts_with(placeholder.as_bytes())) {
            Some((placeholder, value)) if !is_json => {
                expanded.extend(value.as_bytes());
                rest = &rest[placeholder.len()..];
            }
            _ => {
                expanded.push(first);
                rest = &rest[1..];
            }
        }
    }
    OsString::from_vec(expanded)
}
