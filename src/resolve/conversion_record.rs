//! What a conversion into its source's own folder records of that source, so that a load can tell if it is outdated.
//!
//! The record is text in the result's metadata: in its index, or in the header of a single safetensors file. So it goes
//! wherever the result is copied, is replaced along with it, and costs a load no request. `docs/formats.md` describes
//! it; its serialised form is fixed.

use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use md5::Md5;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::Result;
use crate::file::SourceFile;
use crate::format::manifest::{Hash, Sha};
use crate::transfer::scan;

const KEY: &str = "mega.converted_from";
const VERSION: u32 = 1;
/// The size of the parts that boto3 and the AWS CLI upload, and of the smallest file that they upload in parts.
const AWS_PART: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct ConversionRecord {
    version: u32,
    /// The files that were read.
    pub sources: Vec<ConvertedFrom>,
    /// The names of the other weight files and indexes that lay in the folder.
    pub others: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ConvertedFrom {
    /// The path below the folder of the record.
    pub name: String,
    pub size: u64,
    /// As [`modified`] gives it.
    pub modified: Option<String>,
    #[serde(flatten)]
    pub hashes: Hashes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Hashes {
    pub sha256: Sha,
    /// Of the first block, in which most changes show.
    pub start_sha256: Option<Sha>,
    /// The ETag that S3 gives these bytes, if boto3 or the AWS CLI uploads them with its defaults.
    pub etag: String,
}

impl ConversionRecord {
    pub fn new(sources: Vec<ConvertedFrom>, others: Vec<String>) -> Self {
        Self { version: VERSION, sources, others }
    }

    pub fn write(&self, metadata: &mut Map<String, Value>) {
        let text = serde_json::to_string(self).expect("a record is plain data");
        metadata.insert(KEY.into(), text.into());
    }

    /// The record in `metadata`, if it has one of a version that this build knows.
    pub fn read(metadata: &Map<String, Value>) -> Option<Self> {
        let record: Self = serde_json::from_str(metadata.get(KEY)?.as_str()?).ok()?;
        let has_safe_names = record.sources.iter().all(|source| mega_cache::is_safe_name(&source.name));
        (record.version == VERSION && has_safe_names).then_some(record)
    }
}

/// When a local file was last written, in seconds since 1970 with nine decimals.
pub(crate) fn modified(path: &Path) -> Option<String> {
    let time = path.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(format!("{}.{:09}", time.as_secs(), time.subsec_nanos()))
}

/// Reads all of `file` at its source, and computes its SHA-256. This counts towards progress.
pub(crate) async fn sha256(file: &Arc<SourceFile>) -> Result<Sha> {
    file.context.reporter.add_total(file.size);
    let whole = scan(file, true, Sha256::new(), |whole, block| whole.update(&block.bytes)).await?;
    Ok(Hash(whole.finalize().into()))
}

#[derive(Default)]
struct Hasher {
    whole: Sha256,
    start: Option<Sha>,
    /// The MD5 of each part of [`AWS_PART`] bytes.
    parts: Vec<Md5>,
}

/// Reads all of `file` at its source, and computes all the hashes that a record has. This counts towards progress.
pub(crate) async fn hashes(file: &Arc<SourceFile>) -> Result<Hashes> {
    file.context.reporter.add_total(file.size);
    let hasher = scan(file, true, Hasher::default(), |hasher, block| {
        hasher.whole.update(&block.bytes);
        hasher.start.get_or_insert(block.sha256);
        // A part is a whole number of blocks.
        if block.range.start.is_multiple_of(AWS_PART) {
            hasher.parts.push(Md5::new());
        }
        hasher.parts.last_mut().expect("the first block starts a part").update(&block.bytes);
    })
    .await?;
    let count = hasher.parts.len();
    let digests: Vec<u8> = hasher.parts.into_iter().flat_map(|part| part.finalize()).collect();
    let etag = if file.size < AWS_PART {
        hex::encode(digests)
    } else {
        format!("{}-{count}", hex::encode(Md5::digest(digests)))
    };
    Ok(Hashes { sha256: Hash(hasher.whole.finalize().into()), start_sha256: hasher.start, etag })
}
