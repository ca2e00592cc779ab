//! Waits for the library's futures without the GIL.
//!
//! About every 50 ms the waiting thread takes the GIL back, to run signal handlers and update the progress bar. An
//! exception there, as for Ctrl-C, cancels the work.

use pyo3::prelude::*;

use crate::error::Result;

/// Waits for `work`.
pub(crate) fn wait<T: Send>(py: Python<'_>, work: impl Future<Output = mega_loader::Result<T>> + Send) -> Result<T> {
    wait_with(py, work, tick)
}

/// Waits for `work` that opens a model. If `loader` has to wait for an upload, that is logged at once.
pub(crate) fn wait_and_log<T: Send>(
    py: Python<'_>,
    loader: &mega_loader::Loader,
    work: impl Future<Output = mega_loader::Result<T>> + Send,
) -> Result<T> {
    wait_with(py, work, |py| {
        for message in loader.take_announcements() {
            let logger = py.import("logging")?.call_method1("getLogger", ("mega_loader",))?;
            logger.call_method1("warning", ("%s", message))?;
        }
        tick(py)
    })
}

fn wait_with<T: Send>(
    py: Python<'_>,
    work: impl Future<Output = mega_loader::Result<T>> + Send,
    on_tick: impl Fn(Python<'_>) -> PyResult<()> + Sync,
) -> Result<T> {
    let finished = py.detach(|| mega_loader::block_on_with(work, || Python::attach(&on_tick)))?;
    Ok(finished?)
}

fn tick(py: Python<'_>) -> PyResult<()> {
    py.check_signals()?;
    py.import("mega_loader._core.progress")?.call_method0("tick")?;
    Ok(())
}
