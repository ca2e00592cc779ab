//! What an `s3://` URL names: a bucket of some kind or an access point, a key, and perhaps a version of it.

use percent_encoding::percent_decode_str;

use crate::error::{Error, ErrorKind, Result};
use crate::net::address::{encode, encode_path};
use crate::stores::bucket;

/// The part of a URL that comes before the key.
#[derive(Debug, PartialEq)]
pub(super) struct BucketName {
    /// As it was typed.
    pub text: String,
    pub kind: BucketKind,
}

#[derive(Debug, PartialEq)]
pub(super) enum BucketKind {
    /// An ordinary bucket, or the alias of an access point to one.
    General,
    /// A bucket of S3 Express, or an access point to one. Its name holds the id of its zone.
    Directory { zone: String },
    /// An access point that is named by its ARN.
    AccessPoint { name: String, account: String, region: String },
}

/// One version of one object, as a URL with `?versionId=` names it.
#[derive(Debug, PartialEq)]
pub(super) struct ObjectVersion {
    pub key: String,
    pub id: String,
}

impl BucketName {
    /// The bucket and the key in `text`, which is a URL without its `s3://`.
    pub fn split(text: &str) -> Result<(Self, &str)> {
        if text.starts_with("arn:") {
            return split_arn(text);
        }
        let (name, key) = bucket::split("s3", text)?;
        let with_zone = name.strip_suffix("--x-s3").or(name.strip_suffix("--xa-s3"));
        let kind = match with_zone.map(|rest| rest.rsplit_once("--")) {
            None => BucketKind::General,
            Some(Some((_, zone))) if is_host_label(name) && is_host_label(zone) => {
                BucketKind::Directory { zone: zone.into() }
            }
            Some(_) => {
                let message = format!("`{name}` is not a valid name for a directory bucket");
                return Err(Error::argument(message, "write it like s3://models--usw2-az1--x-s3/folder/"));
            }
        };
        Ok((Self { text: name.into(), kind }, key))
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, BucketKind::Directory { .. })
    }

    /// The value of `x-amz-copy-source` that names the object `key`.
    pub fn copy_source(&self, key: &str) -> String {
        match &self.kind {
            BucketKind::AccessPoint { name, .. } => {
                let service = &self.text[..self.text.len() - name.len() - 1];
                encode_path(&format!("{service}/{name}/object/{key}"))
            }
            _ => format!("/{}/{}", self.text, encode_path(key)),
        }
    }
}

/// Splits `arn:PARTITION:s3:REGION:ACCOUNT:accesspoint/NAME/KEY`. A colon may stand for the first slash.
fn split_arn(text: &str) -> Result<(BucketName, &str)> {
    let hint = "write it like s3://arn:aws:s3:us-west-2:123456789012:accesspoint/name/folder/";
    let invalid = || Error::argument("the s3:// URL has an ARN that is not an access point's", hint);
    let [_, partition, service, region, account, resource] = text.splitn(6, ':').collect::<Vec<_>>()[..] else {
        return Err(invalid());
    };
    let unsupported = |what: &str| {
        let hint = "name the bucket behind it, or an access point in one region";
        Err(Error::new(ErrorKind::Unsupported, format!("{what} are not supported"), hint))
    };
    let rest = resource.strip_prefix("accesspoint").and_then(|rest| rest.strip_prefix(['/', ':']));
    let rest = match (service, rest) {
        ("s3-outposts" | "s3-object-lambda", _) => return unsupported("the ARNs of Outposts and Object Lambda"),
        // They need another kind of signature, SigV4A.
        ("s3", Some(_)) if region.is_empty() => return unsupported("Multi-Region Access Points"),
        ("s3", Some(rest)) => rest,
        _ => return Err(invalid()),
    };
    let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
    if ![partition, region, account, name].into_iter().all(is_host_label) {
        return Err(invalid());
    }
    let kind = BucketKind::AccessPoint { name: name.into(), account: account.into(), region: region.into() };
    Ok((BucketName { text: text[..text.len() - rest.len() + name.len()].into(), kind }, key))
}

/// Whether `text` can stand between two dots of a host name.
pub(super) fn is_host_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-')
        && text.trim_matches('-') == text
}

impl ObjectVersion {
    /// The version that `key` names, if it ends in `?versionId=ID`.
    pub fn parse(key: &str) -> Result<Option<Self>> {
        let Some((key, id)) = key.rsplit_once("?versionId=") else { return Ok(None) };
        let hint = "write it like s3://bucket/model.safetensors?versionId=ID";
        if key.is_empty() || key.ends_with('/') {
            return Err(Error::argument("a versionId belongs to one object, and not to a folder", hint));
        }
        let id = percent_decode_str(id).decode_utf8_lossy();
        if id.is_empty() || !id.bytes().all(|c| c.is_ascii_graphic() && c != b'&') {
            return Err(Error::argument("the s3:// URL has no valid versionId at its end", hint));
        }
        Ok(Some(Self { key: key.into(), id: id.into() }))
    }

    /// The parameter of a query that asks for this version.
    pub fn parameter(&self) -> String {
        format!("versionId={}", encode(&self.id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_access_point_is_split_from_its_key_in_both_spellings() {
        for arn in ["arn:aws:s3:r-1:12:accesspoint/ap", "arn:aws:s3:r-1:12:accesspoint:ap"] {
            let text = format!("{arn}/a:b/c d");
            let (name, key) = BucketName::split(&text).unwrap();
            assert_eq!((&*name.text, key), (arn, "a:b/c d"));
            assert_eq!(name.copy_source(key), "arn%3Aaws%3As3%3Ar-1%3A12%3Aaccesspoint/ap/object/a%3Ab/c%20d");
        }
    }

    #[test]
    fn no_part_of_a_name_can_lead_to_another_host() {
        for bad in ["arn:aws:s3:a.example#:1:accesspoint/p", "arn:aws:s3:r:1:accesspoint/a.b", "a.b--z--x-s3", "arn:"] {
            assert_eq!(BucketName::split(bad).unwrap_err().kind, ErrorKind::InvalidArgument, "{bad}");
        }
    }
}
