//! Keeping the cache within its limit: space is reserved before it is filled, and freed by eviction if need be.
//!
//! A reservation is disk space that an entry has taken. So processes that want the same blocks share one reservation,
//! and an inventory sees it. To save most inventories, each reservation is also *charged*: added to a running total in
//! the shared state. Small files are not reserved, and are charged some time after they are written.

use std::sync::Arc;

use crate::context::CacheContext;
use crate::disk::layout::PAGE;
use crate::entry::handle::Entry;
use crate::entry::reservation::{allocate, space_needed};
use crate::error::Result;
use crate::eviction::make_room::{AfterEviction, make_room, make_room_on_full_disk};
use crate::shared_state::{SharedState, Usage};
use crate::table::bytes_in_blocks;

/// The space that is added to each request, for the notes that an entry gains once it is complete.
const NOTES_ALLOWANCE: u64 = 4 * PAGE;

/// Blocks of one entry that are about to be written.
#[derive(Debug)]
pub struct SpaceRequest {
    /// The entry that they belong to.
    pub entry: Arc<Entry>,
    /// The numbers of the blocks, in order.
    pub blocks: Vec<usize>,
}

impl SpaceRequest {
    /// The size of the blocks, whether or not some are reserved already.
    pub fn bytes(&self) -> u64 {
        bytes_in_blocks(self.entry.size, self.blocks.iter().copied())
    }

    /// The size of those blocks that are not reserved yet.
    fn unreserved_bytes(&self) -> u64 {
        space_needed(&self.entry, &self.blocks)
    }
}

/// Why there was not enough space for a reservation.
#[derive(Clone, Debug)]
pub struct Shortfall {
    /// For each request, whether it was granted all the same.
    pub granted: Vec<bool>,
    /// The bytes that all the requests needed.
    pub needed: u64,
    /// The most that the cache may take.
    pub limit: u64,
    /// Whether `limit` is what the disk allows, rather than the limit that the user has set.
    pub is_disk_limit: bool,
    /// If eviction could not free enough: the bytes that are pinned, and the other bytes that cannot be evicted.
    pub kept: Option<(u64, u64)>,
}

/// Reserves space for `requests`, which belong to a model that takes `footprint` bytes in all, and evicts if that frees
/// enough. If they do not all fit, none is granted, or with `allow_partial` those that fit.
pub(crate) fn reserve(
    context: &Arc<CacheContext>,
    requests: &[SpaceRequest],
    footprint: u64,
    allow_partial: bool,
) -> Result<Option<Shortfall>> {
    let guard = context.lock_eviction()?;
    let with_allowance = |bytes: u64| if bytes > 0 { bytes + NOTES_ALLOWANCE } else { 0 };
    let needs: Vec<_> = requests.iter().map(|request| with_allowance(request.unreserved_bytes())).collect();
    let needed: u64 = needs.iter().sum();

    let mut usage = usage_with_uncharged(context, guard.state());
    // A cache with no limit of its own goes by the disk's free space alone, so its size does not matter.
    let has_own_limit = context.limit.is_some();
    let is_usage_reliable = !has_own_limit || usage.is_some_and(Usage::is_fresh);
    let mut used = if has_own_limit { usage.map_or(0, |usage| usage.bytes) } else { 0 };
    let mut limit = context.effective_limit(used);
    let mut kept = None;

    let can_never_fit = allow_partial && context.limit.is_some_and(|limit| footprint > limit);
    let should_evict = !can_never_fit && used.saturating_add(needed) > limit;
    if needed > 0 && (should_evict || !is_usage_reliable) {
        let AfterEviction { inventory, unevictable } = make_room(context, needed, footprint)?;
        used = inventory.used;
        limit = inventory.limit;
        usage = Some(Usage::measured(used, inventory.took));
        if let Some(unevictable) = unevictable
            && needed.max(footprint) <= limit
        {
            let pinned = inventory.pinned();
            kept = Some((pinned, unevictable.saturating_sub(pinned)));
        }
    }

    let free = limit.saturating_sub(used);
    let all_fit = needed <= free;
    let granted = if all_fit || allow_partial { grant_in_order(&needs, free) } else { vec![false; needs.len()] };
    let granted_indexes = || (0..requests.len()).filter(|index| granted[*index]);
    // Charge before allocating. A kill in between then leaves the total too high, which the next inventory corrects.
    if let Some(usage) = usage {
        guard.state().set_usage(usage.plus(granted_indexes().map(|index| needs[index]).sum()));
    }
    let granted_requests = || granted_indexes().map(|index| &requests[index]);
    let allocate_all = || granted_requests().try_for_each(|request| allocate(&request.entry, &request.blocks));
    match allocate_all() {
        Err(error) if error.is_full() && all_fit => {
            make_room_on_full_disk(context, granted_requests().map(SpaceRequest::unreserved_bytes).sum())?;
            allocate_all()?;
        }
        other => other?,
    }
    if all_fit {
        return Ok(None);
    }
    Ok(Some(Shortfall { granted, needed, limit, is_disk_limit: context.limit != Some(limit), kept }))
}

/// For each of `needs` in turn, whether it fits in what the earlier ones have left of `free`.
fn grant_in_order(needs: &[u64], mut free: u64) -> Vec<bool> {
    let mut granted = Vec::new();
    for need in needs {
        let fits = *need <= free;
        if fits {
            free -= need;
        }
        granted.push(fits);
    }
    granted
}

/// Charges what was written without a reservation, and evicts if that has taken the cache 1% past its limit.
pub(crate) fn charge_unreserved(context: &Arc<CacheContext>) -> Result<()> {
    let guard = context.lock_eviction()?;
    let mut usage = usage_with_uncharged(context, guard.state());
    let is_over_limit = |used: u64| used - used / 100 > context.effective_limit(used);
    let needs_inventory = match usage {
        // A stale total is good enough where measuring it again would slow a warm start down.
        Some(usage) if usage.is_fresh() || !usage.is_quick_to_measure() => is_over_limit(usage.bytes),
        // The cache's size is unknown, but whether one byte fits shows if the disk is too full.
        _ => context.limit.is_some() || is_over_limit(1),
    };
    if needs_inventory {
        let inventory = make_room(context, 0, 0)?.inventory;
        usage = Some(Usage::measured(inventory.used, inventory.took));
    }
    if let Some(usage) = usage {
        guard.state().set_usage(usage);
    }
    Ok(())
}

/// The shared total, plus what this process has written without a reservation since the last call. The caller has to
/// store the result.
fn usage_with_uncharged(context: &CacheContext, state: &SharedState) -> Option<Usage> {
    let uncharged = context.dir.take_uncharged();
    state.usage().map(|usage| usage.plus(uncharged))
}
