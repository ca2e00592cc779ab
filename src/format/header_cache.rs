//! The headers that this process has parsed, so that opening a cached model again does not parse them again.

use std::convert::Infallible;
use std::sync::Arc;

use super::Header;
use crate::base::runtime::PerProcess;

/// Roughly the most memory that the headers may take, in bytes.
const CAPACITY: u64 = 64 << 20;

/// A file's key in the cache, and the CRC of the bytes that its header was parsed from.
type Key = (mega_cache::Key, u32);

/// Parsed headers, which all loaders in a process share. Any of them may be evicted at any time.
pub(crate) struct HeaderCache(moka::sync::Cache<Key, Arc<Header>>);

impl HeaderCache {
    /// This process's cache, which is made on first use.
    pub fn current() -> &'static Self {
        static CURRENT: PerProcess<HeaderCache> = PerProcess::new();
        let Ok(cache) = CURRENT.get_or_try_init(|| Ok::<_, Infallible>(Self::new()));
        cache
    }

    fn new() -> Self {
        let weigh = |_: &Key, header: &Arc<Header>| header.memory_size().try_into().unwrap_or(u32::MAX);
        Self(moka::sync::Cache::builder().max_capacity(CAPACITY).weigher(weigh).build())
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Header>> {
        self.0.get(key)
    }

    pub fn insert(&self, key: Key, header: Arc<Header>) {
        // One that is too large would be freed only during later calls, and most processes load one model.
        if header.memory_size() <= CAPACITY {
            self.0.insert(key, header);
        }
    }
}
