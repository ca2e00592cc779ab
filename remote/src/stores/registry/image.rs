//! What the layers of an image hold, as far as its manifest tells: one file each, or an archive of files.
//!
//! | written by | a layer is |
//! |---|---|
//! | oras | the file that its title names, whatever its media type; or with a mark, a folder as a gzipped tar |
//! | ModelPack's tools, and Docker's from their second format on | the file that its path names, or a tar |
//! | Docker's first format, and Ollama | a file without a name, which gets one from its media type |
//! | a builder of containers | a tar of a filesystem, with the model in `/models` |

use std::collections::HashMap;

use tokio::sync::OnceCell;

use super::manifest::{Descriptor, quoted};
use crate::version::{Compression, Member};

pub(crate) const TITLE: &str = "org.opencontainers.image.title";
pub(crate) const FILE_PATH: &str = "org.cncf.model.filepath";
/// What ModelPack called [`FILE_PATH`] before it joined the CNCF.
const EARLY_FILE_PATH: &str = "org.cnai.model.filepath";
const ORAS_FOLDER_MARK: &str = "io.deis.oras.content.unpack";

/// The tool olot, which builds modelcars, gives each of its layers this.
const OLOT_PATH: &str = "olot.layer.content.inlayerpath";
const OLLAMA_TENSOR: &str = "application/vnd.ollama.image.tensor";

const CONTAINER_CONFIGS: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
/// How the media types start that mean it when they say `tar`. oras says so of every file.
const MODEL_MEDIA_TYPES: [&str; 4] = [
    "application/vnd.cncf.model.",
    "application/vnd.cnai.model.",
    "application/vnd.docker.ai.",
    "application/vnd.kitops.",
];
const ARCHIVE_SUFFIXES: [(&str, Option<Compression>); 4] = [
    (".tar", None),
    (".tar+gzip", Some(Compression::Gzip)),
    (".tar.gzip", Some(Compression::Gzip)),
    (".tar+zstd", Some(Compression::Zstd)),
];
/// The names for layers that have none, by what follows `application/vnd.` in their media type: a stem and an extension.
const DEFAULT_NAMES: [(&str, &str, &str); 16] = [
    ("docker.ai.gguf.v3", "model", ".gguf"),
    ("docker.ai.safetensors", "model", ".safetensors"),
    ("docker.ai.gguf.v3.mmproj", "mmproj", ".gguf"),
    ("docker.ai.mmproj", "mmproj", ".gguf"),
    ("docker.ai.gguf.v3.lora", "adapters/adapter", ".gguf"),
    ("docker.ai.chat.template.jinja", "chat_template", ".jinja"),
    ("docker.ai.license", "LICENSE", ""),
    ("ollama.image.model", "model", ".gguf"),
    ("ollama.image.projector", "mmproj", ".gguf"),
    ("ollama.image.adapter", "adapters/adapter", ".gguf"),
    ("ollama.image.template", "template", ".txt"),
    ("ollama.image.prompt", "prompt", ".txt"),
    ("ollama.image.system", "system", ".txt"),
    ("ollama.image.params", "params", ".json"),
    ("ollama.image.messages", "messages", ".json"),
    ("ollama.image.license", "LICENSE", ""),
];
const LONGEST_PATH: usize = 1024;

/// What a tag or a digest leads to.
pub(crate) struct Image {
    /// The SHA-256 of its manifest, or of the index that leads there, in hexadecimal.
    pub digest: String,
    /// Whether it is a container's filesystem, in which a layer may replace or delete the files of earlier ones.
    pub is_container: bool,
    pub layers: Vec<Layer>,
}

pub(crate) struct Layer {
    /// In hexadecimal.
    pub digest: String,
    pub size: u64,
    pub kind: LayerKind,
    /// For a large uncompressed archive, once its ends have been read: its file, if it has only one.
    pub only_file: OnceCell<Option<ArchivedFile>>,
}

pub(crate) enum LayerKind {
    /// The bytes of the file with this path.
    File(String),
    Archive(Option<Compression>),
    /// It has this media type, which is not known, and no name.
    Unknown(String),
}

/// A file in an archive. The cache stores this, so its serialised form is fixed.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct ArchivedFile {
    pub path: String,
    pub size: u64,
    pub member: Member,
}

/// `path` without a leading `./`, or `None` if it could lead out of a folder.
pub(crate) fn safe_path(path: &str) -> Option<&str> {
    let path = path.trim_start_matches("./");
    let is_safe = path.len() <= LONGEST_PATH
        && !path.contains(|c: char| c == '\\' || c.is_control())
        && path.split('/').all(|part| !matches!(part, "" | "." | ".."));
    is_safe.then_some(path)
}

impl Image {
    /// The error says what is wrong, in words that follow "the manifest".
    pub(super) fn new(digest: String, config_type: &str, descriptors: &[Descriptor]) -> Result<Self, String> {
        // For old registries, oras can label its config as a container's. Its layers all have titles, as olot's do.
        let is_of_container =
            |layer: &Descriptor| layer.annotation(TITLE).is_none() || layer.annotation(OLOT_PATH).is_some();
        let is_container = CONTAINER_CONFIGS.contains(&config_type) && descriptors.iter().any(is_of_container);
        if descriptors.iter().any(|layer| layer.media_type == OLLAMA_TENSOR) {
            return Err("has a layer for each tensor, and of Ollama's models only those in GGUF can be read".into());
        }
        let mut default_names = DefaultNames::new(descriptors);
        let mut layers = Vec::new();
        for descriptor in descriptors {
            let kind = match (archive_kind(descriptor, is_container), given_name(descriptor)) {
                (Some(archive), _) => archive,
                (None, Some(name)) => match safe_path(name) {
                    Some(path) => LayerKind::File(path.into()),
                    None => return Err(format!("names a file {}, which is no path inside a folder", quoted(name))),
                },
                (None, None) => match default_names.next(descriptor) {
                    Some(name) => LayerKind::File(name),
                    None => LayerKind::Unknown(descriptor.media_type.clone()),
                },
            };
            let digest = descriptor.sha256()?.into();
            layers.push(Layer { digest, size: descriptor.size, kind, only_file: OnceCell::new() });
        }
        Ok(Self { digest, is_container, layers })
    }

    /// The layer that is the file `path`.
    pub fn file_layer(&self, path: &str) -> Option<&Layer> {
        self.layers.iter().find(|layer| matches!(&layer.kind, LayerKind::File(name) if name == path))
    }
}

fn given_name(layer: &Descriptor) -> Option<&str> {
    [FILE_PATH, EARLY_FILE_PATH, TITLE].into_iter().find_map(|key| layer.annotation(key))
}

fn archive_kind(layer: &Descriptor, is_container: bool) -> Option<LayerKind> {
    if layer.annotation(ORAS_FOLDER_MARK) == Some("true") {
        return Some(LayerKind::Archive(Some(Compression::Gzip)));
    }
    let is_model_type = MODEL_MEDIA_TYPES.iter().any(|start| layer.media_type.starts_with(start));
    if layer.annotation(TITLE).is_some() && !is_model_type && !is_container {
        return None;
    }
    let (_, compression) = ARCHIVE_SUFFIXES.iter().find(|(suffix, _)| layer.media_type.ends_with(suffix))?;
    Some(LayerKind::Archive(*compression))
}

type DefaultName = (&'static str, &'static str);

/// Gives out [`DEFAULT_NAMES`]. Several layers of one name are numbered as shards, in their order.
struct DefaultNames {
    totals: HashMap<DefaultName, usize>,
    given: HashMap<DefaultName, usize>,
}

impl DefaultNames {
    fn new(layers: &[Descriptor]) -> Self {
        let mut totals = HashMap::new();
        for name in layers.iter().filter(|layer| given_name(layer).is_none()).filter_map(Self::of) {
            *totals.entry(name).or_default() += 1;
        }
        Self { totals, given: HashMap::new() }
    }

    fn of(layer: &Descriptor) -> Option<DefaultName> {
        let media_type = layer.media_type.strip_prefix("application/vnd.")?;
        DEFAULT_NAMES.iter().find(|(known, ..)| *known == media_type).map(|(_, stem, extension)| (*stem, *extension))
    }

    fn next(&mut self, layer: &Descriptor) -> Option<String> {
        let name @ (stem, extension) = Self::of(layer)?;
        let number = self.given.entry(name).or_default();
        *number += 1;
        Some(match self.totals[&name] {
            1 => format!("{stem}{extension}"),
            total => format!("{stem}-{number:05}-of-{total:05}{extension}"),
        })
    }
}
