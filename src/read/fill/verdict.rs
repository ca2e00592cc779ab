//! Checks copied tensors against their own checksums, and asks each file's verifier what the read's bytes have passed.

use std::collections::{BTreeMap, HashSet};

use super::outcome::Outcome;
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::file::{Evidence, Verdict};
use crate::memory::region::Memory;
use crate::read::checksums::Fault;
use crate::read::options::ReadOptions;
use crate::read::reader::ModelReader;
use crate::read::request::{TensorRequest, by_shard};
use crate::{Backend, Error, ErrorKind, Result};

/// Checks each of `copies` that is all of an extent with a checksum, and gives them back. Backends that are there to
/// spare the CPU are exempt.
pub(super) async fn check_copies(
    reader: &ModelReader,
    requests: &[TensorRequest],
    copies: Vec<(usize, Memory)>,
    outcome: &mut Outcome,
) -> Result<Vec<(usize, Memory)>> {
    let mut due = HashSet::new();
    for (&shard, route) in &outcome.routes {
        let spares_cpu = matches!(route.backend, Backend::Gds | Backend::Mmap | Backend::DirectStorage);
        if reader.checkers[shard].has_checksums() && !spares_cpu && !outcome.is_known_good(reader, shard) {
            due.insert(shard);
        }
    }
    let mut finished = Vec::with_capacity(copies.len());
    let mut checks = Vec::new();
    for (position, memory) in copies {
        let request = &requests[position];
        let (shard, layout) = (request.id.shard, request.layout());
        let whole_extent = request.header.plain_extent(layout).filter(|extent| extent.size == request.info.size);
        let checksum = match whole_extent.and_then(|extent| extent.checksum) {
            Some(checksum) if due.contains(&shard) => checksum,
            _ => {
                finished.push((position, memory));
                continue;
            }
        };
        let extent = layout.extents.start;
        // If it does not pass, the whole read fails.
        outcome.passed.insert((shard, extent));
        let hashing = reader.context().reporter.meters.hashing.clone();
        let compute = move || {
            let _operation = hashing.start(memory.len() as u64);
            let mut checker = checksum.checker();
            memory.visit(|piece| checker.update(piece)).map(|()| (checker.passes(), memory))
        };
        checks.push(async move {
            let (passes, memory) = blocking(compute).await?;
            if passes { Ok((position, memory)) } else { Err(reader.checkers[shard].reject(extent, Fault::BadChecksum)) }
        });
    }
    finished.extend(all(checks, os::cores()).await?);
    Ok(finished)
}

/// Records what has passed, and returns each shard's verdict on the bytes that were read from it.
pub(super) fn judge(
    reader: &ModelReader,
    requests: &[TensorRequest],
    options: ReadOptions,
    outcome: &Outcome,
) -> Result<BTreeMap<usize, Verdict>> {
    let mut verdicts = BTreeMap::new();
    for (number, positions) in by_shard(requests, 0..requests.len()) {
        let (shard, checker) = (&reader.model.shards[number], &reader.checkers[number]);
        let passed_now = outcome.passed.range((number, 0)..(number + 1, 0));
        if passed_now.clone().next().is_some() {
            checker.note_passed(passed_now.map(|(_, extent)| *extent));
        }
        let has_passed_whole = checker.has_passed();
        if shard.has_required_signature && !has_passed_whole {
            let message =
                format!("the bytes of `{}` that passed its signature are not all in the cache", shard.file.label);
            let hint = "check that MEGA_CACHE_DIR can be written, and has room";
            return Err(Error::new(ErrorKind::Corrupt, message, hint));
        }

        let header = &shard.header;
        let were_seen = options.verify || !outcome.unchecked.contains(&number);
        let is_extent_covered = |extent: usize| {
            let has_checksum = header.extents[extent].checksum.is_some() || !header.payload_checks.is_empty();
            outcome.passed.contains(&(number, extent)) || (has_checksum && has_passed_whole && were_seen)
        };
        let is_covered = |position: &usize| {
            let request = &requests[*position];
            header.extents_holding(request.layout(), &request.view.spans()).into_iter().all(is_extent_covered)
        };
        let passed_own_checksums = checker.has_checksums() && positions.iter().all(is_covered);
        verdicts.insert(number, shard.file.verifier.verdict(Evidence { were_seen, passed_own_checksums }));
    }
    Ok(verdicts)
}
