//! What can be said of all that a loader has read, for callers that take a model in many reads.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::transfer::Verdict;
use crate::{CheckedBy, Route};

#[derive(Default)]
pub(crate) struct ReadLog {
    /// By file, each with the route of its first read, and the weakest verdict of all.
    files: BTreeMap<String, (Route, Verdict)>,
    is_stale: bool,
    /// Goes up whenever the summary changes.
    revision: u64,
}

impl ReadLog {
    pub fn note_stale(&mut self) {
        self.is_stale = true;
        self.revision += 1;
    }

    pub fn note(&mut self, route: &Route, verdict: Verdict) {
        let Some((logged, so_far)) = self.files.get_mut(&route.file) else {
            self.files.insert(route.file.clone(), (route.clone(), verdict));
            self.revision += 1;
            return;
        };
        *so_far = so_far.clone().and(verdict);
        if logged.checked_by != so_far.so_far() {
            logged.checked_by = so_far.so_far();
            self.revision += 1;
        }
    }

    /// The fields that `mega load --json` has too, with their revision, unless that is the `known` one.
    pub fn summary(&self, known: Option<u64>) -> Option<(u64, Value)> {
        (known != Some(self.revision)).then(|| {
            let routes = || self.files.values().map(|(route, _)| route);
            let verified = !self.files.is_empty() && routes().all(|route| route.checked_by != CheckedBy::None);
            let routes: Vec<_> = routes().map(Route::to_json).collect();
            (self.revision, json!({"verified": verified, "stale": self.is_stale, "routes": routes}))
        })
    }
}
