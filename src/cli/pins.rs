//! `mega prefetch --pin --unpin-others`: makes the listed models the only pinned ones.
//!
//! The other pins are removed only once every listed model is cached. If the other pinned models take the room that the
//! listed ones need, they are evicted, but only after each listed source has been found in its store. So a typo or a
//! lost permission costs nothing.

use std::sync::Mutex;

use mega_cache::ModelId;

use super::console::print_line;
use super::invocation::Invocation;
use super::model_list::ListedModel;
use crate::base::error::printable;
use crate::base::runtime::locked;
use crate::{Error, ErrorKind, HeldFolder, PrefetchOptions, Result, Source};

fn sources(list: &[ListedModel]) -> Vec<Source> {
    list.iter().map(ListedModel::source).collect()
}

/// Prefetches the models of `list`, and only then makes them the pinned ones.
pub(super) fn replace_pinned(
    invocation: &mut Invocation<'_>,
    list: &[ListedModel],
    options: PrefetchOptions,
) -> Result<Vec<HeldFolder>> {
    // The versions are pinned later, so they must be the store's latest.
    let options = PrefetchOptions { pin: false, needs_latest: Some(true), ..options };
    let mut outcomes = Vec::new();
    // The first round evicts no pinned model. It shows that every source can be found, though some may lack room.
    for model in list {
        match invocation.console.wait_for(invocation.loader.hold(model.source(), options.clone())) {
            Err(error) if error.kind() != ErrorKind::NoSpace => return Err(error),
            outcome => outcomes.push(outcome),
        }
    }
    let mut folders = Vec::new();
    for (model, outcome) in list.iter().zip(outcomes) {
        folders.push(match outcome {
            Ok(folder) => folder,
            Err(no_room) => retry_evicting_others(invocation, model.source(), &options, list, no_room)?,
        });
    }

    let mut fetched = Vec::new();
    for (model, folder) in list.iter().zip(&folders) {
        match folder.cache_id() {
            Some(id) => fetched.push((id, folder.pin_scope)),
            None => {
                let source = printable(&model.shown());
                print_line(&format!("warning: `{source}` is read in place, so it is not pinned; see --cache-local"));
            }
        }
    }
    invocation.console.wait_for(invocation.loader.cache().pin_versions(fetched.clone()))?;
    unpin_others(invocation, list, fetched.into_iter().map(|(id, _)| id).collect())?;
    Ok(folders)
}

/// Unpins every source that is neither in `list` nor that of one of the `held` versions.
pub(super) fn unpin_others(invocation: &mut Invocation<'_>, list: &[ListedModel], held: Vec<ModelId>) -> Result<()> {
    invocation.console.wait_for(invocation.loader.cache().unpin_others(sources(list), held))
}

/// Repeats a prefetch that failed with `no_room`, and lets it evict pinned models that are not in `list`. Returns
/// `no_room` if evicting them would not help.
pub(super) fn retry_evicting_others(
    invocation: &mut Invocation<'_>,
    source: Source,
    options: &PrefetchOptions,
    list: &[ListedModel],
    no_room: Error,
) -> Result<HeldFolder> {
    // All checks of a watch share the cache's list of what may be evicted.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = locked(&ONE_AT_A_TIME);
    let others = invocation.console.wait_for(invocation.loader.cache().evictable_pins(sources(list)))?;
    if others.is_empty() {
        return Err(no_room);
    }
    print_line(
        "warning: there was no room for a listed model; pinned ones that are not listed are evicted if that helps",
    );
    let cache = &invocation.loader.context.cache;
    cache.set_expendable(others);
    let outcome = invocation.console.wait_for(invocation.loader.hold(source, options.clone()));
    cache.set_expendable(Default::default());
    outcome
}
