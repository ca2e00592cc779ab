//! Uploads to Azure. Blocks are staged under a blob's name, and committing a list of them makes the blob.
//!
//! A block's id holds its number and its MD5, so the blocks that an earlier push left are known by their content. There
//! is nothing to begin or to abort: Azure drops staged blocks at the blob's next commit, or after a week.
//!
//! All blocks of one blob must have ids of one length. So where another tool has written or staged blocks, an upload
//! takes over the length of their ids.

use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use http::{HeaderMap, Method};
use serde::Deserialize;

use super::folder::{BucketFolder, BucketRequest};
use super::types::{Part, Upload};
use crate::error::{Result, Retry};
use crate::net::address::encode;
use crate::net::payload::Payload;
use crate::net::reply::etag;
use crate::net::request::headers;

/// The ETag of an empty part, which is never sent. Azure refuses an empty block, and an empty blob needs none.
const EMPTY: &str = "\"\"";
/// The length of the usual id: five digits, a dash, and an MD5 in hexadecimal.
const USUAL_ID_LENGTH: usize = 38;
/// The lengths that an id can have. It needs two bytes for its number and some for its MD5, and Azure allows 64.
const ID_LENGTHS: RangeInclusive<usize> = 4..=64;

/// The reply to Get Block List.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct BlockList {
    committed_blocks: Option<Blocks>,
    uncommitted_blocks: Option<Blocks>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Blocks {
    block: Vec<Block>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Block {
    /// The block's id.
    name: String,
}

/// The id of `part`, of the usual length unless another is given. An id of another length is binary: the number, and
/// then the MD5, cut short or filled up with zeros.
fn block_id(part: &Part, length: Option<usize>) -> String {
    let md5 = part.etag.trim_matches('"');
    let Some(length) = length else { return BASE64.encode(format!("{:05}-{md5}", part.number)) };
    let mut id = (part.number as u16).to_be_bytes().to_vec();
    id.extend(hex::decode(md5).unwrap_or_default());
    id.resize(length.clamp(*ID_LENGTHS.start(), *ID_LENGTHS.end()), 0);
    BASE64.encode(id)
}

/// The part that has the block `id`. `None` for a block that another tool has staged, or an id with no whole MD5.
fn parse_block_id(id: &str, length: Option<usize>) -> Option<Part> {
    let bytes = BASE64.decode(id).ok()?;
    let (number, md5) = if length.is_some() {
        let (number, rest) = bytes.split_first_chunk()?;
        (u16::from_be_bytes(*number).into(), hex::encode(rest.get(..16)?))
    } else {
        let (number, md5) = str::from_utf8(&bytes).ok()?.split_once('-')?;
        (number.parse().ok()?, md5.to_owned())
    };
    Some(Part { number, etag: format!("\"{md5}\"") }).filter(|part| block_id(part, length) == id)
}

/// The length of the ids of the blocks that the blob `name` has, unless that is the usual one.
pub(super) async fn foreign_id_length(folder: &BucketFolder, name: &str) -> Result<Option<usize>> {
    let list = fetch_block_list(folder, name, "all").await?.unwrap_or_default();
    let mut blocks = list.uncommitted_blocks.into_iter().chain(list.committed_blocks).flat_map(|blocks| blocks.block);
    let length = blocks.next().and_then(|block| BASE64.decode(block.name).ok()).map(|id| id.len());
    Ok(length.filter(|length| *length != USUAL_ID_LENGTH && ID_LENGTHS.contains(length)))
}

/// The blocks of this `kind` that the blob `name` has. `None` if there is no such blob, or the store will not say.
async fn fetch_block_list(folder: &BucketFolder, name: &str, kind: &str) -> Result<Option<BlockList>> {
    let query = format!("comp=blocklist&blocklisttype={kind}");
    match folder.send(BucketRequest::new(name, &query)).await {
        Err(error) if error.retry == Retry::Never => Ok(None),
        reply => folder.parse(name, &reply?).map(Some),
    }
}

/// Stages `payload` as a block, or has the store copy what the headers in `source` name. `None` if the source has
/// changed.
pub(super) async fn put(
    folder: &BucketFolder,
    upload: &Upload,
    number: usize,
    payload: Payload,
    source: Option<HeaderMap>,
) -> Result<Option<Part>> {
    let tag = match &source {
        None if payload.len() == 0 => return Ok(Some(Part { number, etag: EMPTY.into() })),
        None => hex::encode(&payload.hash),
        // The MD5 of a copy is not known, but all ids of a blob must have the same length.
        Some(_) => format!("{:032x}", fastrand::u128(..)),
    };
    let part = Part { number, etag: format!("\"{tag}\"") };
    let query = format!("comp=block&blockid={}", encode(&block_id(&part, upload.block_id_length)));
    let request = BucketRequest {
        is_slow: source.is_some(),
        headers: source.unwrap_or_default(),
        write: Some((Method::PUT, payload)),
        ..BucketRequest::new(&upload.name, &query)
    };
    let reply = folder.send(request).await?;
    Ok((reply.status < 300).then_some(part))
}

/// Makes the blob from `parts`, and returns its ETag.
pub(super) async fn commit(folder: &BucketFolder, upload: &Upload, parts: &[Part]) -> Result<String> {
    let staged = parts.iter().filter(|part| part.etag != EMPTY);
    let list: String =
        staged.map(|part| format!("<Latest>{}</Latest>", block_id(part, upload.block_id_length))).collect();
    let body = format!(r#"<?xml version="1.0" encoding="utf-8"?><BlockList>{list}</BlockList>"#);
    let request = BucketRequest {
        headers: headers([(folder.token_header(), Some(upload.token.clone()))]),
        write: folder.write(Method::PUT, body),
        is_slow: true,
        ..BucketRequest::new(&upload.name, "comp=blocklist")
    };
    let reply = folder.send(request).await?;
    match etag(&reply.headers) {
        Some(etag) if reply.status < 300 => Ok(etag.into()),
        _ => Err(folder.bad_reply(&upload.name)),
    }
}

/// The blocks that are staged for the blob of `upload`. `None` if the store will not say.
pub(super) async fn list_staged(folder: &BucketFolder, upload: &Upload) -> Result<Option<Vec<Part>>> {
    let Some(list) = fetch_block_list(folder, &upload.name, "uncommitted").await? else { return Ok(None) };
    let staged = list.uncommitted_blocks.unwrap_or_default().block;
    Ok(Some(staged.iter().filter_map(|block| parse_block_id(&block.name, upload.block_id_length)).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_has_the_length_that_is_asked_for_and_names_its_part_if_the_md5_fits() {
        let part = Part { number: 10_000, etag: format!("\"{}\"", "c3".repeat(16)) };
        for length in ID_LENGTHS.map(Some).chain([None]) {
            let id = block_id(&part, length);
            let bytes = BASE64.decode(&id).unwrap().len();
            assert_eq!(bytes, length.unwrap_or(USUAL_ID_LENGTH));
            let parsed = parse_block_id(&id, length).map(|part| (part.number, part.etag));
            assert_eq!(parsed, (bytes >= 18).then(|| (part.number, part.etag.clone())));
        }
        assert!(parse_block_id(&BASE64.encode("8e1c0c1e-6f6b-4b0e-9d53-0123456789ab"), Some(36)).is_none());
    }
}
