//! GPUDirect Storage, through NVIDIA's cuFile library.
//!
//! A direct read must be aligned, and tensors in a file seldom are. So [`Gds`] reads aligned spans into staging buffers
//! that are registered with cuFile, and the caller copies the tensors out of those.

mod batch;
mod buffer;
mod ffi;
mod file;
mod gds;
mod settings;
mod start;
mod storage;

pub use self::file::GdsFile;
pub use self::gds::{Gds, GdsLane};
pub use self::settings::{Compat, Engine, Mode, Settings};
pub use self::start::{check_direct_path, check_hazards, describe};
pub use self::storage::Storage;
