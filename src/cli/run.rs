//! `mega run`. The command takes this process's place, so its signals, terminal and exit status need no passing on, and
//! nothing that kills mega can leave it running on a model that is no longer held.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind::NotFound;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::args::Run;
use super::commands::{Session, TO_CHOOSE, name_left_out};
use crate::{Error, HeldFolder, Result};

/// As a shell has them.
const NOT_FOUND: u8 = 127;
const NOT_EXECUTABLE: u8 = 126;

impl Session<'_> {
    pub fn hold(mut self, arguments: &Run) -> Result<HeldFolder> {
        let source = self.common.source(&arguments.source);
        let folder = self.console.watch(self.loader.hold(source, arguments.fetching.options()))?;
        name_left_out(folder.left_out(), TO_CHOOSE);
        self.warn_if_closed([folder.path()]);
        Ok(folder)
    }
}

/// Returns only if the command cannot be started. `ours` are variables that mega has set for itself.
pub(super) fn exec(folder: &HeldFolder, command: &[OsString], ours: &[&str]) -> (Error, u8) {
    let words: Vec<_> = command.iter().map(|word| fill_in(word, folder)).collect();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("MEGA_MODEL_DIR", folder.path());
    ours.iter().for_each(|name| _ = command.env_remove(name));
    let error = folder.bequeath().err().unwrap_or_else(|| command.exec());
    let status = if error.kind() == NotFound { NOT_FOUND } else { NOT_EXECUTABLE };
    (Error::io("run", words[0].display(), &error).with_hint("check the command after `--`, and PATH"), status)
}

fn fill_in(word: &OsStr, folder: &HeldFolder) -> OsString {
    let file = folder.first_weights();
    let marks = [("{{}}", OsStr::new("{}")), ("{}", folder.path().as_os_str()), ("{file}", file.as_os_str())];
    let (mut rest, mut filled) = (word.as_bytes(), Vec::<u8>::new());
    while let Some(first) = rest.first() {
        // After a key in JSON, it is an empty object.
        let is_json = filled.trim_ascii_end().ends_with(b"\":") && rest.starts_with(b"{}");
        let found = marks.iter().find(|(mark, _)| rest.starts_with(mark.as_bytes()) && !is_json);
        filled.extend(found.map_or(std::slice::from_ref(first), |(_, value)| value.as_bytes()));
        rest = &rest[found.map_or(1, |(mark, _)| mark.len())..];
    }
    OsString::from_vec(filled)
}
