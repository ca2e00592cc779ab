//! Checked blocks on local disk, shared by processes. This crate knows nothing of networks or tensors.
//!
//! Start at [`Cache`]. An [`Entry`] holds one version of one object, in blocks. A [`CatalogEntry`] says which entries
//! make up a model. Eviction removes whole models, and spares those that are pinned or in use. The files on disk are
//! described in `docs/cache.md`.
//!
//! No byte is trusted because of how it was written. Every block has a CRC that readers check, and sealing checks each
//! block that the sealing process has not seen itself. So a kill, a power cut or a filesystem whose locks do nothing
//! can cost a refetch, but cannot yield a wrong byte. Locks only keep processes from doing the same work twice.
//!
//! Each module imports only those above it:
//!
//! | module | job |
//! |---|---|
//! | `error`, `key`, `table`, `checkpoints` | errors, names, and blocks with their CRCs |
//! | `disk` | the cache's folder: its layout, permissions, atomic writes and system calls |
//! | `shared_state`, `eviction_lock` | the one file through which processes coordinate, and the main lock on it |
//! | `context` | the settings and state that all handles on a cache share |
//! | `metadata` | the catalog, records, links, pins and holds |
//! | `entry` | reading, writing and sealing one object |
//! | `inventory` | a scan of everything in the cache |
//! | `eviction` | what is removed, in which order (`eviction/order.rs`), and how |
//! | `space` | reserving space within the limit |
//! | `replace` | replacing a damaged entry |
//! | `cache` | the public face of all these |

mod cache;
mod checkpoints;
mod context;
mod disk;
mod entry;
mod error;
mod eviction;
mod eviction_lock;
mod inventory;
mod key;
mod metadata;
mod replace;
mod shared_state;
mod space;
mod table;

pub use cache::Cache;
pub use checkpoints::CHECKPOINT_EVERY;
pub use disk::descriptors::{DescriptorPool, Pooled};
pub use disk::os::{Disk, disk, open_file_limit};
pub use disk::presence::Presence;
pub use entry::folders::is_safe_name;
pub use entry::handle::{DataFile, Entry};
pub use entry::seal::{SealOutcome, Unsealed};
pub use entry::writer::{Claim, Writer};
pub use error::{Error, Result};
pub use eviction::commands::Pruning;
pub use eviction::remove::Removed;
pub use inventory::model::ModelVersion;
pub use inventory::summary::Inventory;
pub use key::{Key, ModelId};
pub use metadata::catalog::{CatalogEntry, CatalogFile, OwnedPath};
pub use metadata::hold::Hold;
pub use metadata::pins::{PinScope, PreviousVersion};
pub use shared_state::Counts;
pub use space::{Shortfall, SpaceRequest};
pub use table::{BLOCK_SIZE, Crc, Fill, block_count, block_range, blocks_of};
