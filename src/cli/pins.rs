//! `mega prefetch --pin --unpin-others`. The other pins come off only once every listed model is cached.
//!
//! The models that are on their way out may take the room that the listed ones need. They are then evicted, but only
//! when each listed source has been found in its store, so that a typo or a lost permission costs nothing.

use super::commands::Session;
use super::console::say;
use super::list::Wanted;
use crate::base::error::printable;
use crate::{Error, ErrorKind, HeldFolder, PrefetchOptions, Result, Source};

fn sources(list: &[Wanted]) -> Vec<Source> {
    list.iter().map(Wanted::source).collect()
}

impl Session<'_> {
    /// Prefetches the models of `list`, and only then makes them the pinned ones.
    pub fn replace_pinned(&mut self, list: &[Wanted], options: PrefetchOptions) -> Result<Vec<HeldFolder>> {
        let options = PrefetchOptions { pin: false, ..options };
        // A version that is going to be pinned must be the store's latest.
        let latest = |model: &Wanted| model.source().needing_latest(true);
        let mut outcomes = Vec::new();
        for model in list {
            match self.console.watch(self.loader.hold(latest(model), options.clone())) {
                Err(error) if error.kind() != ErrorKind::NoSpace => return Err(error),
                outcome => outcomes.push(outcome),
            }
        }
        let mut folders = Vec::new();
        for (model, outcome) in list.iter().zip(outcomes) {
            folders
                .push(outcome.or_else(|no_room| self.hold_in_place_of_others(latest(model), &options, list, no_room))?);
        }

        let mut fetched = Vec::new();
        for (model, folder) in list.iter().zip(&folders) {
            match &folder.hold {
                Some(hold) => fetched.push(hold.id().clone()),
                None => {
                    let source = printable(&model.shown());
                    say(&format!("warning: `{source}` is read in place, so it is not pinned; see --cache-local"));
                }
            }
        }
        self.console.watch(self.loader.cache().replace_pins(sources(list), fetched))?;
        Ok(folders)
    }

    /// Takes the pins off all that is not in `list`.
    pub fn unpin_others(&mut self, list: &[Wanted]) -> Result<()> {
        self.console.watch(self.loader.cache().replace_pins(sources(list), Vec::new()))
    }

    /// Repeats a prefetch that has failed with `no_room`, and lets it evict pinned models that are not in `list`.
    pub fn hold_in_place_of_others(
        &mut self,
        source: Source,
        options: &PrefetchOptions,
        list: &[Wanted],
        no_room: Error,
    ) -> Result<HeldFolder> {
        let others = self.console.watch(self.loader.cache().pins_in_the_way(sources(list)))?;
        if others.is_empty() {
            return Err(no_room);
        }
        say("warning: there was no room for a listed model; pinned ones that are not listed are evicted if that helps");
        let cache = &self.loader.context.cache;
        cache.set_expendable(others);
        let outcome = self.console.watch(self.loader.hold(source, options.clone()));
        cache.set_expendable(Default::default());
        outcome
    }
}
