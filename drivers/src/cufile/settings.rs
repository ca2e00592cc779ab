//! The settings of the `gds` backend, and what cuFile makes of them.

/// How reads and writes are given to cuFile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// One call at a time from each of many threads.
    #[default]
    Mt,
    /// In batches.
    Batch,
}

/// Whether cuFile may serve a request by ordinary system calls, which it calls compatibility mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compat {
    /// As cuFile's own configuration says.
    #[default]
    Auto,
    /// Always.
    On,
    /// Never: go direct or fail.
    Off,
}

/// What is known about the path by which cuFile moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// From storage to the GPU by DMA.
    Direct,
    /// By ordinary system calls. This is not GPUDirect Storage.
    Compat,
    /// DMA is possible, but cuFile may use compatibility mode for a file and not say so.
    Unknown,
}

/// How the `gds` backend works. Start from the default, and set fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How requests are given to cuFile.
    pub engine: Engine,
    /// Whether cuFile may use ordinary system calls. The first use of cuFile decides this for the process.
    pub compat: Compat,
    /// The most threads of the `mt` engine.
    pub thread_count: usize,
    /// The most batches under way.
    pub batch_pool_size: usize,
    /// The most requests in a batch.
    pub batch_limit: usize,
    /// The most bytes in a request.
    pub max_request_size: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            engine: Engine::default(),
            compat: Compat::default(),
            thread_count: 16,
            batch_pool_size: 16,
            batch_limit: 128,
            max_request_size: 16 << 20,
        }
    }
}
