//! Reading one page of a List Blobs reply.

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::checksum::{Algorithm, Checksum};
use crate::net::reply::strong_tag;
use crate::stores::bucket::name_in;
use crate::stores::store::Page;
use crate::version::{ObjectInfo, Version};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Results {
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blobs {
    #[serde(default)]
    blob: Vec<Blob>,
    #[serde(default)]
    blob_prefix: Vec<Prefix>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: Name,
    properties: Properties,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Prefix {
    name: Name,
}

#[derive(Deserialize)]
struct Name {
    #[serde(rename = "@Encoded", default)]
    is_encoded: bool,
    #[serde(rename = "$text")]
    text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Properties {
    #[serde(rename = "Content-Length")]
    size: u64,
    etag: String,
    resource_type: Option<String>,
    #[serde(rename = "Content-MD5")]
    md5: Option<String>,
    #[serde(rename = "Last-Modified")]
    modified: Option<String>,
}

impl Name {
    fn decode(self) -> String {
        if self.is_encoded { percent_decode_str(&self.text).decode_utf8_lossy().into() } else { self.text }
    }
}

/// Reads what the page in `body` has directly in `folder`.
pub(super) fn parse(body: &[u8], folder: &str) -> Result<Page, String> {
    let Results { blobs, next_marker } = quick_xml::de::from_reader(body).map_err(|error| error.to_string())?;
    let file = |Blob { name, properties }| {
        let version = strong_tag(&properties.etag)
            .map_or_else(|| Version::unidentified(""), |tag| Version::ListedEtag(tag.into()));
        let name =
            name_in(folder, &name.decode()).filter(|_| properties.resource_type.as_deref() != Some("directory"))?;
        let modified = properties.modified.and_then(|text| httpdate::parse_http_date(&text).ok());
        let checksum = properties.md5.and_then(|text| Checksum::from_base64(Algorithm::Md5, &text));
        Some(ObjectInfo { checksum: checksum.into(), ..ObjectInfo::new(name, properties.size, version, modified) })
    };
    let subfolder = |Prefix { name }| name_in(folder, name.decode().strip_suffix('/')?);
    Ok(Page {
        files: blobs.blob.into_iter().filter_map(file).collect(),
        folders: blobs.blob_prefix.into_iter().filter_map(subfolder).collect(),
        next: next_marker.filter(|marker| !marker.is_empty()),
    })
}
