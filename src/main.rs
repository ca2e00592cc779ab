//! The `mega` command.

#[allow(unsafe_code)]
fn main() -> std::process::ExitCode {
    // SAFETY: no thread has been started.
    unsafe { mega_loader::cli::main(std::env::args_os()) }.into()
}
