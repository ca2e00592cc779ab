//! Uploads to Azure. Blocks are staged under a blob's name, and committing a list of them makes the blob.
//!
//! A block's id holds its number and its MD5, so the blocks that an earlier push left are known by their content. There
//! is nothing to begin or to abort: Azure drops staged blocks at the blob's next commit, or after a week.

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

/// The reply to Get Block List.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct BlockList {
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

fn block_id(part: &Part) -> String {
    BASE64.encode(format!("{:05}-{}", part.number, part.etag.trim_matches('"')))
}

/// The part that has the block `id`. `None` for a block that another tool has staged.
fn parse_block_id(id: &str) -> Option<Part> {
    let id = String::from_utf8(BASE64.decode(id).ok()?).ok()?;
    let (number, md5) = id.split_once('-')?;
    Some(Part { number: number.parse().ok()?, etag: format!("\"{md5}\"") })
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
    let query = format!("comp=block&blockid={}", encode(&block_id(&part)));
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
    let list: String = staged.map(|part| format!("<Latest>{}</Latest>", block_id(part))).collect();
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
    let request = BucketRequest::new(&upload.name, "comp=blocklist&blocklisttype=uncommitted");
    let list: BlockList = match folder.send(request).await {
        Err(error) if error.retry == Retry::Never => return Ok(None),
        reply => folder.parse(&upload.name, &reply?)?,
    };
    let staged = list.uncommitted_blocks.unwrap_or_default().block;
    Ok(Some(staged.iter().filter_map(|block| parse_block_id(&block.name)).collect()))
}
