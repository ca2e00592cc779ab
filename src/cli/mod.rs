//! The `mega` command. It is in the library so that the Python package can run it too.

mod args;
mod cache;
mod commands;
mod console;
mod doctor;
mod list;
mod pins;
mod publishing;
mod run;
mod sharing;
mod watch;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser};
use serde_json::json;

use self::args::{Cli, Command};
use self::commands::{Report, Session};
use self::console::Console;
use crate::{Error, ErrorKind, HeldFolder, Loader, Result};

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const CUFILE_LOG: &str = "CUFILE_LOGFILE_PATH";

/// Runs the command and returns its exit status. Signals are left to end the process: the cache survives any kill.
///
/// # Safety
/// It changes the environment, so no other thread may be running.
#[allow(unsafe_code)]
pub unsafe fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    // Otherwise cuFile leaves cufile.log in the working folder, whatever it is told through its API.
    let is_unset = [CUFILE_LOG, "CUFILE_ENV_PATH_JSON"].iter().all(|name| std::env::var_os(name).is_none());
    if is_unset {
        // SAFETY: the caller's promise.
        unsafe { std::env::set_var(CUFILE_LOG, "/dev/null") };
    }
    crate::base::os::let_signals_end_init();
    let arguments: Vec<_> = arguments.into_iter().collect();
    let cli = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(error) => {
            return usage(error, arguments.iter().take_while(|word| *word != "--").any(|word| word == "--json"));
        }
    };
    let ended = run(&cli).and_then(|outcome| match outcome {
        Outcome::Report(report, status) => {
            print(&if cli.common.json { format!("{}\n", report.json) } else { report.text }).map(|()| status)
        }
        Outcome::Command(folder, command) => {
            let (error, status) = run::exec(&folder, command, if is_unset { &[CUFILE_LOG] } else { &[] });
            fail(&error, cli.common.json);
            Ok(status)
        }
    });
    ended.unwrap_or_else(|error| fail(&error, cli.common.json))
}

/// What is left to do once the work is done.
enum Outcome<'a> {
    /// With the exit status.
    Report(Report, u8),
    Command(HeldFolder, &'a [OsString]),
}

fn run(cli: &Cli) -> Result<Outcome<'_>> {
    match cli.command {
        Command::Doctor => {
            let (report, healthy) = doctor::examine(cli.options())?;
            return Ok(Outcome::Report(report, if healthy { 0 } else { FAILED }));
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "mega", &mut script);
            let text = String::from_utf8_lossy(&script).into_owned();
            return Ok(Outcome::Report(Report { json: json!({"script": text}), text }, 0));
        }
        _ => {}
    }
    let loader = Loader::new(cli.options()?)?;
    // A path that cannot be written is found before the work. A failure gets its trace too.
    if let Some(path) = cli.common.trace.as_deref().map(crate::base::os::absolute).transpose()? {
        std::fs::File::create(&path).map_err(|error| Error::io("write the trace", path.display(), &error))?;
    }
    let outcome = work(cli, Session { console: Console::new(&loader), loader: &loader, common: &cli.common });
    let traced = cli.common.trace.iter().try_for_each(|path| loader.write_trace(path));
    outcome.and_then(|outcome| traced.map(|()| outcome))
}

fn work<'a>(cli: &'a Cli, session: Session<'_>) -> Result<Outcome<'a>> {
    let with_status = |(report, status)| Outcome::Report(report, status);
    let report = match &cli.command {
        Command::Load(arguments) => session.load(arguments),
        Command::Prefetch(arguments) if arguments.watch => session.watch(arguments).map(|never| match never {}),
        Command::Prefetch(arguments) => session.prefetch(arguments),
        Command::Inspect { source } => session.inspect(source),
        Command::Convert(arguments) => session.convert(arguments),
        Command::Push(arguments) => session.push(arguments),
        Command::Manifest { source } => session.manifest(source),
        Command::Run(arguments) => return Ok(Outcome::Command(session.hold(arguments)?, &arguments.command)),
        Command::Verify { source } => return session.verify(source).map(with_status),
        Command::Cache(command) => return session.cache(command).map(with_status),
        Command::Doctor | Command::Completions { .. } => unreachable!("it has run without a loader"),
    };
    Ok(Outcome::Report(report?, 0))
}

fn print(output: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(output.as_bytes()).and_then(|()| stdout.flush()) {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.map_err(|error| Error::io("write", "standard output", &error)),
    }
}

fn usage(mut error: clap::Error, as_json: bool) -> u8 {
    // A misplaced argument may be a URL with a secret in it.
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        let Some(ContextValue::String(text)) = error.get(kind) else { continue };
        let shown = match text.split_once("://") {
            Some((scheme, _)) => format!("{scheme}://..."),
            None => mega_remote::without_secrets(text),
        };
        error.insert(kind, ContextValue::String(crate::base::error::printable(&shown)));
    }
    if as_json && error.use_stderr() {
        let text = error.render().to_string();
        let message: Vec<_> = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty()).collect();
        let message = message.iter().map(|line| line.trim()).collect::<Vec<_>>().join(" ");
        return fail(&Error::argument(message, "see `mega --help`"), true);
    }
    // There is nowhere left to report a failure to print.
    let _ = error.print();
    if error.use_stderr() { WRONG_USAGE } else { 0 }
}

fn fail(error: &Error, as_json: bool) -> u8 {
    if as_json {
        let _ = print(&format!("{}\n", json!({ "error": error })));
    }
    console::complain(error);
    if error.kind() == ErrorKind::InvalidArgument { WRONG_USAGE } else { FAILED }
}
