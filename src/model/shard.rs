//! One weight file of an open model.

use std::ops::Range;
use std::sync::Arc;

use crate::TensorInfo;
use crate::file::SourceFile;
use crate::format::Header;

/// A tensor, by the number of its shard in the model and its own number in that shard's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TensorId {
    pub shard: usize,
    pub tensor: usize,
}

pub(crate) struct Shard {
    pub file: Arc<SourceFile>,
    pub header: Arc<Header>,
    /// What starts the names of its tensors: in a pipeline, its component's folder with the slash. Usually empty.
    pub prefix: String,
    /// Whether it is trusted by its own MEGA signature, so that all its payload must be hashed before any is returned.
    pub has_required_signature: bool,
    /// The tensors under those longer names. Empty if there is no prefix.
    renamed: Vec<TensorInfo>,
}

impl Shard {
    pub(super) fn new(file: Arc<SourceFile>, header: Arc<Header>, prefix: &str) -> Self {
        let mut renamed = Vec::new();
        if !prefix.is_empty() {
            for layout in &header.tensors {
                renamed.push(TensorInfo { name: format!("{prefix}{}", layout.info.name), ..layout.info.clone() });
            }
        }
        Self { file, header, prefix: prefix.into(), has_required_signature: false, renamed }
    }

    pub(super) fn with_required_signature(self) -> Self {
        Self { has_required_signature: true, ..self }
    }

    /// The shard's tensor number `tensor`, under the name that it has in the model.
    pub fn info(&self, tensor: usize) -> &TensorInfo {
        self.renamed.get(tensor).unwrap_or(&self.header.tensors[tensor].info)
    }

    pub fn infos(&self) -> impl Iterator<Item = &TensorInfo> {
        (0..self.header.tensors.len()).map(|tensor| self.info(tensor))
    }

    /// The ranges of the file that a read of all of the tensor number `tensor` needs.
    pub fn ranges_of(&self, tensor: usize) -> Vec<Range<u64>> {
        let header = &self.header;
        let layout = &header.tensors[tensor];
        let spans = layout.view().spans();
        match header.plain_extent(layout) {
            Some(extent) => {
                let start = extent.range.start;
                spans.iter().map(|span| start + span.start..start + span.end).collect()
            }
            None => header
                .extents_holding(layout, &spans)
                .iter()
                .map(|extent| header.extents[*extent].range.clone())
                .collect(),
        }
    }
}
