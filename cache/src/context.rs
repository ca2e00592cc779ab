//! The settings and state that a [`Cache`](crate::Cache), its clones and its open entries share within one process.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use crate::disk::descriptors::DescriptorPool;
use crate::disk::dir::CacheDir;
use crate::disk::os::{self, Disk};
use crate::error::Result;
use crate::eviction_lock::{EvictionGuard, EvictionLock};
use crate::key::Key;

/// A cache that has a limit still leaves this much of its disk free, or a hundredth if that is less.
const LEAST_FREE: u64 = 256 << 20;

#[derive(Debug)]
pub(crate) struct CacheContext {
    pub dir: CacheDir,
    /// The limit on the cache's size that the user has set.
    pub limit: Option<u64>,
    pub eviction_lock: EvictionLock,
    /// The sources whose models this process may evict although they are pinned.
    pub expendable: Mutex<HashSet<Key>>,
    pub descriptors: Arc<DescriptorPool>,
}

impl CacheContext {
    /// Takes the eviction lock. It may wait for another process.
    pub fn lock_eviction(&self) -> Result<EvictionGuard> {
        self.eviction_lock.acquire(&self.dir)
    }

    /// Whether this process may evict the pinned models of `source`.
    pub fn is_expendable(&self, source: &Key) -> bool {
        self.expendable.lock().unwrap_or_else(PoisonError::into_inner).contains(source)
    }

    /// The most that the cache may take, by its own limit and by the free space on its disk, if it now takes `used`.
    pub fn effective_limit(&self, used: u64) -> u64 {
        // The cache's folder may not exist yet.
        let disk = self.dir.root().ancestors().find_map(|folder| os::disk(folder).ok());
        effective_limit(self.limit, disk, used)
    }
}

fn effective_limit(limit: Option<u64>, disk: Option<Disk>, used: u64) -> u64 {
    let own_limit = limit.unwrap_or(u64::MAX);
    // Some filesystems report no size.
    let Some(disk) = disk.filter(|disk| disk.size > 0) else { return own_limit };
    let left_free = if limit.is_some() { LEAST_FREE.min(disk.size / 100) } else { disk.size / 10 };
    own_limit.min(used.saturating_add(disk.free).saturating_sub(left_free))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenth_of_the_disk_stays_free_without_a_limit_and_a_hundredth_with_one() {
        let disk = Some(Disk { size: 1000, free: 300 });
        assert_eq!(effective_limit(None, disk, 50), 250);
        assert_eq!(effective_limit(Some(900), disk, 50), 340);
        assert_eq!(effective_limit(Some(200), disk, 50), 200);
        assert_eq!(effective_limit(None, Some(Disk { size: 1000, free: 20 }), 50), 0);
        assert_eq!(effective_limit(None, Some(Disk { size: 0, free: 0 }), 50), u64::MAX);
    }
}
