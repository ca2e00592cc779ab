//! The public face of an open model. Its methods check their arguments, and leave the work to the other modules.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::allocator::Allocator;
use super::checksums::Thoroughness;
use super::fill::read_at_once;
use super::loaded::Loaded;
use super::mapping::{Mapping, map_model};
use super::options::ReadOptions;
use super::reader::{Delivery, ModelReader};
use super::request::TensorRequest;
use super::stream::TensorStream;
use crate::base::ranges::find_overlapping_pair;
use crate::model::{Distrust, Signature, TrustedRoots};
use crate::resolve::Snapshot;
use crate::{Cut, Device, Error, ErrorKind, Result, Tensor, TensorInfo};

/// One version of a model, whose headers have been read. Every read gives bytes of this version, or fails.
#[derive(Clone)]
pub struct Model {
    pub(crate) reader: Arc<ModelReader>,
}

impl Model {
    /// Whether this is a cached version that the store has not confirmed as the latest: it is down, an upload is under
    /// way, or mega is offline.
    pub fn is_stale(&self) -> bool {
        self.reader.model.is_stale()
    }

    /// The id of this version, which [`Source::revision`](crate::Source::revision) takes.
    pub fn version(&self) -> String {
        self.reader.model.version()
    }

    /// The tensors, file by file. Reading them in this order is fastest.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.reader.model.tensors()
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Result<&TensorInfo> {
        let model = &self.reader.model;
        Ok(model.info(model.find(name)?))
    }

    /// The path or URL of the file that holds the tensor called `name`.
    pub fn file_of(&self, name: &str) -> Result<&str> {
        let model = &self.reader.model;
        Ok(&model.shards[model.find(name)?.shard].file.label)
    }

    /// The path or URL of each weight file, with the metadata in its header.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &Map<String, Value>)> {
        self.reader.model.shards.iter().map(|shard| (&*shard.file.label, &shard.header.metadata))
    }

    /// The path or URL of each index, with its metadata.
    pub fn index_metadata(&self) -> impl Iterator<Item = (&str, &Map<String, Value>)> {
        let indexes = self.reader.model.snapshots.iter().flat_map(Snapshot::indexes);
        indexes.map(|(file, index)| (&*file.label, &index.metadata))
    }

    /// Has `allocate` make the tensors that reads to a GPU fill and return, with [`Tensor::from_raw`]. It runs on the
    /// thread that polls the read, and its error becomes the source of the read's. Only the first call counts.
    #[doc(hidden)]
    pub fn allocate_with<E: std::error::Error + Send + Sync + 'static>(
        &self,
        allocate: impl Fn(Vec<TensorInfo>, Device) -> Result<Vec<Tensor>, E> + Send + Sync + 'static,
    ) {
        self.reader.allocator.get_or_init(|| Allocator::new(allocate));
    }

    /// Reads the tensors called `names`, fetching only the blocks that hold them. They are complete when this returns,
    /// for work on any CUDA stream.
    pub async fn read<S: AsRef<str>>(&self, names: &[S], options: ReadOptions) -> Result<Loaded> {
        let requests = TensorRequest::for_each_name(&self.reader.model, names)?;
        read_at_once(&self.reader, requests, options, None).await
    }

    /// Reads a part of the tensor `name`, with a cut for each of its first dimensions. The part keeps the tensor's
    /// rank. A checksum of the whole tensor cannot cover it.
    pub async fn read_slice(&self, name: &str, cuts: &[Cut], options: ReadOptions) -> Result<Loaded> {
        let request = TensorRequest::whole(&self.reader.model, name)?.slice(cuts)?;
        read_at_once(&self.reader, vec![request], options, None).await
    }

    /// Overwrites `tensors`, which are on one device, with the model's of the same names, dtypes and shapes, and gives
    /// them back. Earlier work on the device is waited for first. After a failure their content is unspecified.
    pub async fn read_into(&self, tensors: Vec<Tensor>) -> Result<Loaded> {
        self.read_into_with(tensors, ReadOptions::default()).await
    }

    /// Overwrites `tensors` as [`Model::read_into`] does, with the `verify` of `options`. Its other fields do not
    /// apply.
    pub async fn read_into_with(&self, tensors: Vec<Tensor>, options: ReadOptions) -> Result<Loaded> {
        let names: Vec<_> = tensors.iter().map(|tensor| &tensor.info.name).collect();
        let requests = TensorRequest::for_each_name(&self.reader.model, &names)?;
        check_destinations(&requests, &tensors)?;
        let device = tensors.first().map(Tensor::device).unwrap_or_default();
        let given = tensors.into_iter().map(|tensor| tensor.data).collect();
        read_at_once(&self.reader, requests, ReadOptions { device, borrow: false, ..options }, Some(given)).await
    }

    /// Reads the tensors called `names` as they are taken. Nothing is read before the first is asked for.
    ///
    /// A store's checksum covers a whole file, so damage may be found only after some of that file's tensors have been
    /// yielded. The stream then fails before it ends: discard all that it gave.
    pub fn stream<S: AsRef<str>>(&self, names: &[S], options: ReadOptions) -> Result<TensorStream> {
        let requests = TensorRequest::for_each_name(&self.reader.model, names)?;
        let check_first = self.reader.shards_to_check_first(&requests, options, Delivery::Streamed);
        Ok(TensorStream::new(self.reader.clone(), requests, check_first, options))
    }

    /// Reads parts of tensors as [`Model::stream`] does whole ones. Each is given as for [`Model::read_slice`], and
    /// they may overlap.
    #[doc(hidden)]
    pub fn stream_slices(&self, slices: &[(String, Vec<Cut>)], options: ReadOptions) -> Result<TensorStream> {
        let mut requests = Vec::new();
        for (name, cuts) in slices {
            requests.push(TensorRequest::whole(&self.reader.model, name)?.slice(cuts)?);
        }
        let check_first = self.reader.shards_to_check_first(&requests, options, Delivery::Streamed);
        Ok(TensorStream::new(self.reader.clone(), requests, check_first, options))
    }

    /// Brings the weight files onto local disk, checks them as a prefetch does, and maps them.
    pub async fn map(&self) -> Result<Mapping> {
        self.reader.spawn(map_model(self.reader.clone()))?.await
    }

    /// Checks every weight file against all that is on record for it: its own checksums, a manifest, the hub's or the
    /// store's checksum, and the cache's CRCs. Each call reads them anew. What is damaged only in the cache is fetched
    /// again.
    pub async fn verify(&self) -> Result<()> {
        let reader = self.reader.clone();
        let work = async move {
            let fetched = reader.recheck_all_shards().await?;
            reader.finish_read(fetched).await
        };
        self.reader.spawn(work)?.await
    }

    /// Checks the signature of each weight file, in the order of [`Model::metadata`], against the certificates in
    /// `roots`, which is PEM. A file that is signed is read, to check its hash.
    pub async fn signatures(&self, roots: &[u8]) -> Result<Vec<Result<Signature, Distrust>>> {
        let roots = TrustedRoots::parse(roots)?;
        self.reader.context().spawn(check_signatures(self.reader.clone(), roots))?.await
    }
}

/// Fails unless each of `tensors` can take the result of its request, and all are apart and on one device.
fn check_destinations(requests: &[TensorRequest], tensors: &[Tensor]) -> Result<()> {
    for (request, tensor) in requests.iter().zip(tensors) {
        if tensor.info != request.info {
            let message = format!(
                "tensor `{}` is {} in the model, and its destination is {}",
                tensor.info.name,
                request.info.describe(),
                tensor.info.describe()
            );
            return Err(Error::argument(message, "give a destination of the same dtype and shape"));
        }
        if tensor.device() != tensors[0].device() {
            return Err(Error::argument("the destinations are on several devices", "read once for each device"));
        }
    }
    if let Some([a, b]) =
        find_overlapping_pair(tensors.iter().map(|tensor| (tensor.data.addresses(), &tensor.info.name)))
    {
        let message = format!("the destinations of `{a}` and `{b}` overlap");
        return Err(Error::argument(message, "leave one of them out"));
    }
    Ok(())
}

async fn check_signatures(reader: Arc<ModelReader>, roots: TrustedRoots) -> Result<Vec<Result<Signature, Distrust>>> {
    let mut results = Vec::new();
    let mut fetched = false;
    for (shard, checker) in reader.model.shards.iter().zip(&reader.checkers) {
        let mut result = roots.check(shard);
        if result.is_ok() {
            match checker.check_once(Thoroughness::TrustMarks).await {
                Ok(has_fetched) => fetched |= has_fetched,
                Err(error) if error.kind() == ErrorKind::Corrupt => result = Err(Distrust::hash_mismatch(&error)),
                Err(error) => return Err(error),
            }
        }
        results.push(result);
    }
    reader.finish_read(fetched).await?;
    Ok(results)
}
