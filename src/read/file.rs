//! Any file, read by ranges. It is opened as a model whose one tensor is all its bytes, and so gets the same
//! versioning, checks, backends and place in the cache.

use std::sync::Arc;

use super::fill::read_at_once;
use super::options::ReadOptions;
use super::reader::ModelReader;
use super::request::TensorRequest;
use crate::format::View;
use crate::memory::region::Memory;
use crate::model::{Shard, TensorId};
use crate::{Dtype, Error, Result, Tensor, TensorInfo};

/// One version of a file. Every read gives bytes of this version, or fails. It is not evicted while it is open.
#[derive(Clone)]
pub struct File {
    /// Of a model that was opened as a raw file.
    pub(crate) reader: Arc<ModelReader>,
}

impl File {
    fn shard(&self) -> &Shard {
        &self.reader.model.shards[0]
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.shard().file.size
    }

    /// Text that differs between any two versions of the file.
    pub fn version(&self) -> String {
        self.shard().file.key.to_string()
    }

    /// Reads `len` bytes at `offset` into new memory, as a tensor of `U8`.
    pub async fn read(&self, offset: u64, len: u64, options: ReadOptions) -> Result<Tensor> {
        self.read_range(offset, TensorInfo::new("", Dtype::U8, vec![len])?, options, None).await
    }

    /// Fills all of `buffer`, on the host or a GPU, with the bytes from `offset` on, and gives it back. After a failure
    /// its content is unspecified.
    pub async fn pread(&self, buffer: Tensor, offset: u64) -> Result<Tensor> {
        self.pread_with(buffer, offset, ReadOptions::default()).await
    }

    /// Fills `buffer` as [`File::pread`] does, with the `verify` of `options`. Its other fields do not apply.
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
        let Shard { file, header, .. } = self.shard();
        let Some(end) = offset.checked_add(info.size).filter(|end| *end <= file.size) else {
            let message =
                format!("`{}` has {} bytes, and {} were asked for at {offset}", file.label, file.size, info.size);
            return Err(Error::argument(message, "read within its size"));
        };
        let id = TensorId { shard: 0, tensor: 0 };
        let request = TensorRequest { id, header: header.clone(), info, view: View::bytes(offset..end) };
        Ok(read_at_once(&self.reader, vec![request], options, given).await?.tensors.remove(0))
    }
}
