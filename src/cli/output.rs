//! The result of a subcommand, and printing to standard output.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::console::print_error;
use crate::{Error, Result};

/// The exit status of a command that failed.
pub(super) const FAILURE: u8 = 1;
/// The exit status for a wrong argument or setting.
pub(super) const WRONG_USAGE: u8 = 2;

/// A subcommand's result, in both of its forms.
pub(super) struct Output {
    /// What is printed with `--json`.
    pub json: Value,
    /// What is printed otherwise.
    pub text: String,
    /// The exit status.
    pub status: u8,
}

impl Output {
    /// The result of a command that succeeded.
    pub fn new(json: Value, text: String) -> Self {
        Self { json, text, status: 0 }
    }

    /// For a command that has a result to show even if it fails. If there is a `failure`, this prints it to standard
    /// error, adds it to the JSON, and sets the exit status.
    pub fn with_failure(mut self, failure: Option<Error>) -> Self {
        if let Some(error) = failure {
            print_error(&error);
            self.json["error"] = json!(error);
            self.status = FAILURE;
        }
        self
    }
}

/// Writes `output` to standard output, and flushes it.
pub(super) fn print(output: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(output.as_bytes()).and_then(|()| stdout.flush()) {
        // A closed pipe is not a failure: the reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.map_err(|error| Error::io("write", "standard output", &error)),
    }
}
