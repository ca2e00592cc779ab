//! Reading one page of a ListObjectsV2 reply.

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::checksum::Published;
use crate::net::reply::strong_tag;
use crate::stores::bucket::name_in;
use crate::stores::store::Page;
use crate::version::{ObjectInfo, Version};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListBucketResult {
    is_truncated: bool,
    #[serde(default)]
    contents: Vec<ListedObject>,
    #[serde(default)]
    common_prefixes: Vec<Prefix>,
    encoding_type: Option<String>,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedObject {
    key: String,
    size: u64,
    e_tag: Option<String>,
    last_modified: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Prefix {
    prefix: String,
}

/// Reads what the page in `body` has directly in `folder`.
pub(super) fn parse(body: &[u8], folder: &str) -> Result<Page, String> {
    let listing: ListBucketResult = quick_xml::de::from_reader(body).map_err(|error| error.to_string())?;
    let next = listing.next_continuation_token.filter(|token| listing.is_truncated && !token.is_empty());
    if listing.is_truncated && next.is_none() {
        return Err("it is cut short, with no way to continue".into());
    }
    let are_keys_encoded = listing.encoding_type.is_some();
    let decode = |key: &str| {
        if are_keys_encoded {
            percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned()
        } else {
            key.into()
        }
    };
    let file = |item: ListedObject| {
        let version = match item.e_tag.as_deref().and_then(strong_tag) {
            Some(tag) => Version::ListedEtag(tag.into()),
            None => Version::unidentified(item.last_modified.as_deref().unwrap_or_default()),
        };
        let modified = item.last_modified.and_then(|text| humantime::parse_rfc3339(&text).ok());
        let info = ObjectInfo::new(name_in(folder, &decode(&item.key))?, item.size, version, modified);
        Some(ObjectInfo { checksum: Published::OnRequest, ..info })
    };
    let subfolder = |item: &Prefix| name_in(folder, decode(&item.prefix).strip_suffix('/')?);
    let folders = listing.common_prefixes.iter().filter_map(subfolder).collect();
    Ok(Page { files: listing.contents.into_iter().filter_map(file).collect(), folders, next })
}
