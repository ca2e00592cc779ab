//! The JSON with which a registry describes an image: a manifest, which lists layers, or an index of manifests.
//!
//! These are OCI's manifests. They have nothing to do with `mega.manifest.json`, which is one of the layers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::address::sha256_of;
use crate::printable::printable;

pub(crate) const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// The kinds of manifest that are read, for an `Accept` header.
pub(super) const ACCEPTED: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";
/// The most bytes in a manifest. Registries need take no more.
pub(crate) const LARGEST_MANIFEST: usize = 4 << 20;

/// A pointer to a blob or to a manifest.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: String,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotations: Option<BTreeMap<String, String>>,
    #[serde(default, skip_serializing)]
    pub platform: Option<Platform>,
}

#[derive(Deserialize)]
pub(crate) struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
}

impl Descriptor {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The digits of its digest, or what is wrong with that.
    pub fn sha256(&self) -> Result<&str, String> {
        sha256_of(&self.digest).ok_or_else(|| format!("has the digest {}, which is no SHA-256", quoted(&self.digest)))
    }
}

/// Text from a registry, safe to show.
pub(crate) fn quoted(text: &str) -> String {
    format!("`{}`", printable(&text.chars().take(200).collect::<String>()))
}

pub(super) enum Manifest {
    Image {
        config_type: String,
        layers: Vec<Descriptor>,
    },
    /// An index, which leads to the manifest with this digest.
    Index(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    schema_version: u64,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
    manifests: Option<Vec<Descriptor>>,
}

impl Manifest {
    /// The error says what is wrong, in words that follow "the manifest".
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let fields: Fields =
            serde_json::from_slice(bytes).map_err(|error| format!("cannot be read: {}", quoted(&error.to_string())))?;
        if fields.schema_version != 2 {
            return Err(format!("has schema version {}, and only 2 can be read", fields.schema_version));
        }
        match (fields.layers, fields.manifests) {
            (Some(layers), None) => {
                Ok(Self::Image { config_type: fields.config.unwrap_or_default().media_type, layers })
            }
            (None, Some(manifests)) => choose(&manifests).map(Self::Index),
            _ => Err("must have either layers or manifests".into()),
        }
    }
}

/// The digest of the manifest to read in an index. Every node chooses the same, whatever its own processor, so that
/// one version has the same bytes everywhere.
fn choose(manifests: &[Descriptor]) -> Result<String, String> {
    // Attestations are listed under the system `unknown`.
    let images: Vec<_> =
        manifests.iter().filter(|it| it.platform.as_ref().is_none_or(|on| on.os != "unknown")).collect();
    let is_for = |image: &Descriptor, architecture: &str| {
        image.platform.as_ref().is_some_and(|on| on.os == "linux" && on.architecture == architecture)
    };
    let for_each_architecture =
        ["amd64", "arm64"].map(|name| images.iter().copied().filter(|image| is_for(image, name)).collect::<Vec<_>>());
    match for_each_architecture.iter().find(|found| !found.is_empty()).unwrap_or(&images)[..] {
        [only] => only.sha256().map(|_| only.digest.clone()),
        [] => Err("is an index with no image in it".into()),
        [first, ..] => Err(format!(
            "is an index of {} images, of which one must be named by its digest, such as {}",
            images.len(),
            quoted(&first.digest)
        )),
    }
}
