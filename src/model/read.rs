//! Tensors into memory: what is wanted, where it goes, and the checks on it.

use std::collections::{BTreeMap, HashSet};

use super::{Model, Pick};
use crate::backends::Target;
use crate::backends::memory::{Filling, Memory};
use crate::runtime::{all, blocking};
use crate::{Backend, Device, Error, ErrorKind, GdsMode, Result, Tensor, os};

/// How to read tensors. Start from the default, and set fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// Where the tensors go.
    pub device: Device,
    /// Give copy-on-write views of the files instead of copies, where that can be done. Their bytes are not checked
    /// again. A local source must not be written to or truncated while they live; the cache never is.
    pub borrow: bool,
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
    /// Whether every byte passed the strongest check on record for it. For a store that publishes no checksums, that is
    /// its pin, and then the cache's CRC.
    pub verified: bool,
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
}

/// The tensors wanted of each shard: their places in the request, in file order.
pub(super) type Wanted = BTreeMap<usize, Vec<usize>>;

/// What happened to the shards of one read.
#[derive(Default)]
pub(super) struct Outcome {
    pub routes: BTreeMap<usize, Route>,
    /// Shards whose bytes passed the cache's CRCs or came straight from the store, and any published hash.
    pub checked: HashSet<usize>,
    pub fetched: bool,
}

impl Model {
    /// Reads the tensors called `names`, fetching only the blocks that hold them. They are complete when this returns,
    /// for work on any CUDA stream.
    pub async fn read<S: AsRef<str>>(&self, names: &[S], options: ReadOptions) -> Result<Loaded> {
        let picks = self.pick_all(names)?;
        self.0.context.spawn(self.clone().read_picks(picks, options, None))?.await
    }

    /// Overwrites `tensors`, which are on one device, with the model's of the same names, dtypes and shapes, and gives
    /// them back. Earlier work on the device is waited for first. After a failure their content is unspecified.
    pub async fn read_into(&self, tensors: Vec<Tensor>) -> Result<Loaded> {
        let picks = self.pick_all(&tensors.iter().map(|tensor| &tensor.info.name).collect::<Vec<_>>())?;
        let device = tensors.first().map(Tensor::device).unwrap_or_default();
        for (pick, given @ Tensor { info, .. }) in picks.iter().zip(&tensors) {
            let stored = &self.stored(*pick).info;
            if info != stored {
                let (name, ours, theirs) = (&info.name, stored.describe(), info.describe());
                let message = format!("tensor `{name}` is {ours} in the model, and its destination is {theirs}");
                return Err(Error::argument(message, "give a destination of the same dtype and shape"));
            }
            if given.device() != device {
                return Err(Error::argument("the destinations are on several devices", "read once for each device"));
            }
        }
        let mut by_address: Vec<_> = tensors.iter().filter(|tensor| tensor.info.size > 0).collect();
        by_address.sort_by_key(|tensor| tensor.address());
        if let Some([a, b]) = by_address.array_windows().find(|[a, b]| a.data.addresses().end > b.address()) {
            let message = format!("the destinations of `{}` and `{}` overlap", a.info.name, b.info.name);
            return Err(Error::argument(message, "leave one of them out"));
        }
        let given = Some(tensors.into_iter().map(|tensor| tensor.data).collect());
        self.0.context.spawn(self.clone().read_picks(picks, ReadOptions { device, borrow: false }, given))?.await
    }

    /// Refuses what cannot be read, before anything is fetched.
    pub(super) fn pick_all<S: AsRef<str>>(&self, names: &[S]) -> Result<Vec<Pick>> {
        let mut seen = HashSet::new();
        let pick = |name: &str| {
            let pick = self.pick(name)?;
            if let Some(encoding) = &self.stored(pick).encoding {
                let file = &self.0.shards[pick.shard].file.label;
                let message =
                    format!("tensor `{name}` in `{file}` is encoded as {encoding}, which this build cannot decode");
                return Err(Error::new(ErrorKind::Unsupported, message, "convert the model without compression"));
            }
            if seen.insert(pick) {
                Ok(pick)
            } else {
                Err(Error::argument(format!("`{name}` is asked for twice"), "ask once"))
            }
        };
        names.iter().map(AsRef::as_ref).map(pick).collect()
    }

    pub(super) fn group(&self, picks: &[Pick], places: impl Iterator<Item = usize>) -> Wanted {
        let mut wanted = Wanted::new();
        places.for_each(|place| wanted.entry(picks[place].shard).or_default().push(place));
        wanted.values_mut().for_each(|places| places.sort_by_key(|place| self.stored(picks[*place]).range.start));
        wanted
    }

    pub(super) async fn read_picks(
        self,
        picks: Vec<Pick>,
        options: ReadOptions,
        given: Option<Vec<Memory>>,
    ) -> Result<Loaded> {
        let destination = self.0.context.destination(options.device).await?;
        let (mut memories, mut outcome): (Vec<_>, _) = (picks.iter().map(|_| None).collect(), Outcome::default());
        if given.is_none() {
            self.borrow(&picks, options, &destination, &mut memories, &mut outcome).await?;
        }
        let copied: Vec<_> = (0..picks.len()).filter(|place| memories[*place].is_none()).collect();
        let sizes: Vec<_> = copied.iter().map(|place| self.stored(picks[*place]).info.size).collect();
        let device = destination.clone();
        let rooms = blocking(move || match given {
            Some(given) => Ok(device.gpu().map_or(Ok(()), |gpu| gpu.finish_all()).map(|()| given)?),
            None => device.allocate(&sizes),
        });
        let mut fillings: BTreeMap<_, _> =
            copied.iter().copied().zip(rooms.await?.into_iter().map(Filling::new)).collect();

        let wanted = self.group(&picks, copied.iter().copied());
        let targets = |shard: usize| {
            let target = |place: &usize| {
                Some(Target {
                    offset: self.stored(picks[*place]).range.start,
                    window: fillings.get_mut(place)?.window(),
                })
            };
            wanted[&shard].iter().filter_map(target).collect()
        };
        self.copy(wanted.keys().copied().collect(), targets, &destination, &mut outcome).await?;

        let checks = fillings.into_iter().map(|(place, filled)| self.check(picks[place], filled.finish()));
        for (place, memory) in copied.iter().zip(all(checks.collect(), os::cores()).await?) {
            memories[*place] = Some(memory);
        }
        self.confirm(outcome.fetched).await?;
        let verified = copied.len() == picks.len() && picks.iter().all(|pick| self.is_checked(*pick, &outcome));
        let tensor =
            |(pick, data): (&Pick, Option<_>)| Some(Tensor { info: self.stored(*pick).info.clone(), data: data? });
        let routes: Vec<_> = outcome.routes.into_values().collect();
        let tensors = picks.iter().zip(memories).filter_map(tensor).collect();
        Ok(Loaded { tensors, backend: commonest(&routes), routes, verified })
    }

    /// A hash of a whole payload is not checked by a load.
    fn is_checked(&self, pick: Pick, outcome: &Outcome) -> bool {
        self.stored(pick).checksum.is_some()
            || outcome.checked.contains(&pick.shard) && !self.0.shards[pick.shard].header.has_payload_hash
    }

    async fn check(&self, pick: Pick, memory: Memory) -> Result<Memory> {
        let stored = self.stored(pick);
        let Some(checksum) = stored.checksum else { return Ok(memory) };
        let checked = blocking(move || checksum.matches(|see| memory.visit(see)).map(|good| good.then_some(memory)));
        let evidence = format!("tensor `{}` fails its checksum", stored.info.name);
        checked.await?.ok_or_else(|| self.0.shards[pick.shard].file.reject(&evidence))
    }
}

fn commonest(routes: &[Route]) -> Backend {
    let mut backends: Vec<_> = routes.iter().map(|route| route.backend).collect();
    backends.sort_by_key(|backend| *backend as u8);
    backends.chunk_by(PartialEq::eq).max_by_key(|same| same.len()).map_or(Backend::NoGds, |same| same[0])
}
