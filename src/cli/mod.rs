//! The `mega` command. It is in the library so that the Python package can run it too.
//!
//! `args` defines the command line, and this module calls the function of the chosen subcommand. Results go to standard
//! output, as text or as one JSON object (`output`). Progress, warnings and errors go to standard error (`console`).
//! Nothing that is printed contains a secret from a URL.

mod args;
mod cache;
mod console;
mod convert;
mod doctor;
mod inspect;
mod invocation;
mod load;
mod manifest;
mod model_list;
mod output;
mod pins;
mod prefetch;
mod push;
mod run;
mod sharing;
mod text;
mod watch;

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser};
use serde_json::json;

use self::args::{Cli, Command};
use self::invocation::Invocation;
use self::output::{FAILURE, Output, WRONG_USAGE, print};
use crate::base::error::printable;
use crate::base::os;
use crate::{Error, ErrorKind, HeldFolder, Loader, Result};

const CUFILE_LOG: &str = "CUFILE_LOGFILE_PATH";

/// Runs the command and returns its exit status. Signals end the process without clean-up: the cache survives any kill.
///
/// # Safety
/// It changes the environment, so no other thread may be running.
#[allow(unsafe_code)]
pub unsafe fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    // Without this, cuFile creates cufile.log in the working folder, whatever it is told through its API.
    let sets_cufile_log = [CUFILE_LOG, "CUFILE_ENV_PATH_JSON"].iter().all(|name| std::env::var_os(name).is_none());
    if sets_cufile_log {
        // SAFETY: the caller guarantees that no other thread is running, so none can be reading the environment.
        unsafe { std::env::set_var(CUFILE_LOG, "/dev/null") };
    }
    os::let_signals_end_init();
    let arguments: Vec<_> = arguments.into_iter().collect();
    let cli = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(error) => {
            let as_json = arguments.iter().take_while(|word| *word != "--").any(|word| word == "--json");
            return report_usage(error, as_json);
        }
    };
    let as_json = cli.common.json;
    match run(&cli) {
        Ok(Outcome::Print(output)) => {
            let text = if as_json { format!("{}\n", output.json) } else { output.text };
            match print(&text) {
                Ok(()) => output.status,
                Err(error) => report_failure(&error, as_json),
            }
        }
        Ok(Outcome::Exec(folder, command)) => {
            let (error, status) = run::exec(&folder, command, if sets_cufile_log { &[CUFILE_LOG] } else { &[] });
            report_failure(&error, as_json);
            status
        }
        Err(error) => report_failure(&error, as_json),
    }
}

/// What is left to do once a subcommand has done its work.
enum Outcome<'a> {
    Print(Output),
    /// Replace this process with the command of `mega run`.
    Exec(HeldFolder, &'a [OsString]),
}

fn run(cli: &Cli) -> Result<Outcome<'_>> {
    // These two must work even if the settings are broken, so they run without a loader.
    match cli.command {
        Command::Doctor => return Ok(Outcome::Print(doctor::doctor(cli.options())?)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "mega", &mut script);
            let text = String::from_utf8_lossy(&script).into_owned();
            return Ok(Outcome::Print(Output::new(json!({"script": text}), text)));
        }
        _ => {}
    }
    let loader = Loader::new(cli.options()?)?;
    // Create the trace file first, so that a path that cannot be written fails before the work and not after it.
    if let Some(path) = cli.common.trace.as_deref().map(os::absolute).transpose()? {
        std::fs::File::create(&path).map_err(|error| Error::io("write the trace", path.display(), &error))?;
    }
    let outcome = dispatch(&cli.command, &mut Invocation::new(&loader, &cli.common));
    // The trace is written after a failure too.
    let traced = match &cli.common.trace {
        Some(path) => loader.write_trace(path),
        None => Ok(()),
    };
    let outcome = outcome?;
    traced?;
    Ok(outcome)
}

/// Runs a subcommand that needs a loader.
fn dispatch<'a>(command: &'a Command, invocation: &mut Invocation<'_>) -> Result<Outcome<'a>> {
    let output = match command {
        Command::Load(arguments) => load::load(invocation, arguments)?,
        Command::Prefetch(arguments) if arguments.watch => match watch::watch(invocation, arguments)? {},
        Command::Prefetch(arguments) => prefetch::prefetch(invocation, arguments)?,
        Command::Inspect { source } => inspect::inspect(invocation, source)?,
        Command::Convert(arguments) => convert::convert(invocation, arguments)?,
        Command::Push(arguments) => push::push(invocation, arguments)?,
        Command::Manifest { source } => manifest::write(invocation, source)?,
        Command::Verify { source } => manifest::verify(invocation, source)?,
        Command::Cache(command) => cache::cache(invocation, command)?,
        Command::Run(arguments) => return Ok(Outcome::Exec(run::prepare(invocation, arguments)?, &arguments.command)),
        Command::Doctor | Command::Completions { .. } => unreachable!("it has run without a loader"),
    };
    Ok(Outcome::Print(output))
}

/// Prints a mistake in the command line, or the help or version that was asked for. Returns the exit status.
fn report_usage(mut error: clap::Error, as_json: bool) -> u8 {
    // A misplaced argument may be a URL with a secret in it.
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        let Some(ContextValue::String(text)) = error.get(kind) else { continue };
        let shown = match text.split_once("://") {
            Some((scheme, _)) => format!("{scheme}://..."),
            None => mega_remote::without_secrets(text),
        };
        error.insert(kind, ContextValue::String(printable(&shown)));
    }
    if as_json && error.use_stderr() {
        let text = error.render().to_string();
        let message: Vec<_> = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty()).collect();
        let message = message.iter().map(|line| line.trim()).collect::<Vec<_>>().join(" ");
        return report_failure(&Error::argument(message, "see `mega --help`"), true);
    }
    // There is nowhere left to report a failure to print.
    let _ = error.print();
    if error.use_stderr() { WRONG_USAGE } else { 0 }
}

/// Prints `error`, and returns the exit status for it.
fn report_failure(error: &Error, as_json: bool) -> u8 {
    if as_json {
        let _ = print(&format!("{}\n", json!({ "error": error })));
    }
    console::print_error(error);
    if error.kind() == ErrorKind::InvalidArgument { WRONG_USAGE } else { FAILURE }
}
