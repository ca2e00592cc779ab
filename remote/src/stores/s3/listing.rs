//! One page of a ListObjectsV2 reply.

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::reply::strong_tag;
use crate::stores::bucket::{Page, name_in};
use crate::{ObjectInfo, Published, Version};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listing {
    is_truncated: bool,
    #[serde(default)]
    contents: Vec<Item>,
    #[serde(default)]
    common_prefixes: Vec<Prefix>,
    encoding_type: Option<String>,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Item {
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

/// What the page has directly in `folder`.
pub(super) fn parse(body: &[u8], folder: &str) -> Result<Page, String> {
    let listing: Listing = quick_xml::de::from_reader(body).map_err(|error| error.to_string())?;
    let next = listing.next_continuation_token.filter(|token| listing.is_truncated && !token.is_empty());
    if listing.is_truncated && next.is_none() {
        return Err("it is cut short, with no way to continue".into());
    }
    let encoded = listing.encoding_type.is_some();
    let decode = |key: &str| match encoded {
        true => percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned(),
        false => key.into(),
    };
    let file = |item: Item| {
        let version = match item.e_tag.as_deref().and_then(strong_tag) {
            Some(tag) => Version::ListedEtag(tag.into()),
            None => Version::unpinned(item.last_modified.as_deref().unwrap_or_default()),
        };
        let modified = item.last_modified.and_then(|text| humantime::parse_rfc3339(&text).ok());
        let info = ObjectInfo::new(name_in(folder, &decode(&item.key))?, item.size, version, modified);
        Some(ObjectInfo { checksum: Published::OnRequest, ..info })
    };
    let subfolder = |item: &Prefix| name_in(folder, decode(&item.prefix).strip_suffix('/')?);
    let folders = listing.common_prefixes.iter().filter_map(subfolder).collect();
    Ok(Page { files: listing.contents.into_iter().filter_map(file).collect(), folders, next })
}
