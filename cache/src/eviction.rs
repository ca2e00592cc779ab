//! Choosing what leaves the cache, and removing it while other processes come and go.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::time::SystemTime;

use crate::catalog::CATALOG;
use crate::entry::{DATA, IN_USE, PARTIAL, SEALED};
use crate::folder::FOLDERS;
use crate::records::RECORDS;
use crate::survey::entry_key;
use crate::{Cache, Counts, Error, Model, ModelId, Result, Survey, os};

/// What a pruning removes, beside old versions and unfinished models.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pruning {
    /// The size to come down to, in place of the limit.
    pub size: Option<u64>,
    /// Whatever was last used before this.
    pub unused_since: Option<SystemTime>,
    /// Only say what would go.
    pub dry_run: bool,
}

/// What left the cache.
#[derive(Debug, Default)]
pub struct Removed {
    /// As they were.
    pub models: Vec<Model>,
    /// The room that it made.
    pub bytes: u64,
}

/// A model, or a thing that no model is known to need, such as what an earlier release stored.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    model: Option<&'a Model>,
    stray: Option<&'a String>,
    /// Whether it is neither old nor unfinished.
    is_useful: bool,
    last_used: SystemTime,
}

/// One candidate, and the things of which it is the last user.
pub(crate) struct Step<'a> {
    /// See [`Candidate::name`].
    name: String,
    model: Option<&'a Model>,
    things: Vec<&'a String>,
    bytes: u64,
}

/// Why candidates could not be removed, by their names.
#[derive(Default)]
pub(crate) struct Failures(pub HashMap<String, Error>);

impl Failures {
    pub fn check(self) -> Result<()> {
        self.0.into_values().next().map_or(Ok(()), Err)
    }
}

/// Removals in order. Each counts on those before it.
pub(crate) struct Eviction<'a> {
    survey: &'a Survey,
    /// How many of its users each thing has lost.
    released: HashMap<&'a String, usize>,
    gone: HashSet<&'a String>,
    pub steps: Vec<Step<'a>>,
    /// What the cache would take afterwards.
    pub used: u64,
}

impl Survey {
    /// All that is not pinned or is expendable, in the order in which it goes.
    pub(crate) fn candidates(&self) -> Vec<Candidate<'_>> {
        let may_go = |model: &&Model| !model.is_pinned || self.cache.is_expendable(&model.id.source);
        let models = self.models.iter().filter(may_go).map(|model| Candidate {
            model: Some(model),
            stray: None,
            is_useful: model.is_whole && !model.is_old,
            last_used: model.last_used,
        });
        let strays = self.things.iter().filter(|(_, thing)| thing.users == 0 && !thing.is_dependent);
        let strays = strays.map(|(name, thing)| Candidate {
            model: None,
            stray: Some(name),
            is_useful: thing.unfinished.is_none(),
            last_used: thing.modified,
        });
        let mut all: Vec<_> = models.chain(strays).collect();
        let is_pinned = |candidate: &Candidate<'_>| candidate.model.is_some_and(|model| model.is_pinned);
        all.sort_by_key(|candidate| (is_pinned(candidate), candidate.is_useful, candidate.last_used));
        all
    }
}

impl Candidate<'_> {
    /// Tells it from others, in any survey.
    pub fn name(self) -> String {
        self.model.map(|model| model.id.card_name()).or(self.stray.cloned()).unwrap_or_default()
    }
}

impl<'a> Eviction<'a> {
    pub fn new(survey: &'a Survey) -> Self {
        Self { survey, released: HashMap::new(), gone: HashSet::new(), steps: Vec::new(), used: survey.used }
    }

    /// Adds `candidate`, unless it is in use.
    pub fn add(&mut self, Candidate { model, stray, .. }: Candidate<'a>) {
        let names: Vec<_> = model.into_iter().flat_map(|model| &model.things).chain(stray).collect();
        let is_held = model.is_some_and(|model| self.survey.is_held(model));
        if !is_held && !self.last_used_by(&names).any(|name| self.survey.cache.is_open(name)) {
            self.take(model, names);
        }
    }

    fn users(&self, name: &String) -> usize {
        self.survey.things[name].users - self.released.get(name).unwrap_or(&0)
    }

    fn last_used_by(&self, names: &[&'a String]) -> impl Iterator<Item = &'a String> {
        names.iter().copied().filter(|name| self.users(name) <= 1 && !self.gone.contains(name))
    }

    fn take(&mut self, model: Option<&'a Model>, names: Vec<&'a String>) {
        let name = model.map_or_else(|| names[0].clone(), |model| model.id.card_name());
        let (all, mut things) = (&self.survey.things, self.last_used_by(&names).collect::<Vec<_>>());
        names.into_iter().filter(|_| model.is_some()).for_each(|name| *self.released.entry(name).or_default() += 1);
        let dependents: Vec<_> = things.iter().flat_map(|name| &all[*name].dependents).collect();
        things.extend(dependents.into_iter().filter(|name| self.users(name) == 0));
        things.retain(|name| self.gone.insert(name));
        // A kill at any point leaves the card, which leads the next eviction to the rest.
        things.sort_by_key(|name| (name.starts_with(CATALOG), !name.starts_with(FOLDERS), entry_key(name).is_none()));
        let bytes = things.iter().map(|name| all[*name].bytes).sum();
        self.used -= bytes;
        self.steps.push(Step { name, model, things, bytes });
    }

    /// Drops the steps after the cache has come down to `size`.
    pub fn stop_at(&mut self, size: u64) {
        while let Some(step) = self.steps.pop_if(|step| self.used + step.bytes <= size) {
            self.used += step.bytes;
        }
    }

    /// Carries out the steps. What has come into use since the survey stays, with the things that it shares, unless
    /// `force` is set. Also returns the candidates that could not be removed.
    pub fn run(self, force: bool) -> (Removed, Failures) {
        let (cache, mut removed, mut failures) = (&self.survey.cache, Removed::default(), Failures::default());
        let mut kept = HashSet::new();
        for mut step in self.steps {
            step.things.retain(|name| !kept.contains(name));
            match cache.remove_step(&step, force) {
                Ok(true) => {
                    removed.models.extend(step.model.cloned());
                    removed.bytes += step.things.iter().map(|name| self.survey.things[*name].bytes).sum::<u64>();
                }
                other => {
                    kept.extend(step.model.into_iter().flat_map(|model| &model.things));
                    failures.0.extend(other.err().map(|error| (step.name, error)));
                }
            }
        }
        (removed, failures)
    }
}

impl Cache {
    fn open_data(&self, area: &str, key: &str) -> Option<File> {
        File::open(self.area(area).join(key).join(DATA)).ok()
    }

    /// Whether `name` is an entry that some process has open or mapped, so that removing it would free nothing.
    pub(crate) fn is_open(&self, name: &str) -> bool {
        let data = |key| [PARTIAL, SEALED].into_iter().filter_map(move |area| self.open_data(area, key));
        entry_key(name).into_iter().flat_map(data).any(|data| os::is_locked(&data, IN_USE))
    }

    /// False if it is in use after all.
    fn remove_step(&self, step: &Step<'_>, force: bool) -> Result<bool> {
        let ledger = self.ledger().ok();
        let is_ours = |id| ledger.as_ref().is_none_or(|ledger| ledger.shut_out(id));
        let is_free = step.model.iter().flat_map(|model| &model.ids).all(is_ours)
            && !step.model.is_some_and(|model| self.has_moved_on(model));
        if !(force || is_free && !step.things.iter().any(|name| self.is_open(name))) {
            return Ok(false);
        }
        for name in &step.things {
            let Some(key) = entry_key(name) else {
                let path = self.area(name);
                self.retire(&path)?;
                // This fails while the source has other versions.
                path.parent().filter(|_| name.starts_with(RECORDS)).map(fs::remove_dir);
                continue;
            };
            // An entry is locked first and looked up second, so its user either misses it or is seen here.
            for area in [PARTIAL, SEALED] {
                let data = self.open_data(area, key).filter(|_| !force);
                let is_wanted = || data.as_ref().is_some_and(|data| os::is_locked(data, IN_USE));
                if is_wanted() || !self.retire_unless(&self.area(area).join(key), is_wanted)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    pub(crate) fn count_evicted(&self, removed: &Removed) {
        self.count(Counts {
            evictions: removed.models.len() as u64,
            evicted_bytes: removed.bytes,
            ..Counts::default()
        });
    }

    /// Removes the models that `choose` picks, pinned or in use as they may be.
    pub fn remove<E: From<Error>>(
        &self,
        choose: impl FnOnce(&Survey) -> std::result::Result<HashSet<ModelId>, E>,
    ) -> std::result::Result<Removed, E> {
        let _turn = self.access_if_present().and_then(|_| self.take_turn());
        let survey = self.survey()?;
        let (mut eviction, chosen) = (Eviction::new(&survey), choose(&survey)?);
        for model in survey.models.iter().filter(|model| chosen.contains(&model.id)) {
            eviction.take(Some(model), model.things.iter().collect());
        }
        let (removed, failures) = eviction.run(true);
        Ok(failures.check().map(|()| removed)?)
    }

    /// Removes what is old or unfinished, and evicts down to the limit. It spares what is pinned or in use.
    pub fn prune(&self, pruning: Pruning) -> Result<Removed> {
        let turn = (!pruning.dry_run).then(|| self.access_if_present().and_then(|_| self.take_turn()).ok()).flatten();
        turn.iter().for_each(|_| self.sweep_scratch());
        let survey = self.survey()?;
        let mut eviction = Eviction::new(&survey);
        for candidate in survey.candidates() {
            let is_stale = pruning.unused_since.is_some_and(|time| candidate.last_used < time);
            if !candidate.is_useful || is_stale || eviction.used > pruning.size.unwrap_or(survey.limit) {
                eviction.add(candidate);
            }
        }
        if pruning.dry_run {
            let models = eviction.steps.iter().filter_map(|step| step.model.cloned()).collect();
            return Ok(Removed { models, bytes: survey.used - eviction.used });
        }
        let (removed, failures) = eviction.run(false);
        self.count_evicted(&removed);
        failures.check().map(|()| removed)
    }
}
