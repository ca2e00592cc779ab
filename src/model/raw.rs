//! Any file, read by ranges. It is a model whose one tensor is all its bytes, and so gets the same pin, checks, backends
//! and place in the cache.

use std::sync::Arc;

use super::request::Request;
use super::{Model, Need, Pick, ReadOptions, Source};
use crate::context::Context;
use crate::format::View;
use crate::memory::region::Memory;
use crate::{Error, ErrorKind, Result, Tensor, TensorInfo};

/// One version of a file. Every read gives bytes of this version, or fails. It is not evicted while it is open.
#[derive(Clone)]
pub struct File(Model);

impl File {
    pub(crate) async fn open(context: Arc<Context>, source: Source) -> Result<Self> {
        let (address, mut selection) = source.single()?;
        (selection.is_raw, selection.variant) = (true, None);
        Model::open(context, Source { addresses: vec![address], selection }, Need::Weights).await.map(Self)
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.0.0.shards[0].file.size
    }

    /// Text that differs between any two versions of the file.
    pub fn version(&self) -> String {
        self.0.0.shards[0].file.key.to_string()
    }

    /// Reads `len` bytes at `offset` into new memory, as a tensor of `U8`.
    pub async fn read(&self, offset: u64, len: u64, options: ReadOptions) -> Result<Tensor> {
        self.read_range(offset, TensorInfo::new("", crate::Dtype::U8, vec![len])?, options, None).await
    }

    /// Fills all of `buffer`, on the host or a GPU, with the bytes from `offset` on, and gives it back. After a failure
    /// its content is unspecified.
    pub async fn pread(&self, buffer: Tensor, offset: u64) -> Result<Tensor> {
        self.pread_with(buffer, offset, ReadOptions::default()).await
    }

    /// As [`File::pread`], with the `verify` of `options`. Its other fields do not apply.
    pub async fn pread_with(&self, buffer: Tensor, offset: u64, options: ReadOptions) -> Result<Tensor> {
        let options = ReadOptions { device: buffer.device(), borrow: false, ..options };
        self.read_range(offset, buffer.info, options, Some(vec![buffer.data])).await
    }

    async fn read_range(
        &self,
        offset: u64,
        info: TensorInfo,
        options: ReadOptions,
        given: Option<Vec<Memory>>,
    ) -> Result<Tensor> {
        let Some(end) = offset.checked_add(info.size).filter(|end| *end <= self.size()) else {
            let (label, size, len) = (&self.0.0.shards[0].file.label, self.size(), info.size);
            let message = format!("`{label}` has {size} bytes, and {len} were asked for at {offset}");
            return Err(Error::argument(message, "read within its size"));
        };
        let request = Request { pick: Pick { shard: 0, tensor: 0 }, info, view: View::bytes(offset..end) };
        Ok(self.0.read_at_once(vec![request], options, given).await?.tensors.remove(0))
    }
}

/// The names directly in a folder, with the size of each that is a file.
pub(crate) async fn list(context: Arc<Context>, source: Source) -> Result<Vec<(String, Option<u64>)>> {
    let place = source.single()?.0.locate(&context).await?;
    if context.options.offline && matches!(place, super::Place::Remote(_)) {
        let message = format!("mega is offline, and cannot list `{place}`");
        return Err(Error::new(ErrorKind::Offline, message, "unset MEGA_OFFLINE"));
    }
    let listing = match place.clone().into_store(&context)?.list().await.map_err(Error::from) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed?,
    };
    let unlisted = || Error::new(ErrorKind::Unsupported, format!("`{place}` cannot be listed"), "name its files");
    let listing = listing.ok_or_else(unlisted)?;
    let files = listing.files.into_iter().map(|info| (info.name, Some(info.size)));
    Ok(files.chain(listing.folders.into_iter().map(|name| (name, None))).collect())
}
