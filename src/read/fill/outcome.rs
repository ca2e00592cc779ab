//! What has happened to each shard in the course of one read.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::read::loaded::Route;
use crate::read::reader::ModelReader;

#[derive(Default)]
pub(super) struct Outcome {
    /// By the number of the shard. If a shard's bytes took several routes, this is the first.
    pub routes: BTreeMap<usize, Route>,
    /// The shards of which some bytes were mapped, or read from a local file by a driver, and so passed no check.
    pub unchecked: HashSet<usize>,
    /// The extents that have passed their checksums in memory, each as the numbers of its shard and of itself.
    pub passed: BTreeSet<(usize, usize)>,
    /// Whether any bytes came from the store.
    pub fetched: bool,
}

impl Outcome {
    /// Notes that bytes of `shard` came by a route that checks each block.
    pub fn add_checked(&mut self, shard: usize, route: Route) {
        self.routes.entry(shard).or_insert(route);
    }

    /// Notes that bytes of `shard` came by a route that checks nothing.
    pub fn add_unchecked(&mut self, shard: usize, route: Route) {
        self.routes.entry(shard).or_insert(route);
        self.unchecked.insert(shard);
    }

    pub fn merge(&mut self, other: Self) {
        for (shard, route) in other.routes {
            self.routes.entry(shard).or_insert(route);
        }
        self.unchecked.extend(other.unchecked);
        self.passed.extend(other.passed);
        self.fetched |= other.fetched;
    }

    /// Whether the shard's own checksums need no checking: all its bytes came, CRCs checked, from a cached copy that
    /// has passed them before.
    pub fn is_known_good(&self, reader: &ModelReader, shard: usize) -> bool {
        !self.fetched && !self.unchecked.contains(&shard) && reader.checkers[shard].is_marked()
    }
}
