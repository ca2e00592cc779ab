//! Manual upkeep of the cache: listing, removing, pruning, pinning and checking models, and reporting metrics.
//!
//! All of it is reached through [`Cache`], and is safe while other processes use the same cache. Only a repair fetches
//! from a store.

mod cache;
mod listing;
mod metrics;
#[cfg(feature = "cli")]
mod rollout;
mod select;
mod verify;

pub use self::cache::{Cache, PruneOptions};
pub use self::listing::{CacheListing, CachedModel, Removal};
pub use self::metrics::CacheMetrics;
#[cfg(feature = "cli")]
pub(crate) use self::metrics::write_family;
pub use self::verify::{CacheAudit, CacheDamage};
