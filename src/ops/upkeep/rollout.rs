//! The cache's part in `mega prefetch --pin --unpin-others`, which makes a list of sources the only pinned ones.

use std::collections::{HashMap, HashSet};

use mega_cache::{Key, Model, ModelId, Survey};

use super::{Cache, is_of};
use crate::model::CacheName;
use crate::{Result, Source};

fn is_listed(model: &Model, listed: &[CacheName]) -> bool {
    listed.iter().any(|name| is_of(model, name))
}

/// The pinned sources that are not `listed`.
fn other_pins(survey: &Survey, listed: &[CacheName]) -> HashSet<Key> {
    let others = survey.models.iter().filter(|model| model.is_pinned && !is_listed(model, listed));
    others.map(|model| model.id.source.clone()).collect()
}

/// The bytes of the models that have to stay: those in use, and the `listed` ones once they are whole.
fn room_needed(survey: &Survey, listed: &[CacheName]) -> u64 {
    let stays =
        |model: &&Model| survey.is_held(model) || is_listed(model, listed) && (model.is_pinned || !model.is_old);
    let files = survey.models.iter().filter(stays).flat_map(|model| &model.card.files);
    let sizes: HashMap<_, _> = files.filter(|file| file.is_needed).map(|file| (&file.entry, file.size)).collect();
    sizes.into_values().fold(0, u64::saturating_add)
}

impl Cache {
    /// Pins the versions in `fetched`, and then takes the pins off all sources but theirs and the `listed` ones.
    pub(crate) async fn replace_pins(&self, listed: Vec<Source>, fetched: Vec<ModelId>) -> Result<()> {
        let replace = move |cache: &mega_cache::Cache, listed: Vec<CacheName>| {
            for id in &fetched {
                cache.pin(id)?;
            }
            for source in other_pins(&cache.survey()?, &listed) {
                if !fetched.iter().any(|id| id.source == source) {
                    cache.unpin(&source)?;
                }
            }
            Ok(())
        };
        self.with(listed, replace).await
    }

    /// The pinned sources whose place the `listed` ones could take. Empty if even that would not make room for them all.
    pub(crate) async fn pins_in_the_way(&self, listed: Vec<Source>) -> Result<HashSet<Key>> {
        let find = |cache: &mega_cache::Cache, listed: Vec<CacheName>| {
            let survey = cache.survey()?;
            let would_fit = room_needed(&survey, &listed) <= survey.limit;
            Ok(if would_fit { other_pins(&survey, &listed) } else { HashSet::new() })
        };
        self.with(listed, find).await
    }
}
