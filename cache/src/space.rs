//! Keeping within the limit: room is reserved before it is filled, and made by eviction if need be.
//!
//! A reservation is disk space that an entry has taken, so processes that want the same blocks share it, and a survey
//! sees it. The ledger's sum of them saves most surveys. Small files are charged after they are written.

use std::fs::Metadata;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::entry::read_note;
use crate::eviction::{Eviction, Failures};
use crate::files::PAGE;
use crate::ledger::{Ledger, Turn, Usage};
use crate::{At, Cache, Entry, Result, Survey, block_count, block_range, os};

/// A byte for each block, set if it is reserved. An entry has it unless all its space is allocated.
pub(crate) const RESERVED: &str = "reserved";
/// For the notes that a file gains once it is complete.
const ALLOWANCE: u64 = 4 * PAGE;
/// With a limit, the disk is still left this much, or a hundredth.
const LEAST_FREE: u64 = 256 << 20;
/// Each takes a survey.
const ROUNDS: usize = 32;

/// Blocks that are about to be written.
#[derive(Debug)]
pub struct Want {
    /// Their entry.
    pub entry: Arc<Entry>,
    /// In order.
    pub blocks: Vec<usize>,
}

impl Want {
    /// Their size.
    pub fn bytes(&self) -> u64 {
        bytes_of(self.entry.size, self.blocks.iter().copied())
    }
}

/// Why there was no room.
#[derive(Clone, Debug)]
pub struct Shortfall {
    /// For each want, whether it was granted all the same.
    pub granted: Vec<bool>,
    /// Bytes that were asked for.
    pub needed: u64,
    /// The most that the cache may take.
    pub limit: u64,
    /// Whether that is what the disk allows, rather than a limit that was set.
    pub is_disks: bool,
    /// The room that pinned models take, and the rest of what cannot be evicted, if eviction was considered.
    pub kept: Option<(u64, u64)>,
}

fn bytes_of(size: u64, blocks: impl Iterator<Item = usize>) -> u64 {
    blocks.map(|block| block_range(size, block)).map(|range| range.end - range.start).sum()
}

/// What the partial entry in `folder` has reserved on a filesystem that cannot allocate ahead.
pub(crate) fn unallocated(folder: &Path, data: &Metadata) -> u64 {
    if os::allocated(data) >= data.len() {
        return 0;
    }
    let marks = read_note(folder, RESERVED).unwrap_or_default();
    let blocks = (0..block_count(data.len()).min(marks.len())).filter(|block| marks[*block] == 1);
    bytes_of(data.len(), blocks).saturating_sub(os::allocated(data))
}

impl Entry {
    fn unallocated(&self) -> u64 {
        self.size.saturating_sub(self.metadata().map_or(0, |meta| os::allocated(&meta)))
    }

    fn marks(&self) -> Vec<u8> {
        let mut marks = self.note(RESERVED).unwrap_or_default();
        marks.resize(block_count(self.size), 0);
        marks
    }

    /// The room that `blocks` still need.
    fn need(&self, blocks: &[usize]) -> u64 {
        let marks = self.marks();
        bytes_of(self.size, blocks.iter().copied().filter(|block| marks[*block] == 0)).min(self.unallocated())
    }

    /// Takes the room for `blocks`, which has been charged.
    pub(crate) fn allocate(&self, blocks: &[usize]) -> Result<()> {
        if self.is_frozen() {
            return Ok(());
        }
        self.check_writable()?;
        for run in blocks.chunk_by(|block, next| block + 1 == *next) {
            let range = block_range(self.size, run[0]).start..block_range(self.size, run[run.len() - 1]).end;
            self.files().and_then(|files| os::reserve(&files.data, range)).at("reserve space for", &self.label())?;
        }
        blocks.iter().for_each(|block| self.reserved[*block].store(true, Relaxed));
        if self.unallocated() == 0 || self.need(blocks) == 0 {
            return Ok(());
        }
        let mut marks = self.marks();
        blocks.iter().for_each(|block| marks[*block] = 1);
        self.set_note(RESERVED, &marks)
    }
}

impl Cache {
    pub(crate) fn charge_later(&self, bytes: u64) {
        self.0.uncharged.fetch_add(bytes, Relaxed);
    }

    /// The most that the cache may take, while it takes `used`.
    pub(crate) fn limit_at(&self, used: u64) -> u64 {
        let (limit, disk) = (self.0.limit, self.root().ancestors().find_map(|folder| os::disk(folder).ok()));
        // Some filesystems have no size to tell.
        let allowed = disk.filter(|disk| disk.size > 0).map(|disk| {
            let spared = if limit.is_some() { LEAST_FREE.min(disk.size / 100) } else { disk.size / 10 };
            used.saturating_add(disk.free).saturating_sub(spared)
        });
        limit.into_iter().chain(allowed).min().unwrap_or(u64::MAX)
    }

    /// Reserves room for `wants`, which belong to a model that takes `footprint` in all, evicting if that makes enough.
    /// If it cannot have all, it gets nothing, or with `takes_part` those that fit. It may wait for another process.
    pub fn reserve(&self, wants: &[Want], footprint: u64, takes_part: bool) -> Result<Option<Shortfall>> {
        let Turn { ledger, .. } = &self.take_turn()?;
        let need = |want: &Want| Some(want.entry.need(&want.blocks)).filter(|need| *need > 0);
        let needs: Vec<_> = wants.iter().map(|want| need(want).map_or(0, |need| need + ALLOWANCE)).collect();
        let (needed, mut usage) = (needs.iter().sum(), self.charge(ledger));
        // With no limit of its own, only the disk's numbers matter.
        let is_known = self.0.limit.is_none() || usage.is_some_and(Usage::is_fresh);
        let mut used = usage.filter(|_| self.0.limit.is_some()).map_or(0, |usage| usage.bytes);
        let (mut limit, mut kept) = (self.limit_at(used), None);
        let is_hopeless = takes_part && self.0.limit.is_some_and(|limit| footprint > limit);
        if needed > 0 && (!is_known || !is_hopeless && used.saturating_add(needed) > limit) {
            let (survey, lasting) = self.make_room(needed, footprint)?;
            (used, limit, usage) = (survey.used, survey.limit, Some(Usage::surveyed(survey.used, survey.took)));
            kept = lasting
                .filter(|_| needed.max(footprint) <= limit)
                .map(|lasting| (survey.pinned(), lasting.saturating_sub(survey.pinned())));
        }

        let (mut room, mut taken) = (limit.saturating_sub(used), 0);
        let fits = needed <= room;
        let grant = |need: &u64| {
            let is_granted = (fits || takes_part) && *need <= room;
            (room, taken) = if is_granted { (room - need, taken + need) } else { (room, taken) };
            is_granted
        };
        let granted: Vec<_> = needs.iter().map(grant).collect();
        // Before the space is taken, so that a kill leaves the sum too high, which the next survey mends.
        usage.into_iter().for_each(|usage| ledger.set_usage(usage.plus(taken)));
        let taking = || wants.iter().zip(&granted).filter(|(_, is_granted)| **is_granted).map(|(want, _)| want);
        let allocate = || taking().try_for_each(|want| want.entry.allocate(&want.blocks));
        match allocate() {
            Err(error) if error.is_full() && fits => {
                self.make_room_on_disk(taking().filter_map(need).sum()).and_then(|()| allocate())?;
            }
            other => other?,
        }
        Ok((!fits).then_some(Shortfall { granted, needed, limit, is_disks: self.0.limit != Some(limit), kept }))
    }

    fn charge(&self, ledger: &Ledger) -> Option<Usage> {
        let bytes = self.0.uncharged.swap(0, Relaxed);
        ledger.usage().map(|usage| usage.plus(bytes))
    }

    /// Whether [`Cache::settle`] has anything to do.
    pub fn is_unsettled(&self) -> bool {
        self.0.uncharged.load(Relaxed) > 0
    }

    /// Charges what was written without a reservation, and evicts if that has taken the cache 1% past its limit.
    pub fn settle(&self) -> Result<()> {
        let Turn { ledger, .. } = &self.take_turn()?;
        let mut usage = self.charge(ledger);
        let is_over = |used: u64| used - used / 100 > self.limit_at(used);
        let known = usage.filter(|usage| usage.is_fresh() || !usage.is_quick_to_check());
        // Unless it is known how much the cache takes, one byte shows whether the disk is too full.
        if known.map_or_else(|| self.0.limit.is_some() || is_over(1), |usage| is_over(usage.bytes)) {
            let (survey, _) = self.make_room(0, 0)?;
            usage = Some(Usage::surveyed(survey.used, survey.took));
        }
        usage.into_iter().for_each(|usage| ledger.set_usage(usage));
        Ok(())
    }

    /// Evicts `needed` bytes after a write has found the disk full, whatever its numbers say: there may be a quota.
    pub(crate) fn make_room_on_disk(&self, needed: u64) -> Result<()> {
        self.sweep_scratch();
        let survey = self.survey()?;
        self.evict(Survey { limit: survey.limit.min(survey.used), ..survey }, needed, 0).map(drop)
    }

    fn make_room(&self, needed: u64, footprint: u64) -> Result<(Survey, Option<u64>)> {
        self.sweep_scratch();
        self.evict(self.survey()?, needed, footprint)
    }

    /// Evicts until `needed` more bytes fit. If they never would, it only comes down to the limit, and also returns how
    /// much cannot be evicted.
    fn evict(&self, mut survey: Survey, needed: u64, footprint: u64) -> Result<(Survey, Option<u64>)> {
        // Deleted files can take a while to show as free space, so the first limit stands.
        let (limit, mut failures) = (survey.limit, Failures::default());
        let goal = limit.checked_sub(needed).filter(|_| footprint <= limit);
        // A round falls short if its models have come into use, or cannot be removed.
        for _ in 0..ROUNDS {
            if survey.used <= goal.unwrap_or(limit) {
                return Ok((survey, None));
            }
            // A holder that is killed cannot note its last use itself.
            survey.models.iter().filter(|model| survey.is_held(model)).for_each(|model| self.note_use(&model.id));
            let mut candidates = survey.candidates().into_iter().filter(|next| !failures.0.contains_key(&next.name()));
            let mut eviction = Eviction::new(&survey);
            while eviction.used > goal.unwrap_or(limit)
                && let Some(candidate) = candidates.next()
            {
                eviction.add(candidate);
            }
            let lasting = Some(eviction.used).filter(|used| *used > goal.unwrap_or(limit));
            if lasting.is_none() {
                // Among thousands of models a survey is slow, so it makes room for the next ones too.
                candidates.take(survey.models.len() / 100).for_each(|candidate| eviction.add(candidate));
            } else {
                // If others have filled the disk, emptying the cache would be in vain.
                let is_in_reach = eviction.used <= limit;
                eviction.stop_at(if is_in_reach { limit } else { self.0.limit.unwrap_or(u64::MAX) });
            }
            if eviction.steps.is_empty() {
                return failures.check().map(|()| (survey, lasting));
            }
            let (removed, failed) = eviction.run(false);
            self.count_evicted(&removed);
            failures.0.extend(failed.0);
            survey = Survey { limit, ..self.survey()? };
        }
        Ok((survey, None))
    }
}
