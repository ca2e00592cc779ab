//! The signed statement inside `model.sig`, which lists the files of a folder with their hashes.
//!
//! Its `ignore_paths` are not read. They name files that are not signed, and mega refuses those like any other.

use std::collections::BTreeMap;

use mega_cache::is_safe_name;
use serde::Deserialize;

use super::bundle::{describe_json_error, malformed};
use super::digest::{FileDigest, HashType};
use crate::{Error, ErrorKind, Result};

const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";
const PREDICATE_TYPE: &str = "https://model_signing/signature/v1.0";

/// The fields that every in-toto statement has, whatever it states.
#[derive(Deserialize)]
struct Preamble {
    #[serde(rename = "_type")]
    statement_type: String,
    #[serde(rename = "predicateType")]
    predicate_type: String,
}

#[derive(Deserialize)]
struct Statement {
    subject: [Subject; 1],
    predicate: Predicate,
}

#[derive(Deserialize)]
struct Subject {
    /// The name of the folder or the file that was signed.
    #[serde(default)]
    name: String,
}

#[derive(Deserialize)]
struct Predicate {
    serialization: Serialization,
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Serialization {
    method: String,
    hash_type: String,
}

/// The hash of a file, or of a part of one. A part is named `PATH:START:END`.
#[derive(Deserialize)]
struct Resource {
    name: String,
    digest: String,
}

/// The files that a signature covers, by their paths.
#[derive(Debug)]
pub(crate) struct SignedFiles(BTreeMap<String, FileDigest>);

impl SignedFiles {
    /// Parses the statement `payload`, of the signature that messages call `label`.
    pub fn parse(payload: &[u8], label: &str) -> Result<Self> {
        let not_json = |error| malformed(label, describe_json_error(&error));
        let unsupported = |what: String| {
            let hint = "sign the model again with the defaults of `model_signing`, version 1.0 or later";
            Error::new(ErrorKind::Unsupported, format!("`{label}` {what}, which mega does not know"), hint)
        };
        let Preamble { statement_type, predicate_type } = serde_json::from_slice(payload).map_err(not_json)?;
        if statement_type != STATEMENT_TYPE || predicate_type != PREDICATE_TYPE {
            return Err(unsupported(format!("is a statement of the type `{predicate_type}`")));
        }
        let Statement { subject: [subject], predicate } = serde_json::from_slice(payload).map_err(not_json)?;
        let Serialization { method, hash_type } = predicate.serialization;
        let Some(hash_type) = HashType::ALL.into_iter().find(|known| known.name() == hash_type) else {
            return Err(unsupported(format!("uses the hash `{hash_type}`")));
        };
        let digests = match &*method {
            "files" => whole_files(&predicate.resources, hash_type),
            "shards" => files_in_parts(&predicate.resources, hash_type),
            _ => return Err(unsupported(format!("uses the serialization `{method}`"))),
        };
        let mut files = digests.map_err(|name| malformed(label, format_args!("its entry for `{name}` is wrong")))?;

        // When `model_signing` signs a single file, it calls that `.`.
        if let Some(digest) = files.remove(".") {
            files.insert(subject.name, digest);
        }
        // mega never opens such a name, and must not be led to.
        files.retain(|name, _| is_safe_name(name));
        Ok(Self(files))
    }

    /// Only the files in the subfolder `prefix`, by their paths from there.
    pub fn below(self, prefix: &str) -> Self {
        let shorten = |(name, digest): (String, _)| Some((name.strip_prefix(prefix)?.to_owned(), digest));
        Self(self.0.into_iter().filter_map(shorten).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, path: &str) -> Option<&FileDigest> {
        self.0.get(path)
    }

    /// The paths of all files, sorted.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The names directly in the folder `prefix`. That of a subfolder ends in a slash.
    pub fn names<'a>(&'a self, prefix: &str) -> Vec<&'a str> {
        let below = self.0.range(prefix.to_owned()..).map_while(|(path, _)| path.strip_prefix(prefix));
        let mut names: Vec<_> = below.filter_map(|path| path.split_inclusive('/').next()).collect();
        names.dedup();
        names
    }
}

fn decode_hash(resource: &Resource, hash_type: HashType) -> Option<Vec<u8>> {
    hex::decode(&resource.digest).ok().filter(|hash| hash.len() == hash_type.output_len())
}

/// The digests of `resources` that are whole files. The error is the name of one that is not valid.
fn whole_files(resources: &[Resource], hash_type: HashType) -> Result<BTreeMap<String, FileDigest>, &str> {
    let mut files = BTreeMap::new();
    for resource in resources {
        let value = decode_hash(resource, hash_type).ok_or(&*resource.name)?;
        if files.insert(resource.name.clone(), FileDigest { hash_type, part_ends: Vec::new(), value }).is_some() {
            return Err(&resource.name);
        }
    }
    Ok(files)
}

/// The digests of `resources` that are parts of files. The error is the name of one that is not valid, or that leaves a
/// gap or an overlap in its file.
fn files_in_parts(resources: &[Resource], hash_type: HashType) -> Result<BTreeMap<String, FileDigest>, &str> {
    let mut parts = Vec::new();
    for resource in resources {
        parts.push((split_part_name(&resource.name).ok_or(&*resource.name)?, resource));
    }
    parts.sort_by_key(|(place, _)| *place);

    let mut files = BTreeMap::new();
    for ((path, start, end), resource) in parts {
        let empty = || FileDigest { hash_type, part_ends: Vec::new(), value: Vec::new() };
        let digest = files.entry(path.to_owned()).or_insert_with(empty);
        if start != digest.part_ends.last().copied().unwrap_or(0) || end <= start {
            return Err(&resource.name);
        }
        digest.part_ends.push(end);
        digest.value.extend(decode_hash(resource, hash_type).ok_or(&*resource.name)?);
    }
    Ok(files)
}

/// The path, the start and the end in the name of a part. The path may have colons of its own.
fn split_part_name(name: &str) -> Option<(&str, u64, u64)> {
    let (rest, end) = name.rsplit_once(':')?;
    let (path, start) = rest.rsplit_once(':')?;
    Some((path, start.parse().ok()?, end.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(method: &str, hash_type: &str, names: &[&str]) -> Result<SignedFiles> {
        let resources: Vec<_> = names.iter().map(|name| json!({"name": name, "digest": "ab".repeat(32)})).collect();
        let statement = json!({
            "_type": STATEMENT_TYPE,
            "predicateType": PREDICATE_TYPE,
            "subject": [{"name": "llama"}],
            "predicate": {"serialization": {"method": method, "hash_type": hash_type}, "resources": resources},
        });
        SignedFiles::parse(statement.to_string().as_bytes(), "model.sig")
    }

    #[test]
    fn parts_are_put_in_the_order_of_their_offsets() {
        let files = parse("shards", "sha256", &["a:b:0:5", "a:b:10:12", "a:b:5:10"]).unwrap();
        assert_eq!(files.get("a:b").unwrap().part_ends, [5, 10, 12]);
    }

    #[test]
    fn entries_that_do_not_describe_each_byte_once_are_refused() {
        for (method, hash_type, names) in [
            ("shards", "sha256", &["a:0:5", "a:6:10"][..]),
            ("shards", "sha256", &["a:0:5", "a:0:5"]),
            ("shards", "sha256", &["a:1:5"]),
            ("shards", "sha256", &["a:0:0"]),
            ("shards", "sha256", &["a"]),
            ("files", "sha256", &["a", "a"]),
            ("files", "blake2b", &["a"]),
        ] {
            assert_eq!(parse(method, hash_type, names).unwrap_err().kind(), ErrorKind::InvalidFormat, "{names:?}");
        }
    }

    #[test]
    fn an_unknown_hash_or_serialization_is_unsupported() {
        assert_eq!(parse("files", "md5", &["a"]).unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(parse("tree", "sha256", &["a"]).unwrap_err().kind(), ErrorKind::Unsupported);
    }

    #[test]
    fn names_that_lead_out_of_the_folder_are_dropped() {
        let files = parse("files", "sha256", &["../a", "/b", "c", "d/e", "d/f"]).unwrap();
        assert_eq!(files.names(""), ["c", "d/"]);
        assert_eq!(Vec::from_iter(files.below("d/").paths()), ["e", "f"]);
    }
}
