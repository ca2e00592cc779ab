//! What a read is asked for: tensors, or parts of them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::{Model, Pick};
use crate::base::ranges::length;
use crate::format::{Codec, View};
use crate::{Cut, Dtype, Error, ErrorKind, Result, TensorInfo};

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub pick: Pick,
    /// Of the result.
    pub info: TensorInfo,
    /// Of the tensor's storage.
    pub view: View,
}

/// The requests for each shard, by their places in the list.
pub(super) type Wanted = BTreeMap<usize, Vec<usize>>;

pub(super) fn by_shard(requests: &[Request], places: impl Iterator<Item = usize>) -> Wanted {
    let mut wanted = Wanted::new();
    places.for_each(|place| wanted.entry(requests[place].pick.shard).or_default().push(place));
    wanted
}

impl Request {
    /// This as flat bytes, in pieces of `size`, if its storage can be read piecemeal.
    pub fn pieces(self, model: &Model, size: u64) -> Vec<Self> {
        let (header, stored) = (&model.shard(self.pick).header, model.stored(self.pick));
        let is_divisible = stored.extents.len() > 1 || header.plain(stored).is_some();
        let Some(all) = self.view.contiguous().filter(|_| is_divisible && self.info.size > size) else {
            return vec![self];
        };
        let piece = |range: Range<u64>| {
            let size = length(&range);
            let info = TensorInfo { name: self.info.name.clone(), dtype: Dtype::U8, shape: vec![size], size };
            Self { pick: self.pick, info, view: View::bytes(range) }
        };
        all.clone().step_by(size as usize).map(|start| piece(start..all.end.min(start + size))).collect()
    }
}

impl Model {
    /// Refuses what cannot be read, before anything is fetched.
    pub(super) fn request(&self, name: &str) -> Result<Request> {
        let pick = self.pick(name)?;
        let (shard, stored) = (self.shard(pick), self.stored(pick));
        if let Some(Codec::Unknown(format)) = shard.header.extents[stored.extents.clone()].first().map(|e| &e.codec) {
            let message =
                format!("tensor `{name}` in `{}` has the unknown storage format `{format}`", shard.file.label);
            return Err(Error::new(ErrorKind::Unsupported, message, "a later version of mega may know it"));
        }
        Ok(Request { pick, info: self.info(pick).clone(), view: stored.view() })
    }

    pub(super) fn request_all<S: AsRef<str>>(&self, names: &[S]) -> Result<Vec<Request>> {
        let mut seen = HashSet::new();
        let request = |name: &str| match self.request(name)? {
            request if seen.insert(request.pick) => Ok(request),
            _ => Err(Error::argument(format!("`{name}` is asked for twice"), "ask once")),
        };
        names.iter().map(AsRef::as_ref).map(request).collect()
    }

    pub(super) fn request_slice(&self, name: &str, cuts: &[Cut]) -> Result<Request> {
        let Request { pick, info, view } = self.request(name)?;
        let (view, shape) = view.cut(&info, cuts).map_err(|cause| {
            Error::argument(format!("tensor `{name}` cannot be sliced so: {cause}"), "`mega inspect` gives its shape")
        })?;
        Ok(Request { pick, info: TensorInfo::new(info.name, info.dtype, shape)?, view })
    }

    /// Where its file has the bytes of `request` just as they will lie in memory, if it does.
    pub(super) fn locate(&self, request: &Request) -> Option<Range<u64>> {
        self.shard(request.pick).header.locate(self.stored(request.pick), &request.view)
    }

    /// Whether `places`, which are one shard's, ask for every byte of every tensor in it.
    pub(super) fn wants_all(&self, requests: &[Request], places: &[usize]) -> bool {
        let tensors = &self.shard(requests[places[0]].pick).header.tensors;
        places.len() >= tensors.len()
            && places.iter().map(|place| requests[*place].info.size).sum::<u64>()
                == tensors.iter().map(|stored| stored.info.size).sum::<u64>()
    }
}
