//! Runs the command of `--on-change`.
//!
//! Whoever can name a folder in the store, or edit the list, chooses some of the text that the command is told. So that
//! text goes only into its environment, and never into what the shell parses.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use crate::HeldFolder;

/// Runs `command` for the new `folder` of `source`, and waits for it. An error says how it ended.
pub(super) fn run_command(command: &OsStr, source: &str, folder: &HeldFolder) -> Result<(), String> {
    let status = Command::new("/bin/sh")
        .arg("-c")
        .arg(command)
        .env("MEGA_MODEL_DIR", folder.path())
        .env("MEGA_SOURCE", source)
        .env("MEGA_VERSION", folder.version())
        .stdin(Stdio::null())
        // Standard output is for mega's own results.
        .stdout(std::io::stderr())
        .status()
        .map_err(|error| format!("cannot start /bin/sh: {error}"))?;
    if status.success() { Ok(()) } else { Err(status.to_string()) }
}
