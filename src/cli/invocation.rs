//! The state that every subcommand runs with.

use super::args::Common;
use super::console::Console;
use crate::Loader;

/// One run of the command.
pub(super) struct Invocation<'a> {
    pub loader: &'a Loader,
    pub console: Console,
    /// The options that all subcommands take.
    pub common: &'a Common,
}

impl<'a> Invocation<'a> {
    pub fn new(loader: &'a Loader, common: &'a Common) -> Self {
        Self { loader, console: Console::new(loader), common }
    }
}
