//! Signals, for the `mega` command.
#![allow(unsafe_code)]

/// Makes SIGTERM and Ctrl-C end this process if it is the first of a container. Such a process gets only the signals
/// that it has a handler for, so it would otherwise ignore them.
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
