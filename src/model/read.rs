//! Tensors into memory: what is wanted, where it goes, and the checks on it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::Model;
use super::assemble::{Assembly, Output};
use super::request::{Request, by_shard};
use crate::base::os;
use crate::base::ranges::clash;
use crate::base::runtime::{all, blocking, locked};
use crate::memory::region::{Filling, Memory};
use crate::memory::target::Target;
use crate::transfer::{Evidence, Verdict};
use crate::{Backend, CheckedBy, Cut, Device, Error, ErrorKind, GdsMode, Result, Tensor};

/// How to read tensors. Start from the default, and set fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// Where the tensors go.
    pub device: Device,
    /// Give copy-on-write views of the files instead of copies, where that can be done. Their bytes are not checked
    /// again. A local source must not be written to or truncated while they live; the cache never is.
    pub borrow: bool,
    /// First read each file that holds some of the tensors, and check all of it. This covers what would otherwise be
    /// unverified: borrowed tensors, backends on which the CPU never sees the bytes, and parts of a hashed whole.
    pub verify: bool,
}

/// The result of a read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// In the order they were asked for.
    pub tensors: Vec<Tensor>,
    /// How each file that holds some of them was read.
    pub routes: Vec<Route>,
    /// The backend that most files took.
    pub backend: Backend,
    /// Whether every byte was compared with a checksum that its source publishes: as it arrived, and by the cache's CRC
    /// since. Each route says whose.
    pub verified: bool,
    /// Whether they are of a cached version that the store has not confirmed as the latest.
    pub stale: bool,
}

/// How one file was read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// Its path or URL.
    pub file: String,
    /// What brought its bytes into memory.
    pub backend: Backend,
    /// Why, in words for people.
    pub reason: String,
    /// For the `gds` backend, whether that was by DMA.
    pub gds_mode: Option<GdsMode>,
    /// Whose checksums the bytes that were read from it were compared with.
    pub checked_by: CheckedBy,
}

impl Route {
    /// For bytes that have yet to be checked.
    pub(super) fn new(file: &str, backend: Backend, reason: impl Into<String>) -> Self {
        Self { file: file.into(), backend, reason: reason.into(), gds_mode: None, checked_by: CheckedBy::None }
    }

    pub(crate) fn to_json(&self) -> Value {
        let Self { file, backend, reason, gds_mode, checked_by } = self;
        let mode = gds_mode.map(|mode| format!("{mode:?}").to_lowercase());
        json!({"file": file, "backend": backend.to_string(), "reason": reason, "gds_mode": mode, "checked_by": checked_by})
    }
}

/// What happened to the shards of one read.
#[derive(Default)]
pub(super) struct Outcome {
    pub routes: BTreeMap<usize, Route>,
    /// Shards of which some bytes were mapped or read by a driver, and so went round all checks.
    unchecked: HashSet<usize>,
    /// The shards and extents that have passed their checksums in memory.
    pub passed: BTreeSet<(usize, usize)>,
    pub fetched: bool,
}

impl Outcome {
    /// A shard's first route is the one that is reported.
    pub fn note(&mut self, shard: usize, route: Route, is_checked: bool) {
        self.routes.entry(shard).or_insert(route);
        self.unchecked.extend(Some(shard).filter(|_| !is_checked));
    }

    pub fn join(&mut self, other: Self) {
        other.routes.into_iter().for_each(|(shard, route)| self.note(shard, route, true));
        self.unchecked.extend(other.unchecked);
        self.passed.extend(other.passed);
        self.fetched |= other.fetched;
    }

    /// Whether all bytes of the shard came from a copy in the cache that has passed its checksums before.
    pub fn can_skip_checks(&self, model: &Model, shard: usize) -> bool {
        !self.fetched && !self.unchecked.contains(&shard) && model.0.shards[shard].has_proof()
    }
}

impl Model {
    /// Reads the tensors called `names`, fetching only the blocks that hold them. They are complete when this returns,
    /// for work on any CUDA stream.
    pub async fn read<S: AsRef<str>>(&self, names: &[S], options: ReadOptions) -> Result<Loaded> {
        self.read_at_once(self.request_all(names)?, options, None).await
    }

    /// Reads a part of the tensor `name`, with a cut for each of its first dimensions. The part keeps the tensor's rank.
    /// A checksum of the whole tensor cannot cover it.
    pub async fn read_slice(&self, name: &str, cuts: &[Cut], options: ReadOptions) -> Result<Loaded> {
        self.read_at_once(vec![self.request_slice(name, cuts)?], options, None).await
    }

    /// Overwrites `tensors`, which are on one device, with the model's of the same names, dtypes and shapes, and gives
    /// them back. Earlier work on the device is waited for first. After a failure their content is unspecified.
    pub async fn read_into(&self, tensors: Vec<Tensor>) -> Result<Loaded> {
        self.read_into_with(tensors, ReadOptions::default()).await
    }

    /// As [`Model::read_into`], with the `verify` of `options`. Its other fields do not apply.
    pub async fn read_into_with(&self, tensors: Vec<Tensor>, options: ReadOptions) -> Result<Loaded> {
        let requests = self.request_all(&tensors.iter().map(|tensor| &tensor.info.name).collect::<Vec<_>>())?;
        let device = tensors.first().map(Tensor::device).unwrap_or_default();
        for (Request { info: stored, .. }, given @ Tensor { info, .. }) in requests.iter().zip(&tensors) {
            if info != stored {
                let (name, ours, theirs) = (&info.name, stored.describe(), info.describe());
                let message = format!("tensor `{name}` is {ours} in the model, and its destination is {theirs}");
                return Err(Error::argument(message, "give a destination of the same dtype and shape"));
            }
            if given.device() != device {
                return Err(Error::argument("the destinations are on several devices", "read once for each device"));
            }
        }
        if let Some([a, b]) = clash(tensors.iter().map(|tensor| (tensor.data.addresses(), &tensor.info.name))) {
            return Err(Error::argument(
                format!("the destinations of `{a}` and `{b}` overlap"),
                "leave one of them out",
            ));
        }
        let given = Some(tensors.into_iter().map(|tensor| tensor.data).collect());
        self.read_at_once(requests, ReadOptions { device, borrow: false, ..options }, given).await
    }

    pub(super) async fn read_at_once(
        &self,
        requests: Vec<Request>,
        options: ReadOptions,
        given: Option<Vec<Memory>>,
    ) -> Result<Loaded> {
        let model = self.clone();
        let work = async move {
            let to_prove = model.to_prove(&requests, options, false);
            model.read_requests(requests, to_prove, options, given).await
        };
        self.spawn(self.0.context.reporter.meters.call("read", work))?.await
    }

    pub(super) async fn read_requests(
        &self,
        requests: Vec<Request>,
        to_prove: BTreeSet<usize>,
        mut options: ReadOptions,
        given: Option<Vec<Memory>>,
    ) -> Result<Loaded> {
        let destination = self.0.context.destination(options.device).await?;
        let fetched_early = self.prove(to_prove.clone(), options.verify).await?;
        let unfit_cache = to_prove.iter().find_map(|shard| self.0.shards[*shard].cache_failure());
        if let Some(error) = unfit_cache.filter(|_| options.verify) {
            if !matches!(self.0.context.options.backend, Backend::Auto | Backend::NoGds) {
                return Err(error.clone().and("; so the cache's copy cannot be verified for this backend"));
            }
            options.borrow = false;
        }
        let (mut memories, mut outcome): (Vec<_>, _) = (requests.iter().map(|_| None).collect(), Outcome::default());
        let fetches = |shard: usize| self.0.shards[shard].file.fetches.load(Relaxed);
        let shards = by_shard(&requests, 0..requests.len()).into_keys();
        let proven: Vec<_> =
            shards.filter(|shard| self.0.shards[*shard].has_proof()).map(|shard| (shard, fetches(shard))).collect();
        let may_swap = given.is_none() && options.device == Device::Cpu;
        if given.is_none() {
            self.borrow(&requests, options, &destination, &mut memories, &mut outcome).await?;
        }
        let copied: Vec<_> = (0..requests.len()).filter(|place| memories[*place].is_none()).collect();
        let sizes: Vec<_> = copied.iter().map(|place| requests[*place].info.size).collect();
        let device = destination.clone();
        let rooms = blocking(move || match given {
            Some(given) => Ok(device.gpu().map_or(Ok(()), |gpu| gpu.finish_all()).map(|()| given)?),
            None => device.allocate(&sizes),
        });
        let (mut direct, assemblies) = self.divide(&requests, copied.into_iter().zip(rooms.await?), may_swap);

        let wanted = by_shard(&requests, direct.keys().copied());
        let targets = |shard: usize| {
            let target = |place: &usize| {
                direct.get_mut(place).map(|(offset, to)| Target { offset: *offset, window: to.window() })
            };
            let mut targets: Vec<_> = wanted[&shard].iter().filter_map(target).collect();
            targets.sort_by_key(|target| (target.offset, target.end()));
            targets
        };
        let copying = self.copy(wanted.keys().copied().collect(), targets, &destination, &mut outcome);
        let ((), (assembled, more)) = tokio::try_join!(copying, self.assemble(assemblies))?;
        let direct = direct.into_iter().map(|(place, (_, filled))| (place, filled.finish()));
        let direct = self.check_plain(&requests, direct.collect(), &mut outcome).await?;
        outcome.join(more);
        direct.into_iter().chain(assembled).for_each(|(place, memory)| memories[place] = Some(memory));

        proven
            .iter()
            .filter(|(shard, before)| fetches(*shard) != *before)
            .for_each(|(shard, _)| self.0.shards[*shard].doubt());
        let mut verdicts = self.conclude(&requests, options, &outcome)?;
        self.confirm(fetched_early || outcome.fetched).await?;
        for (shard, route) in &mut outcome.routes {
            let verdict = verdicts.remove(shard).expect("each route is of a shard that was asked for");
            route.checked_by = verdict.so_far();
            locked(&self.0.context.reads).note(route, verdict);
        }
        let tensor = |(request, data): (Request, Option<_>)| Some(Tensor { info: request.info, data: data? });
        self.0.context.reporter.meters.calls.add_bytes(requests.iter().map(|request| request.info.size).sum());
        let routes: Vec<_> = outcome.routes.into_values().collect();
        let tensors = requests.into_iter().zip(memories).filter_map(tensor).collect();
        let verified = !routes.is_empty() && routes.iter().all(|route| route.checked_by != CheckedBy::None);
        Ok(Loaded { tensors, backend: commonest(&routes), routes, verified, stale: self.is_stale() })
    }

    /// Sorts requests, each with its memory, into those that are copied straight from an offset in their file, by place,
    /// and those that have to be put together.
    fn divide(
        &self,
        requests: &[Request],
        rooms: impl Iterator<Item = (usize, Memory)>,
        may_swap: bool,
    ) -> (BTreeMap<usize, (u64, Filling)>, Vec<Assembly>) {
        let (mut direct, mut assemblies, mut by_storage) = (BTreeMap::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (place, memory) in rooms {
            let Request { pick, info, .. } = &requests[place];
            if info.size == 0 {
                direct.insert(place, (0, Filling::new(memory)));
            } else {
                by_storage.entry((pick.shard, self.stored(*pick).extents.start)).or_default().push((place, memory));
            }
        }
        for group in by_storage.into_values() {
            let ranges: Option<Vec<_>> = group.iter().map(|(place, _)| self.locate(&requests[*place])).collect();
            if let Some(ranges) = ranges.filter(|ranges| clash(ranges.iter().cloned().zip(0..)).is_none()) {
                let placed = group.into_iter().zip(ranges);
                direct.extend(placed.map(|((place, memory), range)| (place, (range.start, Filling::new(memory)))));
            } else {
                let output = |(place, memory): (usize, _)| Output {
                    place,
                    view: requests[place].view.clone(),
                    memory,
                    may_swap,
                };
                assemblies.push(self.assembly(requests[group[0].0].pick, group.into_iter().map(output).collect()));
            }
        }
        (direct, assemblies)
    }

    /// Checks those of `copies` that are all of an extent with a checksum, unless their backend is there to spare the CPU.
    async fn check_plain(
        &self,
        requests: &[Request],
        copies: Vec<(usize, Memory)>,
        outcome: &mut Outcome,
    ) -> Result<Vec<(usize, Memory)>> {
        let is_due = |(shard, route): &(&usize, &Route)| {
            self.0.shards[**shard].has_checks()
                && !matches!(route.backend, Backend::Gds | Backend::Mmap | Backend::DirectStorage)
                && !outcome.can_skip_checks(self, **shard)
        };
        let due: HashSet<_> = outcome.routes.iter().filter(is_due).map(|(shard, _)| *shard).collect();
        let check = async |(place, memory): (usize, Memory)| {
            let Request { pick, info, .. } = &requests[place];
            let (shard, stored) = (self.shard(*pick), self.stored(*pick));
            let whole =
                shard.header.plain(stored).filter(|extent| due.contains(&pick.shard) && extent.size == info.size);
            let Some(mut checker) = whole.and_then(|extent| extent.checksum).map(|checksum| checksum.checker()) else {
                return Ok(((place, memory), None));
            };
            let hashing = self.0.context.reporter.meters.hashing.clone();
            let checked = blocking(move || {
                let _operation = hashing.start(memory.len() as u64);
                memory.visit(|piece| checker.update(piece)).map(|()| checker.passes().then_some(memory))
            });
            let memory = checked.await?.ok_or_else(|| shard.failure(stored.extents.start))?;
            Ok(((place, memory), Some((pick.shard, stored.extents.start))))
        };
        let checked = all(copies.into_iter().map(check).collect(), os::cores()).await?;
        outcome.passed.extend(checked.iter().filter_map(|(_, passed)| *passed));
        Ok(checked.into_iter().map(|(copy, _)| copy).collect())
    }

    /// Records what has passed. Returns what each shard's verifier makes of the bytes that were read from it.
    fn conclude(
        &self,
        requests: &[Request],
        options: ReadOptions,
        outcome: &Outcome,
    ) -> Result<BTreeMap<usize, Verdict>> {
        let mut verdicts = BTreeMap::new();
        for (number, places) in by_shard(requests, 0..requests.len()) {
            let (shard, passed) = (&self.0.shards[number], outcome.passed.range((number, 0)..(number + 1, 0)));
            if passed.clone().next().is_some() {
                shard.note_passed(passed.map(|(_, extent)| *extent));
            }
            let (header, is_proven) = (&shard.header, shard.is_proven());
            if self.0.context.options.trusted_roots.is_some() && !is_proven {
                let message =
                    format!("the bytes of `{}` that passed its signature are not all in the cache", shard.file.label);
                return Err(Error::new(
                    ErrorKind::Corrupt,
                    message,
                    "check that MEGA_CACHE_DIR can be written, and has room",
                ));
            }
            let were_seen = options.verify || !outcome.unchecked.contains(&number);
            let is_covered = |extent: usize| {
                let has_checksum = header.extents[extent].checksum.is_some() || !header.payload_checks.is_empty();
                outcome.passed.contains(&(number, extent)) || has_checksum && is_proven && were_seen
            };
            let has_passed = |request: &Request| {
                header.touched(self.stored(request.pick), &request.view.spans()).into_iter().all(is_covered)
            };
            let passed_own_checksums = shard.has_checks() && places.iter().all(|place| has_passed(&requests[*place]));
            verdicts.insert(number, shard.file.verifier.verdict(Evidence { were_seen, passed_own_checksums }));
        }
        Ok(verdicts)
    }
}

fn commonest(routes: &[Route]) -> Backend {
    let mut backends: Vec<_> = routes.iter().map(|route| route.backend).collect();
    backends.sort_by_key(|backend| *backend as u8);
    backends.chunk_by(PartialEq::eq).max_by_key(|same| same.len()).map_or(Backend::NoGds, |same| same[0])
}
