//! Views of weight files, for engines that place weights themselves.
//!
//! A mapping shows whatever its file holds at the moment, so writing to the file would change bytes that Rust takes to
//! be immutable. The cache never changes a sealed file. For any other file, the caller must promise the same before it
//! gets a slice.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use mega_drivers::cuda::{Gpu, SyncOnDrop};
use mega_drivers::mapping::{Registered, RegistrationMeter};
use memmap2::{MmapOptions, MmapRaw};

use super::checksums::Thoroughness;
use super::reader::ModelReader;
use super::request::TensorRequest;
use crate::base::runtime::blocking;
use crate::model::OpenModel;
use crate::transfer::{self, Plan};
use crate::{Device, Error, ErrorKind, Registrations, Result};

/// A range of bytes in a local file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// The file.
    pub path: PathBuf,
    /// Counted from the file's start.
    pub range: Range<u64>,
}

/// Files, mapped read-only. Their bytes are not checked again.
#[derive(Debug, Default)]
pub struct Mapping {
    files: HashMap<PathBuf, MappedFile>,
    locations: HashMap<String, Location>,
    meter: RegistrationMeter,
}

#[derive(Debug)]
struct MappedFile {
    file: File,
    map: MmapRaw,
    /// Whether nothing writes to the file or truncates it: it is sealed in the cache, or the caller has promised that.
    is_immutable: bool,
}

/// Bytes of a file that a GPU can read in place. Dropping it waits for the GPU, then unregisters and discards its
/// pages.
#[derive(Debug)]
pub struct DeviceView {
    _idle: SyncOnDrop,
    addresses: Range<u64>,
    _pages: Option<Registered>,
}

impl DeviceView {
    /// Where the bytes are, for kernels and copies on the GPU.
    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }
}

/// Brings the weight files onto local disk, checks them as a prefetch does, and maps them.
pub(super) async fn map_model(reader: Arc<ModelReader>) -> Result<Mapping> {
    let model = &reader.model;
    let names: Vec<_> = model.tensors().map(|info| &info.name).collect();
    let requests = TensorRequest::for_each_name(model, &names)?;
    if let Some(request) = requests.iter().find(|request| request.range_in_file().is_none()) {
        let (name, file) = (&request.info.name, &model.shards[request.id.shard].file.label);
        let message = format!("tensor `{name}` in `{file}` is encoded or strided, so it cannot be mapped");
        return Err(Error::new(ErrorKind::Unsupported, message, "read it, or `mega convert` the model"));
    }
    let plans = model.shards.iter().map(|shard| Plan::whole(&shard.file)).collect();
    let mut fetched = transfer::cache_and_seal(&model.context, plans, true).await?.fetched;
    let (remote, local) = (0..model.shards.len()).partition(|shard| model.shards[*shard].file.is_remote());
    fetched |= reader.check_shards(&remote, Thoroughness::TrustMarks).await?;
    reader.check_shards(&local, Thoroughness::ReadAll).await?;
    reader.finish_read(fetched).await?;
    blocking(move || map_files(&reader.model)).await
}

fn map_files(model: &OpenModel) -> Result<Mapping> {
    let mut mapping = Mapping::default();
    for shard in &model.shards {
        let opened = shard.file.with_whole(|file, path| file.try_clone().map(|file| (file, path.to_owned())))?;
        let (file, path) = opened.map_err(|error| Error::io("map", &shard.file.label, &error))?;
        for (layout, info) in shard.header.tensors.iter().zip(shard.infos()) {
            let range = shard.header.locate(layout, &layout.view()).unwrap_or_default();
            mapping.locations.insert(info.name.clone(), Location { path: path.clone(), range });
        }
        mapping.add(path, file)?;
        shard.file.check_unwritten()?;
    }
    Ok(mapping)
}

impl Mapping {
    /// Maps the files of the caller's own list of named locations.
    pub fn new(locations: impl IntoIterator<Item = (String, Location)>) -> Result<Self> {
        let mut mapping = Self::default();
        for (name, location) in locations {
            if !mapping.files.contains_key(&location.path) {
                let file = File::open(&location.path).map_err(|e| Error::io("open", location.path.display(), &e))?;
                mapping.add(location.path.clone(), file)?;
            }
            mapping.file_with(&location)?;
            if mapping.locations.insert(name.clone(), location).is_some() {
                return Err(Error::argument(format!("`{name}` has two locations"), "give each name once"));
            }
        }
        Ok(mapping)
    }

    fn add(&mut self, path: PathBuf, file: File) -> Result<()> {
        let map =
            MmapOptions::new().map_raw_read_only(&file).map_err(|error| Error::io("map", path.display(), &error))?;
        let is_immutable = path.canonicalize().is_ok_and(|real| mega_cache::Cache::root_above(&real).is_some());
        self.files.insert(path, MappedFile { file, map, is_immutable });
        Ok(())
    }

    /// Allows [`host`](Self::host) views of files that are not in mega's cache, such as those of a local model.
    ///
    /// # Safety
    /// Nothing may write to those files or truncate them while this mapping lives.
    pub unsafe fn assume_unchanging(&mut self) {
        for file in self.files.values_mut() {
            file.is_immutable = true;
        }
    }

    /// The file that holds all of `location`.
    fn file_with(&self, location: &Location) -> Result<&MappedFile> {
        let Location { path, range } = location;
        match self.files.get(path) {
            Some(file) if range.start <= range.end && range.end <= file.map.len() as u64 => Ok(file),
            _ => {
                let message = format!("bytes {range:?} of `{}` are not in the mapping", path.display());
                Err(Error::argument(message, "give a range inside one of its files"))
            }
        }
    }

    /// Where the tensor `name` is. Change the range of a copy to view other bytes of its file.
    pub fn locate(&self, name: &str) -> Result<&Location> {
        let unknown =
            || Error::new(ErrorKind::NotFound, format!("the mapping has no tensor `{name}`"), "check the name");
        self.locations.get(name).ok_or_else(unknown)
    }

    /// The bytes at `location`, for the host. A file that is not in mega's cache needs
    /// [`assume_unchanging`](Self::assume_unchanging) first.
    pub fn host(&self, location: &Location) -> Result<&[u8]> {
        let file = self.file_with(location)?;
        if !file.is_immutable {
            let message = format!("`{}` is not in the cache, so it could change under a view", location.path.display());
            let hint = "call `Mapping::assume_unchanging` if nothing writes to it, or set `Options::cache_local`";
            return Err(Error::argument(message, hint));
        }
        // SAFETY: the mapping has this length, lives as long as `self`, and its file does not change.
        let bytes = unsafe { std::slice::from_raw_parts(file.map.as_ptr(), file.map.len()) };
        Ok(&bytes[location.range.start as usize..location.range.end as usize])
    }

    /// Registers the pages of `location` with a GPU. Views may overlap. The file must not change while the GPU reads
    /// it.
    pub fn device(&self, location: &Location, device: Device) -> Result<DeviceView> {
        let file = &self.file_with(location)?.file;
        let Device::Cuda(ordinal) = device else {
            return Err(Error::argument("a device view needs a GPU", "use `Mapping::host` for the host"));
        };
        let gpu = Gpu::get(ordinal)?;
        let len = location.range.end - location.range.start;
        let pages = (len > 0).then(|| Registered::new(gpu, file, location.range.clone(), &self.meter)).transpose()?;
        let start = pages.as_ref().map_or(Ok(0), Registered::device_address)?;
        Ok(DeviceView { _idle: SyncOnDrop(gpu), addresses: start..start + len, _pages: pages })
    }

    /// What this mapping's device views have cost.
    pub fn registrations(&self) -> Registrations {
        self.meter.read()
    }
}
