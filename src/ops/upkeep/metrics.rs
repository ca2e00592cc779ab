//! A cache's counters and gauges, and Prometheus's text format for them.

use std::fmt;

use serde::{Serialize, Serializer};

use super::cache::Cache;
use crate::Result;

/// A cache's metrics. They display in Prometheus's text format, and serialise as a map from name to value.
#[derive(Clone, Debug)]
pub struct CacheMetrics(Vec<Metric>);

/// A metric's name, help text and value.
type Metric = (&'static str, &'static str, u64);

impl Cache {
    /// The cache's current size, and its counters, which add up the work of every process that could write to it.
    pub async fn metrics(&self) -> Result<CacheMetrics> {
        let measure = |cache: &mega_cache::Cache, _| {
            let inventory = cache.inventory()?;
            let counts = cache.counts();
            Ok(CacheMetrics(vec![
                ("mega_cache_hits_total", "Loads and prefetches that fetched nothing.", counts.hits),
                ("mega_cache_misses_total", "Loads and prefetches that fetched from a store.", counts.misses),
                ("mega_cache_read_bytes_total", "Wanted bytes that the cache had.", counts.read_bytes),
                ("mega_cache_fetched_bytes_total", "Bytes received from stores.", counts.fetched_bytes),
                ("mega_cache_evictions_total", "Models evicted or pruned.", counts.evictions),
                ("mega_cache_evicted_bytes_total", "Room made by eviction and pruning.", counts.evicted_bytes),
                ("mega_cache_repairs_total", "Damaged blocks that were fetched again.", counts.repairs),
                ("mega_cache_used_bytes", "Disk space taken or reserved.", inventory.used),
                ("mega_cache_limit_bytes", "The limit, or what the disk allows.", inventory.limit),
                ("mega_cache_pinned_bytes", "Disk space that pinned models take.", inventory.pinned()),
                ("mega_cache_models", "Versions of models in the cache.", inventory.models.len() as u64),
            ]))
        };
        self.run_blocking(Vec::new(), measure).await
    }
}

impl CacheMetrics {
    /// Each metric's name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().map(|(name, _, value)| (*name, *value))
    }
}

impl fmt::Display for CacheMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, help, value)| write_family(f, name, help, [("", value)]))
    }
}

/// Writes one metric in Prometheus's text format. `series` has a value for each set of labels. A metric whose name ends
/// in `_total` is a counter, and any other is a gauge.
pub(crate) fn write_family(
    to: &mut impl fmt::Write,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (impl fmt::Display, impl fmt::Display)>,
) -> fmt::Result {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    writeln!(to, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
    series.into_iter().try_for_each(|(labels, value)| writeln!(to, "{name}{labels} {value}"))
}

impl Serialize for CacheMetrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}
