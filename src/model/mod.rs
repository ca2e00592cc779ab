//! From a source to the files, versions and tensors of one model.

mod borrow;
mod company;
mod copy;
mod export;
mod folder;
mod layout;
mod mapped;
mod pattern;
mod pin;
mod prefetch;
mod read;
mod record;
mod resolve;
mod source;
mod stream;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value};

use self::company::Company;
pub use self::mapped::{DeviceView, Location, Mapping};
pub use self::pattern::Pattern;
use self::pin::Pinned;
pub use self::prefetch::PrefetchOptions;
pub use self::read::{Loaded, ReadOptions, Route};
pub use self::source::Source;
pub use self::stream::TensorStream;
use crate::context::Context;
use crate::formats::{Header, Stored};
use crate::runtime::all;
use crate::transfer::{ModelFile, read_header};
use crate::{Error, ErrorKind, Result, TensorInfo};

/// Which of a model's files matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Weights,
    /// The companions too.
    Everything,
}

/// One version of a model, whose headers have been read. Every read gives bytes of this version, or fails.
#[derive(Clone)]
pub struct Model(Arc<Inner>);

struct Inner {
    context: Arc<Context>,
    /// One for each source.
    pins: Vec<Pinned>,
    company: Option<Company>,
    shards: Vec<Shard>,
    by_name: HashMap<String, Pick>,
}

struct Shard {
    file: Arc<ModelFile>,
    header: Arc<Header>,
}

/// A tensor, by its place in the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Pick {
    shard: usize,
    tensor: usize,
}

impl Model {
    pub(crate) async fn open(context: Arc<Context>, source: Source, need: Need) -> Result<Self> {
        if source.0.is_empty() {
            return Err(Error::argument("the list of sources is empty", "give a path or a URL"));
        }
        crate::os::allow_open_files(3 * source.0.len());
        let pins = source.0.into_iter().map(|address| Pinned::open(context.clone(), address, need));
        let mut pins = all(pins.collect(), 64).await?;
        let files: Vec<_> = pins.iter().flat_map(|pin| pin.files.shards.clone()).collect();
        let headers = all(files.iter().cloned().map(read_header).collect(), 128).await?;
        let shards: Vec<_> = files.into_iter().zip(headers).map(|(file, header)| Shard { file, header }).collect();
        let by_name = name_tensors(&shards, &pins)?;
        for pin in &pins {
            pin.remember(false).await?;
        }
        let company = Company::of(&context, &mut pins)?;
        Ok(Self(Arc::new(Inner { context, pins, company, shards, by_name })))
    }

    /// The tensors, file by file. Reading them in this order is fastest.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.0.shards.iter().flat_map(|shard| &shard.header.tensors).map(|stored| &stored.info)
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Result<&TensorInfo> {
        self.pick(name).map(|pick| &self.stored(pick).info)
    }

    /// The path or URL of each weight file, with the metadata in its header.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &Map<String, Value>)> {
        self.0.shards.iter().map(|shard| (&*shard.file.label, &shard.header.metadata))
    }

    /// The same for the index, if the model has one.
    pub fn index_metadata(&self) -> impl Iterator<Item = (&str, &Map<String, Value>)> {
        self.0.pins.iter().filter_map(|pin| Some((&*pin.files.index.as_ref()?.label, &pin.index.as_ref()?.metadata)))
    }

    fn pick(&self, name: &str) -> Result<Pick> {
        self.0.by_name.get(name).copied().ok_or_else(|| {
            let message = format!("`{}` has no tensor `{name}`", self.0.pins[0].files.folder);
            Error::new(ErrorKind::NotFound, message, "`mega inspect` lists the names")
        })
    }

    fn stored(&self, pick: Pick) -> &Stored {
        &self.0.shards[pick.shard].header.tensors[pick.tensor]
    }

    async fn confirm(&self, fetched: bool) -> Result<()> {
        all(self.0.pins.iter().map(|pin| pin.confirm(fetched)).collect(), 64).await?;
        self.0.company.iter().for_each(Company::confirm);
        Ok(())
    }
}

/// Checks that the shards belong together, and with their index.
fn name_tensors(shards: &[Shard], pins: &[Pinned]) -> Result<HashMap<String, Pick>> {
    let mut by_name = HashMap::new();
    for (shard, Shard { file, header }) in shards.iter().enumerate() {
        for (tensor, Stored { info, .. }) in header.tensors.iter().enumerate() {
            if let Some(first) = by_name.insert(info.name.clone(), Pick { shard, tensor }) {
                let (name, first) = (&info.name, &shards[first.shard].file.label);
                let message = format!("tensor `{name}` is in both `{first}` and `{}`", file.label);
                let hint = "these files are not one model; name the file or the index that you want";
                return Err(Error::new(ErrorKind::InvalidFormat, message, hint));
            }
        }
    }
    for (file, index) in pins.iter().filter_map(|pin| pin.files.index.as_ref().zip(pin.index.as_ref())) {
        if let Some((name, shard)) = index.weight_map.iter().find(|(name, _)| !by_name.contains_key(*name)) {
            let message = format!("`{}` puts tensor `{name}` in `{shard}`, which does not have it", file.label);
            let hint = "the index and the shards are of different versions; finish the upload, or upload them again";
            return Err(Error::new(ErrorKind::InvalidFormat, message, hint));
        }
    }
    Ok(by_name)
}
