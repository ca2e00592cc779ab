//! Signals.
#![allow(unsafe_code)]

/// Keeps a write to a closed connection on this thread from ending the process. Rust, Python and Java ignore SIGPIPE,
/// but a program in C need not, and a library must not change that for it.
pub(crate) fn block_sigpipe_on_this_thread() {
    // SAFETY: the set is emptied before it is used, and only this thread's mask changes.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}

/// Makes SIGTERM and Ctrl-C end this process if it is the first of a container. Such a process gets only the signals
/// that it has a handler for, so it would otherwise ignore them.
#[cfg(feature = "cli")]
pub(crate) fn let_signals_end_init() {
    extern "C" fn end(signal: libc::c_int) {
        // SAFETY: `_exit` may be called in a signal handler.
        unsafe { libc::_exit(128 + signal) }
    }
    if std::process::id() != 1 {
        return;
    }
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: `end` has a handler's signature, and touches no state.
        unsafe { libc::signal(signal, end as extern "C" fn(_) as libc::sighandler_t) };
    }
}
