//! Sums up all the reads of one loader, for callers that take a model in many reads.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde_json::{Value, json};

use super::loaded::{Route, are_verified};
use crate::base::runtime::locked;
use crate::file::Verdict;

#[derive(Default)]
pub(crate) struct ReadLog(Mutex<State>);

#[derive(Default)]
struct State {
    /// For each file, the route of its first read, and the verdict on all its reads together.
    files: BTreeMap<String, (Route, Verdict)>,
    /// Goes up whenever a route is added or changed.
    revision: u64,
}

impl ReadLog {
    pub(super) fn add(&self, route: &Route, verdict: Verdict) {
        let state = &mut *locked(&self.0);
        let Some((logged, earlier)) = state.files.get_mut(&route.file) else {
            state.files.insert(route.file.clone(), (route.clone(), verdict));
            state.revision += 1;
            return;
        };
        *earlier = earlier.clone().and(verdict);
        if logged.checked_by != earlier.so_far() {
            logged.checked_by = earlier.so_far();
            state.revision += 1;
        }
    }

    /// The route of the first read of `file`.
    pub(super) fn route_of(&self, file: &str) -> Option<Route> {
        locked(&self.0).files.get(file).map(|(route, _)| route.clone())
    }

    /// `verified`, `stale` and `routes` as `mega load --json` has them, with a revision number. `None` if that number
    /// is the `known` one, so that a caller can ask after each of many reads at no cost.
    pub fn summary(&self, is_stale: bool, known: Option<u64>) -> Option<(u64, Value)> {
        let state = locked(&self.0);
        let revision = state.revision + u64::from(is_stale);
        if known == Some(revision) {
            return None;
        }
        let routes: Vec<_> = state.files.values().map(|(route, _)| route.clone()).collect();
        let as_json: Vec<_> = routes.iter().map(Route::to_json).collect();
        Some((revision, json!({"verified": are_verified(&routes), "stale": is_stale, "routes": as_json})))
    }
}
