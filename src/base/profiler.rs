//! Shows each operation as an NVTX range, if the process runs under one of NVIDIA's profilers.

use mega_drivers::nvtx::Nvtx;
use mega_remote::Observer;

#[derive(Debug)]
struct Ranges {
    nvtx: &'static Nvtx,
    stage: &'static str,
}

impl Observer for Ranges {
    fn start(&self, label: Option<&str>) -> u64 {
        match label {
            Some(label) => self.nvtx.start_range(&format!("mega {}: {label}", self.stage)),
            None => self.nvtx.start_range(&format!("mega {}", self.stage)),
        }
    }

    fn end(&self, id: u64) {
        self.nvtx.end_range(id);
    }
}

/// An observer for the operations of `stage`. `None` unless there is a profiler to tell.
pub(super) fn observer(stage: &'static str) -> Option<Box<dyn Observer>> {
    let nvtx = Nvtx::if_profiled()?.as_ref().ok()?;
    Some(Box::new(Ranges { nvtx, stage }))
}

/// Why a profiler that is listening gets no ranges, if it does not.
pub(crate) fn warning() -> Option<String> {
    let error = Nvtx::if_profiled()?.as_ref().err()?;
    Some(format!("the profiler gets no NVTX ranges: {error}; {}", error.hint))
}
