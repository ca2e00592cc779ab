//! The `mega` command.

#[allow(unsafe_code)]
fn main() -> std::process::ExitCode {
    // SAFETY: this is the first thing that the program does, so no other thread is running.
    unsafe { mega_loader::cli::main(std::env::args_os()) }.into()
}
