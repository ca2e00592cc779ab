//! A cache's counters and gauges, for Prometheus.

use std::fmt;

use serde::{Serialize, Serializer};

use super::Cache;
use crate::Result;

/// Named numbers. It displays in Prometheus's text format, and serialises as a map.
#[derive(Clone, Debug)]
pub struct CacheMetrics(Vec<(&'static str, &'static str, u64)>);

impl Cache {
    /// The totals of every process that could write to the cache, and its size now.
    pub async fn metrics(&self) -> Result<CacheMetrics> {
        let measure = |cache: &mega_cache::Cache, _| {
            let (survey, counts) = (cache.survey()?, cache.counts());
            Ok(CacheMetrics(vec![
                ("mega_cache_hits_total", "Loads and prefetches that fetched nothing.", counts.hits),
                ("mega_cache_misses_total", "Loads and prefetches that fetched from a store.", counts.misses),
                ("mega_cache_read_bytes_total", "Wanted bytes that the cache had.", counts.read_bytes),
                ("mega_cache_fetched_bytes_total", "Bytes received from stores.", counts.fetched_bytes),
                ("mega_cache_evictions_total", "Models evicted or pruned.", counts.evictions),
                ("mega_cache_evicted_bytes_total", "Room made by eviction and pruning.", counts.evicted_bytes),
                ("mega_cache_repairs_total", "Damaged blocks that were fetched again.", counts.repairs),
                ("mega_cache_used_bytes", "Disk space taken or reserved.", survey.used),
                ("mega_cache_limit_bytes", "The limit, or what the disk allows.", survey.limit),
                ("mega_cache_pinned_bytes", "Disk space that pinned models take.", survey.pinned()),
                ("mega_cache_models", "Versions of models in the cache.", survey.models.len() as u64),
            ]))
        };
        self.with(Vec::new(), measure).await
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

/// Writes one metric as Prometheus reads it, with a line for each set of labels.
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
