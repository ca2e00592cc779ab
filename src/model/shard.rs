//! One weight file of an open model.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::BLOCK_SIZE;

use super::checks::Checks;
use crate::base::ranges::length;
use crate::format::{Header, TensorLayout, layout};
use crate::memory::target::Target;
use crate::memory::upload::Uplink;
use crate::transfer::{Plan, SourceFile, read_header, read_range};
use crate::{Result, TensorInfo};

/// The header of `file`, if its name is that of a weight file.
pub(crate) async fn header_of(file: &Arc<SourceFile>) -> Result<Option<Arc<Header>>> {
    if layout::is_weight_file(&file.name) { read_header(file.clone()).await.map(Some) } else { Ok(None) }
}

/// Whether the name or the first bytes of the weight file `file` show its format. Other data can look like a cut header.
pub(crate) async fn claims_to_be_weights(file: &Arc<SourceFile>) -> Result<bool> {
    const SIGNATURES: [&[u8]; 3] = [b"PK\x03\x04", b"\x80\x02\x8a\x0a", b"GGUF"];
    if layout::names_its_format(&file.name) {
        return Ok(true);
    }
    if file.size < 4 {
        return Ok(false);
    }
    let start =
        if file.is_on_disk() { read_range(file, 0..4).await?.0.to_vec() } else { file.read_at_source(0..4).await? };
    Ok(SIGNATURES.contains(&&*start))
}

pub(super) struct Shard {
    pub file: Arc<SourceFile>,
    pub header: Arc<Header>,
    /// Its component's folder in a pipeline, with the slash. It starts the names of its tensors.
    pub prefix: String,
    /// The tensors under those names, if there is a prefix.
    renamed: Vec<TensorInfo>,
    pub checks: Checks,
}

impl Shard {
    pub fn new(file: Arc<SourceFile>, header: Arc<Header>, prefix: &str) -> Self {
        let rename =
            |stored: &TensorLayout| TensorInfo { name: format!("{prefix}{}", stored.info.name), ..stored.info.clone() };
        let renamed = header.tensors.iter().filter(|_| !prefix.is_empty()).map(rename).collect();
        Self { checks: Checks::new(&header), file, header, prefix: prefix.into(), renamed }
    }

    pub fn info(&self, tensor: usize) -> &TensorInfo {
        self.renamed.get(tensor).unwrap_or(&self.header.tensors[tensor].info)
    }

    pub fn infos(&self) -> impl Iterator<Item = &TensorInfo> {
        (0..self.header.tensors.len()).map(|tensor| self.info(tensor))
    }

    /// The ranges of the file that a read of all of `stored` takes.
    pub fn ranges_of(&self, stored: &TensorLayout) -> Vec<Range<u64>> {
        let (header, spans) = (&self.header, stored.view().spans());
        match header.plain(stored).map(|extent| extent.range.start) {
            Some(start) => spans.iter().map(|span| start + span.start..start + span.end).collect(),
            None => header.touched(stored, &spans).iter().map(|at| header.extents[*at].range.clone()).collect(),
        }
    }

    /// Fills `targets`, which are apart. A header or a footer that has blocks to itself comes along with the tensor next
    /// to it, so that reading all tensors leaves the file whole in the cache.
    pub fn plan(&self, mut targets: Vec<Target>, uplink: Option<Arc<Uplink>>) -> Plan {
        targets.retain(|target| target.window.len() > 0);
        targets.sort_by_key(|target| target.offset);
        let (data, is_small) = (&self.header.data, |edge: &Range<u64>| length(edge) <= self.header.len + BLOCK_SIZE);
        let before = targets.first().filter(|first| first.offset == data.start).map(|_| 0..data.start);
        let after = targets.last().filter(|last| last.end() == data.end).map(|_| data.end..self.file.size);
        let mut plan = Plan::into_memory(&self.file, targets, uplink);
        before.into_iter().chain(after).filter(is_small).for_each(|edge| plan.keep(edge));
        plan
    }
}
