//! Tensors into memory, by copying or by mapping.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::{Model, Pick};
use crate::backends::memory::{Buffer, Filling};
use crate::runtime::{all, blocking};
use crate::transfer::{self, Goal, ModelFile, Plan};
use crate::{Backend, Device, Error, ErrorKind, Result, Tensor, os};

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
    /// The paths or URLs of the model's weight files.
    pub files: Vec<String>,
    /// What brought the bytes into memory.
    pub backend: Backend,
    /// Whether every byte passed the strongest check on record for it, and there was one.
    pub verified: bool,
}

/// The tensors wanted of each shard: their places in the request, in file order.
type Wanted = BTreeMap<usize, Vec<usize>>;

impl Model {
    /// Reads the tensors called `names`, fetching only the blocks that hold them.
    pub async fn read<S: AsRef<str>>(&self, names: &[S], options: ReadOptions) -> Result<Loaded> {
        let picks = self.pick_all(names)?;
        self.0.context.spawn(self.clone().read_picks(picks, options))?.await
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

    pub(super) async fn read_picks(self, picks: Vec<Pick>, options: ReadOptions) -> Result<Loaded> {
        let context = &self.0.context;
        let mut buffers: Vec<Option<Buffer>> = picks.iter().map(|_| None).collect();
        let mut fetched = false;
        if options.borrow || context.options.backend == Backend::Mmap {
            fetched = self.borrow(&picks, &mut buffers).await?;
        }
        let mapped = buffers.iter().any(Option::is_some);

        let wanted = self.group(&picks, (0..picks.len()).filter(|place| buffers[*place].is_none()));
        let places: Vec<_> = wanted.values().flatten().copied().collect();
        let sizes: Vec<_> = places.iter().map(|place| self.stored(picks[*place]).info.size).collect();
        let mut fillings: Vec<_> = Buffer::allocate(&sizes)?.into_iter().map(Filling::new).collect();
        let (mut plans, mut unplanned) = (Vec::new(), fillings.iter_mut());
        for (shard, places) in &wanted {
            let mut plan = Plan::new(&self.0.shards[*shard].file);
            places.iter().for_each(|place| plan.add(self.stored(picks[*place]).range.clone(), unplanned.next()));
            plans.push(plan);
        }
        let report = transfer::run(context, plans, Goal::Memory).await?;

        let checks = places.iter().zip(fillings).map(|(place, filled)| self.check(picks[*place], filled.finish()));
        for (place, buffer) in places.iter().zip(all(checks.collect(), os::cores()).await?) {
            buffers[*place] = Some(buffer);
        }
        self.confirm(fetched || report.fetched).await?;

        let tensor =
            |(pick, data): (&Pick, Option<Buffer>)| Some(Tensor { info: self.stored(*pick).info.clone(), data: data? });
        Ok(Loaded {
            tensors: picks.iter().zip(buffers).filter_map(tensor).collect(),
            files: self.0.shards.iter().map(|shard| shard.file.label.clone()).collect(),
            backend: if mapped { Backend::Mmap } else { Backend::NoGds },
            verified: !mapped && !report.unverified && picks.iter().all(|pick| self.is_checked_when_copied(*pick)),
        })
    }

    /// A local file has no CRCs on record, and a hash of a whole payload is not checked by a load.
    fn is_checked_when_copied(&self, pick: Pick) -> bool {
        let shard = &self.0.shards[pick.shard];
        self.stored(pick).checksum.is_some() || shard.file.info().is_some() && !shard.header.has_payload_hash
    }

    async fn check(&self, pick: Pick, buffer: Buffer) -> Result<Buffer> {
        let stored = self.stored(pick);
        let Some(checksum) = stored.checksum else { return Ok(buffer) };
        let checked = blocking(move || checksum.matches(&buffer).then_some(buffer)).await;
        let evidence = format!("tensor `{}` fails its checksum", stored.info.name);
        checked.ok_or_else(|| self.0.shards[pick.shard].file.reject(&evidence))
    }

    /// Maps those of `picks` that can be, into `buffers`. Returns whether anything was fetched.
    async fn borrow(&self, picks: &[Pick], buffers: &mut [Option<Buffer>]) -> Result<bool> {
        let (context, shards) = (&self.0.context, &self.0.shards);
        let demanded = context.options.backend == Backend::Mmap;
        let mut wanted = self.group(picks, 0..picks.len());
        // Only a whole file can be mapped. It is not worth fetching for a few of its tensors.
        wanted.retain(|shard, places| {
            demanded || places.len() == shards[*shard].header.tensors.len() || shards[*shard].file.is_on_disk()
        });
        let fall_back = |error: Error| context.warn("borrow", format!("copying instead of borrowing: {error}"));
        let files: Vec<_> = wanted.keys().map(|shard| shards[*shard].file.clone()).collect();
        let fetched = match transfer::store(context, files.iter().map(Plan::whole).collect(), false).await {
            Ok(report) => report.fetched,
            Err(error) if transfer::is_cache_failure(&error) && !demanded => {
                fall_back(error);
                return Ok(true);
            }
            Err(error) => return Err(error),
        };
        for (file, mut places) in files.iter().zip(wanted.into_values()) {
            places.retain(|place| {
                let stored = self.stored(picks[*place]);
                !stored.range.is_empty() && stored.range.start.is_multiple_of(stored.info.dtype.bits().div_ceil(8))
            });
            let ranges: Vec<_> = places.iter().map(|place| self.stored(picks[*place]).range.clone()).collect();
            match map(file, &ranges) {
                Ok(views) => places.iter().zip(views).for_each(|(place, view)| buffers[*place] = Some(view)),
                Err(error) if demanded || error.kind() == ErrorKind::Changed => return Err(error),
                Err(error) => fall_back(error),
            }
        }
        Ok(fetched)
    }
}

fn map(file: &ModelFile, ranges: &[Range<u64>]) -> Result<Vec<Buffer>> {
    let views = file.with_whole(|whole| Buffer::map(whole, ranges));
    file.check_unwritten()?;
    views.map_err(|error| Error::io("map", &file.label, &error))
}
