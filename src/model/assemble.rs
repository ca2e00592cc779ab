//! Tensors that their file does not hold as they will lie in memory: encoded ones, strided views, and those that share
//! bytes. Their storage is put together on the host, and they are gathered from it.

use std::ops::Range;
use std::sync::Arc;

use super::checks::BAD_CHECKSUM;
use super::read::Outcome;
use super::{Model, Pick, Route};
use crate::base::os;
use crate::base::ranges::{length, merge};
use crate::base::runtime::{all, blocking};
use crate::format::{Extent, SMALL_GAP, View, unshuffle};
use crate::memory::host::Buffer;
use crate::memory::region::{Filling, Memory, Window};
use crate::memory::target::Target;
use crate::transfer::{self, Goal};
use crate::{Backend, Result};

/// The requests that are served from one storage.
pub(super) struct Assembly {
    /// One of the tensors that view it.
    pick: Pick,
    outputs: Vec<Output>,
    /// What they need of the storage, and a range that covers that and all that is decoded for it.
    spans: Vec<Range<u64>>,
    hull: Range<u64>,
    /// The extents to decode. None if the storage is plain.
    encoded: Vec<usize>,
    /// Bytes of memory that it takes on the way.
    cost: u64,
}

pub(super) struct Output {
    pub place: usize,
    pub view: View,
    pub memory: Memory,
    /// Whether other memory with the right bytes will do instead.
    pub may_swap: bool,
}

/// An assembly that is being filled.
struct Work {
    assembly: Assembly,
    storage: Filling,
    /// The stored bytes of its encoded extents.
    stored: Vec<Filling>,
}

fn host_memory(size: u64) -> Result<Filling> {
    Ok(Filling::new(Memory::Host(Buffer::with_len(size)?)))
}

/// Windows on `ranges` of the memory that holds `hull`. They are in order and apart.
fn windows(memory: &mut Filling, hull: &Range<u64>, ranges: impl Iterator<Item = Range<u64>>) -> Vec<Window> {
    let (mut rest, mut at) = (memory.window(), hull.start);
    let cut = |range: Range<u64>| {
        rest.take((range.start - std::mem::replace(&mut at, range.end)) as usize);
        rest.take(length(&range) as usize)
    };
    ranges.map(cut).collect()
}

impl Model {
    /// `outputs` are not empty, and nor is any of them.
    pub(super) fn assembly(&self, pick: Pick, outputs: Vec<Output>) -> Assembly {
        let (header, stored) = (&self.shard(pick).header, self.stored(pick));
        let spans = merge(outputs.iter().flat_map(|output| output.view.spans()).collect(), SMALL_GAP);
        let encoded = if header.plain(stored).is_some() { Vec::new() } else { header.touched(stored, &spans) };
        let extents = || encoded.iter().map(|extent| &header.extents[*extent]);
        let ranges = || spans.iter().cloned().chain(extents().map(|extent| extent.decoded()));
        let hull =
            ranges().map(|range| range.start).min().unwrap_or(0)..ranges().map(|range| range.end).max().unwrap_or(0);
        let cost = length(&hull) + extents().map(|extent| length(&extent.range)).sum::<u64>();
        Assembly { pick, outputs, spans, hull, encoded, cost }
    }

    /// Works in batches, so that one is decoded while the next is read. Returns each output's memory with its place.
    pub(super) async fn assemble(&self, assemblies: Vec<Assembly>) -> Result<(Vec<(usize, Memory)>, Outcome)> {
        let (mut batches, mut room) = (Vec::<Vec<_>>::new(), None);
        for assembly in assemblies {
            room = room.and_then(|room: u64| room.checked_sub(assembly.cost));
            if room.is_none() {
                room = Some((self.0.context.budget / 4).saturating_sub(assembly.cost));
                batches.push(Vec::new());
            }
            batches.last_mut().expect("one was there or was just added").push(assembly);
        }
        let (mut memories, mut outcome) = (Vec::new(), Outcome::default());
        for (filled, part) in all(batches.into_iter().map(|batch| self.assemble_batch(batch)).collect(), 3).await? {
            memories.extend(filled);
            outcome.join(part);
        }
        Ok((memories, outcome))
    }

    /// The assemblies are in the order of their shards.
    async fn assemble_batch(&self, batch: Vec<Assembly>) -> Result<(Vec<(usize, Memory)>, Outcome)> {
        let (mut works, mut orders) = (Vec::new(), Vec::<(usize, Vec<Target>)>::new());
        for assembly in batch {
            let (shard, (work, targets)) = (assembly.pick.shard, self.begin(assembly)?);
            match orders.last_mut().filter(|(last, _)| *last == shard) {
                Some((_, earlier)) => earlier.extend(targets),
                None => orders.push((shard, targets)),
            }
            works.push(work);
        }
        let shards: Vec<_> = orders.iter().map(|(shard, _)| *shard).collect();
        let plans = orders.into_iter().map(|(shard, targets)| self.0.shards[shard].plan(targets, None));
        let report = transfer::run(&self.0.context, plans.collect(), Goal::Memory).await?;

        let mut outcome = Outcome::default();
        outcome.fetched = report.fetched;
        for shard in shards {
            let route = Route::new(&self.0.shards[shard].file.label, Backend::NoGds, "put together on the host");
            outcome.note(shard, route, true);
        }
        let proven: Vec<_> = outcome.routes.keys().filter(|shard| outcome.can_skip_checks(self, **shard)).collect();
        let wanted = |work: &Work| !proven.contains(&&work.assembly.pick.shard);
        let decodings = works.iter_mut().flat_map(|work| self.decodings(wanted(work), work)).collect();
        let passed = all(decodings, os::cores()).await?;
        let gatherings = works.into_iter().map(|work| {
            let (model, check) = (self.clone(), wanted(&work));
            blocking(move || model.gather(work, check))
        });
        let gathered = all(gatherings.collect(), os::cores()).await?;
        outcome.passed.extend(passed.into_iter().chain(gathered.iter().map(|(_, passed)| *passed)).flatten());
        Ok((gathered.into_iter().flat_map(|(memories, _)| memories).collect(), outcome))
    }

    fn begin(&self, assembly: Assembly) -> Result<(Work, Vec<Target>)> {
        let (header, mut storage) = (&self.shard(assembly.pick).header, host_memory(length(&assembly.hull))?);
        let (mut stored, mut targets) = (Vec::new(), Vec::new());
        if let Some(plain) = header.plain(self.stored(assembly.pick)) {
            let windows = windows(&mut storage, &assembly.hull, assembly.spans.iter().cloned());
            let target = |(span, window): (&Range<u64>, _)| Target { offset: plain.range.start + span.start, window };
            targets.extend(assembly.spans.iter().zip(windows).map(target));
        }
        for range in assembly.encoded.iter().map(|extent| &header.extents[*extent].range) {
            targets.push(Target { offset: range.start, window: stored.push_mut(host_memory(length(range))?).window() });
        }
        Ok((Work { assembly, storage, stored }, targets))
    }

    /// A task for each encoded extent. It yields the shard and the extent, if that has passed a checksum.
    fn decodings(
        &self,
        check: bool,
        work: &mut Work,
    ) -> Vec<impl Future<Output = Result<Option<(usize, usize)>>> + use<>> {
        let (shard, Work { assembly, storage, stored }) = (work.assembly.pick.shard, work);
        let ranges = assembly.encoded.iter().map(|extent| self.0.shards[shard].header.extents[*extent].decoded());
        let parts = assembly.encoded.iter().zip(windows(storage, &assembly.hull, ranges)).zip(std::mem::take(stored));
        let task = |((&extent, mut window), stored): ((&usize, Window), Filling)| {
            let inner = Arc::clone(&self.0);
            blocking(move || {
                let (owner, stored) = (&inner.shards[shard], stored.finish().into_host());
                let encoding = &owner.header.extents[extent];
                decode(encoding, &stored, window.host(), check)?.map_err(|what| owner.fault(extent, what))?;
                Ok(encoding.checksum.filter(|_| check).map(|_| (shard, extent)))
            })
        };
        parts.map(task).collect()
    }

    /// Fills the outputs. Also returns the storage's plain extent, if all of it was read and has passed a checksum.
    #[expect(clippy::type_complexity, reason = "two results, each used once")]
    fn gather(&self, work: Work, check: bool) -> Result<(Vec<(usize, Memory)>, Option<(usize, usize)>)> {
        let Assembly { pick, mut outputs, spans, hull, .. } = work.assembly;
        let (shard, stored, storage) = (self.shard(pick), self.stored(pick), work.storage.finish().into_host());
        let whole = shard.header.plain(stored).filter(|extent| check && spans == [extent.decoded()]);
        let checksum = whole.and_then(|extent| extent.checksum);
        if checksum.is_some_and(|checksum| !checksum.matches(&storage)) {
            return Err(shard.failure(stored.extents.start));
        }
        let heir = outputs.iter().position(|output| output.may_swap && output.view.contiguous() == Some(hull.clone()));
        let (heir, mut memories) = (heir.map(|at| outputs.swap_remove(at).place), Vec::new());
        for Output { place, view, mut memory, .. } in outputs {
            match (&mut memory, view.contiguous()) {
                (Memory::Host(buffer), _) => view.gather(&storage, hull.start, buffer),
                (_, Some(range)) => memory.write(&storage[(range.start - hull.start) as usize..][..memory.len()])?,
                (_, None) => {
                    let mut buffer = Buffer::with_len(memory.len() as u64)?;
                    view.gather(&storage, hull.start, &mut buffer);
                    memory.write(&buffer)?;
                }
            }
            memories.push((place, memory));
        }
        memories.extend(heir.map(|place| (place, Memory::Host(storage))));
        Ok((memories, checksum.map(|_| (pick.shard, stored.extents.start))))
    }
}

/// Fills `out` from an extent's `stored` bytes, and with `check` checks them. The inner error says what is wrong.
pub(super) fn decode(extent: &Extent, stored: &[u8], out: &mut [u8], check: bool) -> Result<Result<(), &'static str>> {
    let fails = |bytes: &[u8]| check && extent.checksum.is_some_and(|checksum| !checksum.matches(bytes));
    if !extent.is_summed_decoded() && fails(stored) {
        return Ok(Err(BAD_CHECKSUM));
    }
    let decoded = match extent.shuffle {
        None => extent.decompress(stored, out),
        Some(width) => {
            let mut planes = Buffer::with_len(extent.size)?;
            extent.decompress(stored, &mut planes).map(|()| unshuffle(width as usize, &planes, out))
        }
    };
    Ok(match decoded {
        None => Err("does not decompress to its size"),
        Some(()) if extent.is_summed_decoded() && fails(out) => Err(BAD_CHECKSUM),
        Some(()) => Ok(()),
    })
}
