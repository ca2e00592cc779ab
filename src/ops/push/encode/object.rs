//! Encodes a file, several blocks at a time on as many cores, and gives out the bytes of its patch or pack in order.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use mega_cache::{BLOCK_SIZE, Key, block_count, block_range};
use sha2::{Digest, Sha256};

use super::proposal::{Coverage, MAX_SHARE, Proposal};
use super::weights::width_at;
use crate::Result;
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::format::encoding::{Encoder, Segment, Table, xor};
use crate::format::manifest::{Encoding, Hash, Sha};
use crate::ops::push::reading::read_block;

/// The bytes of one patch or pack.
pub(crate) struct EncodedBytes<'a> {
    /// A block that is left out has an empty one.
    records: BoxStream<'a, Result<Vec<u8>>>,
    record_lengths: Vec<u64>,
    /// Numbered by `bases`.
    segments: Vec<Segment>,
    bases: Vec<Key>,
    sha256: Sha256,
    /// The table's size and hash, once it has been given out.
    table: Option<(u64, Sha)>,
}

impl<'a> EncodedBytes<'a> {
    pub fn new(proposal: &'a Proposal<'a>) -> Self {
        let file = proposal.weights.file;
        let context = &file.handle.context;
        context.reporter.add_total(file.size());
        let mut segments = Vec::new();
        if let Some((base, matching)) = &proposal.against {
            base.announce_download(&matching.changed);
            let used = matching.base_numbers();
            let renumber =
                |segment: &Segment| Segment { base: used.partition_point(|it| *it < segment.base), ..*segment };
            segments.extend(matching.segments.iter().map(renumber));
        }
        let bases = proposal.bases().map(|(key, _)| key).collect();
        // Each takes its own bytes, and then either the base's or its record.
        let at_once = (context.budget / 4 / (2 * BLOCK_SIZE)).max(1) as usize;
        let records = stream::iter(0..block_count(file.size())).map(|block| record(proposal, block)).buffered(at_once);
        Self {
            records: records.boxed(),
            record_lengths: Vec::new(),
            segments,
            bases,
            sha256: Sha256::new(),
            table: None,
        }
    }

    /// Its next bytes, or `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if self.table.is_some() {
            return Ok(None);
        }
        let bytes = if let Some(record) = self.records.next().await.transpose()? {
            self.record_lengths.push(record.len() as u64);
            record
        } else {
            let table = Table::encode(self.record_lengths.clone(), std::mem::take(&mut self.segments));
            self.table = Some((table.len() as u64, Sha::of(&table)));
            table
        };
        self.sha256.update(&bytes);
        Ok(Some(bytes))
    }

    /// What a manifest says of it, once all its bytes have been written to `path`.
    pub fn describe(self, path: String, etag: Option<String>) -> Encoding {
        let (table_size, table_sha256) = self.table.expect("all bytes have been taken");
        let table_offset = self.record_lengths.iter().sum();
        Encoding {
            path,
            size: table_offset + table_size,
            etag,
            sha256: Hash(self.sha256.finalize().into()),
            table_offset,
            table_sha256,
            bases: self.bases,
            partial: self.record_lengths.contains(&0),
        }
    }
}

/// The record of `block`. It is empty if the block is left out.
async fn record(proposal: &Proposal<'_>, block: usize) -> Result<Vec<u8>> {
    let file = proposal.weights.file;
    let range = block_range(file.size(), block);
    let len = length(&range);
    let mut same = Vec::new();
    let mut base_parts = Vec::new();
    if let Some((base, matching)) = &proposal.against {
        same.extend(Segment::within(&matching.same, range.clone()));
        let changed: Vec<_> = Segment::within(&matching.changed, range.clone()).collect();
        let Some(parts) = base.blocks_for(&changed).await? else {
            file.handle.context.reporter.add_done(len);
            return Ok(Vec::new());
        };
        base_parts = parts;
    }
    let is_all_same = same.iter().map(|segment| segment.len).sum::<u64>() == len;
    let mut bytes = if is_all_same { vec![0; len as usize] } else { read_block(file, block).await? };

    let widths = proposal.weights.widths.clone();
    let encode = move || {
        for segment in same.iter().filter(|_| !is_all_same) {
            bytes[(segment.offset - range.start) as usize..][..segment.len as usize].fill(0);
        }
        for part in base_parts {
            xor(&mut bytes[(part.offset - range.start) as usize..][..part.from.len()], &part.block[part.from]);
        }
        Encoder::new().record(&bytes, |offset| width_at(&widths, range.start + offset as u64))
    };
    let record = blocking(encode).await;
    file.handle.context.reporter.add_done(len);
    let pays = (record.len() as f64) <= MAX_SHARE * len as f64;
    Ok(if pays || proposal.coverage == Coverage::EveryBlock { record } else { Vec::new() })
}
