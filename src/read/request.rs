//! What a read is asked for: tensors, or parts of them. Nothing here does I/O.
//!
//! A read has a list of requests. A request's *position* is its index in that list, and in the list of results.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use crate::base::ranges::length;
use crate::format::{Codec, Header, TensorLayout, View};
use crate::model::{OpenModel, TensorId};
use crate::{Cut, Dtype, Error, ErrorKind, Result, TensorInfo};

#[derive(Clone, Debug)]
pub(crate) struct TensorRequest {
    pub id: TensorId,
    /// The header of the tensor's shard.
    pub header: Arc<Header>,
    /// The name, dtype and shape of the result.
    pub info: TensorInfo,
    /// The elements of the tensor's storage that make up the result.
    pub view: View,
}

impl TensorRequest {
    /// A request for all of the tensor `name`. One that cannot be read is refused here, before anything is fetched.
    pub fn whole(model: &OpenModel, name: &str) -> Result<Self> {
        let id = model.find(name)?;
        let shard = &model.shards[id.shard];
        let layout = &shard.header.tensors[id.tensor];
        if let Some(extent) = shard.header.extents[layout.extents.clone()].first()
            && let Codec::Unknown(format) = &extent.codec
        {
            let message =
                format!("tensor `{name}` in `{}` has the unknown storage format `{format}`", shard.file.label);
            return Err(Error::new(ErrorKind::Unsupported, message, "a later version of mega may know it"));
        }
        Ok(Self { id, header: shard.header.clone(), info: model.info(id).clone(), view: layout.view() })
    }

    /// A request for each of `names`, none of which may be repeated.
    pub fn for_each_name<S: AsRef<str>>(model: &OpenModel, names: &[S]) -> Result<Vec<Self>> {
        let mut seen = HashSet::new();
        let mut requests = Vec::with_capacity(names.len());
        for name in names.iter().map(AsRef::as_ref) {
            let request = Self::whole(model, name)?;
            if !seen.insert(request.id) {
                return Err(Error::argument(format!("`{name}` is asked for twice"), "ask once"));
            }
            requests.push(request);
        }
        Ok(requests)
    }

    /// Narrows the request, with a cut for each of the tensor's first dimensions.
    pub fn slice(self, cuts: &[Cut]) -> Result<Self> {
        let Self { id, header, info, view } = self;
        let (view, shape) = view.cut(&info, cuts).map_err(|cause| {
            let message = format!("tensor `{}` cannot be sliced so: {cause}", info.name);
            Error::argument(message, "`mega inspect` gives its shape")
        })?;
        Ok(Self { id, header, info: TensorInfo::new(info.name, info.dtype, shape)?, view })
    }

    /// Splits the request into requests for flat bytes, of at most `size` each, if its storage can be read in pieces.
    pub fn into_pieces(self, size: u64) -> Vec<Self> {
        let layout = self.layout();
        let is_divisible = layout.extents.len() > 1 || self.header.plain_extent(layout).is_some();
        let whole = match self.view.contiguous() {
            Some(whole) if is_divisible && self.info.size > size => whole,
            _ => return vec![self],
        };
        let piece = |range: Range<u64>| {
            let size = length(&range);
            let info = TensorInfo { name: self.info.name.clone(), dtype: Dtype::U8, shape: vec![size], size };
            Self { id: self.id, header: self.header.clone(), info, view: View::bytes(range) }
        };
        whole.clone().step_by(size as usize).map(|start| piece(start..whole.end.min(start + size))).collect()
    }

    /// How the file keeps the tensor.
    pub fn layout(&self) -> &TensorLayout {
        &self.header.tensors[self.id.tensor]
    }

    /// Where the file has the result's bytes just as they will lie in memory, if it does.
    pub fn range_in_file(&self) -> Option<Range<u64>> {
        self.header.locate(self.layout(), &self.view)
    }
}

/// Groups `positions` by the number of the shard that their requests read.
pub(super) fn by_shard(
    requests: &[TensorRequest],
    positions: impl Iterator<Item = usize>,
) -> BTreeMap<usize, Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for position in positions {
        groups.entry(requests[position].id.shard).or_default().push(position);
    }
    groups
}

/// Whether the requests at `positions`, which all read one shard, ask for every byte of every tensor in it.
pub(super) fn wants_whole_shard(requests: &[TensorRequest], positions: &[usize]) -> bool {
    let tensors = &requests[positions[0]].header.tensors;
    let wanted: u64 = positions.iter().map(|position| requests[*position].info.size).sum();
    positions.len() >= tensors.len() && wanted == tensors.iter().map(|layout| layout.info.size).sum::<u64>()
}
