//! The `mega` command.

fn main() -> std::process::ExitCode {
    mega_loader::cli::main(std::env::args_os()).into()
}
