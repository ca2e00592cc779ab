//! [`RegistryWriter`], which publishes files under a tag, as a ModelPack with one raw layer for each.
//!
//! Layers are uploaded first, and are of no effect until the manifest that names them is put under the tag. That is one
//! step, so a reader sees the old version or the new.

use std::time::Duration;

use bytes::Bytes;
use http::Method;
use http::header::{CONTENT_TYPE, LOCATION};
use reqwest::Response;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use url::Url;

use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::{encode, origin};
use crate::net::payload::Payload;
use crate::net::reply::header;
use crate::net::request::headers;
use crate::net::session::Session;
use crate::store_path::StorePath;
use crate::stores::call::Call;
use crate::stores::registry::image::{FILE_PATH, LayerKind, TITLE};
use crate::stores::registry::manifest::{Descriptor, LARGEST_MANIFEST, OCI_MANIFEST};
use crate::stores::registry::repository::{ApiCall, ApiUrl, Repository};
use crate::stores::store::Store;

const ARTIFACT_TYPE: &str = "application/vnd.cncf.model.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.cncf.model.config.v1+json";
/// The bytes a second at which a registry is expected to check and move an upload, once it has it all.
const SLOWEST_COMMIT: u64 = 20_000_000;
/// About what one layer takes in a manifest, apart from its name.
const DESCRIPTOR_SIZE: usize = 250;

/// What a file is to ModelPack, which has a media type for each.
#[derive(Clone, Copy)]
pub enum LayerRole {
    /// Weights.
    Weights,
    /// A config, a tokenizer, or anything else that the weights need.
    Config,
    /// A licence or a model card.
    Document,
    /// Source code.
    Code,
}

/// A file whose bytes the registry has.
pub struct NewLayer {
    /// The path below the model's folder.
    pub name: String,
    /// The SHA-256, in hexadecimal.
    pub sha256: String,
    /// The size in bytes.
    pub size: u64,
    /// What kind of file it is.
    pub role: LayerRole,
}

impl NewLayer {
    fn descriptor(&self) -> Descriptor {
        let kind = match self.role {
            LayerRole::Weights => "weight",
            LayerRole::Config => "weight.config",
            LayerRole::Document => "doc",
            LayerRole::Code => "code",
        };
        Descriptor {
            media_type: format!("application/vnd.cncf.model.{kind}.v1.raw"),
            digest: format!("sha256:{}", self.sha256),
            size: self.size,
            // oras goes by the title.
            annotations: Some([FILE_PATH, TITLE].map(|key| (key.into(), self.name.clone())).into()),
            platform: None,
        }
    }
}

/// Writes to one tag in a registry.
pub struct RegistryWriter {
    session: Session,
    repository: Repository,
    /// Other repositories of the same registry, from which layers may be mounted.
    neighbours: Vec<String>,
}

impl RegistryWriter {
    /// A writer for the tag `place`. Layers are mounted from those of `sources` that are in the same registry.
    pub fn new(place: &StorePath, sources: &[&StorePath]) -> Result<Self> {
        let repository = Repository::of(&*place.store).filter(|it| !it.reference.is_digest() && place.path.is_empty());
        let Some(repository) = repository else {
            let hint = "write it like oci://registry.example.com/team/llama:v1";
            return Err(Error::argument(format!("`{place}` is no tag, and only a tag can be pushed to"), hint));
        };
        let own = &repository.reference;
        let others = sources.iter().filter_map(|source| Repository::of(&*source.store)).map(|other| &other.reference);
        let others = others.filter(|other| other.host == own.host && other.repository != own.repository);
        let neighbours: Vec<_> = others.map(|other| other.repository.clone()).collect();
        Ok(Self { session: place.session.clone(), repository: repository.for_writing(&neighbours), neighbours })
    }

    /// Fails if a manifest could not list files with these `names`.
    pub fn check_names<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        if names.map(|name| DESCRIPTOR_SIZE + 2 * name.len()).sum::<usize>() > LARGEST_MANIFEST {
            let message = "there are too many files for a registry's manifest, which has a limit of 4 MiB";
            return Err(Error::new(ErrorKind::Unsupported, message, "leave some out with --exclude-files"));
        }
        Ok(())
    }

    /// The layers that the tag has now, each with its path if it is one file, and its SHA-256. Empty if there
    /// is no such tag. No archive is looked into.
    pub async fn layers(&self) -> Result<Vec<(Option<String>, String)>> {
        // Some registries admit that a repository does not exist only to those who may create it.
        let image = match self.repository.image(&self.session).await {
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(Vec::new()),
            image => image?,
        };
        let path = |kind: &LayerKind| if let LayerKind::File(path) = kind { Some(path.clone()) } else { None };
        Ok(image.layers.iter().map(|layer| (path(&layer.kind), layer.digest.clone())).collect())
    }

    async fn send(&self, call: &ApiCall, subject: &str) -> Result<Response> {
        self.session.retrying(|| self.repository.send(&self.session, call, subject)).await
    }

    /// Whether the repository has a layer with this SHA-256. Errors call it the file `name`.
    pub async fn has(&self, name: &str, sha256: &str) -> Result<bool> {
        let call = ApiCall::get(format!("blobs/sha256:{sha256}")).with_method(Method::HEAD);
        let subject = self.repository.display(name);
        let attempt = || async {
            let request = self.repository.address(&call, &subject).await?;
            // A registry that keeps its layers in a bucket redirects there, if it has the layer.
            Call { follows_redirects: false, ..Call::new(&self.session, &self.repository, &subject, request) }
                .send()
                .await
        };
        match self.session.retrying(attempt).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Asks the registry to take a layer from one of the sources. Returns whether it has.
    pub async fn mount(&self, name: &str, sha256: &str) -> Result<bool> {
        let subject = self.repository.display(name);
        for neighbour in &self.neighbours {
            let route = format!("blobs/uploads/?mount=sha256:{sha256}&from={}", encode(neighbour));
            match self.send(&ApiCall::get(route).with_method(Method::POST), &subject).await {
                Ok(reply) if reply.status() == 201 => return Ok(true),
                // It has begun an upload instead.
                Ok(reply) => self.cancel(next_location(&reply, &subject)?, &subject).await,
                Err(error) if error.retry == Retry::Never => {}
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Ends an upload that is not needed. If that fails, the registry removes it in time.
    async fn cancel(&self, upload: Url, subject: &str) {
        let call = ApiCall { url: ApiUrl::Given(upload), ..ApiCall::get(String::new()).with_method(Method::DELETE) };
        _ = self.repository.send(&self.session, &call, subject).await;
    }

    /// Uploads the file `name`, which has `size` bytes.
    ///
    /// `produce` sends its bytes in order, and returns their SHA-256 in hexadecimal, or `None` if it has found them wrong
    /// and wants to start again. It should stop if the channel closes. It is called again for each attempt, since the
    /// only way to upload that all registries have is in one request.
    pub async fn upload<E: From<Error>, F: Future<Output = std::result::Result<Option<String>, E>>>(
        &self,
        name: &str,
        size: u64,
        produce: impl Fn(mpsc::Sender<Bytes>) -> F,
    ) -> std::result::Result<(), E> {
        let subject = &self.repository.display(name);
        let mut backoff = self.session.backoff();
        let mut furthest = 0;
        loop {
            let begun = self.send(&ApiCall::get("blobs/uploads/".into()).with_method(Method::POST), subject).await?;
            let upload = next_location(&begun, subject)?;
            drop(begun);
            let (sender, receiver) = mpsc::channel(2);
            let payload = Payload::streamed(size, receiver);
            let sending = async {
                let sent = self.send_bytes(upload.clone(), &payload, subject).await;
                payload.close();
                sent
            };
            let (sha256, sent) = tokio::join!(produce(sender), sending);
            let error = match (sha256, sent) {
                (Err(error), _) => {
                    self.cancel(upload, subject).await;
                    return Err(error);
                }
                (Ok(Some(sha256)), Ok(upload)) => match self.commit(upload, &sha256, size, subject).await {
                    Ok(()) => return Ok(()),
                    // The reply may be all that was lost.
                    Err(_) if self.has(name, &sha256).await? => return Ok(()),
                    Err(error) => error,
                },
                (Ok(None), Ok(_)) => {
                    Error::changed(subject, "its source was damaged on the way").with_retry(Retry::Now)
                }
                (Ok(_), Err(error)) => error,
            };
            self.cancel(upload, subject).await;
            if payload.sent() > furthest {
                furthest = payload.sent();
                backoff.note_progress();
            }
            backoff.wait(error).await?;
        }
    }

    /// Sends all bytes of an upload, once. Returns where the upload goes on.
    async fn send_bytes(&self, upload: Url, payload: &Payload, subject: &str) -> Result<Url> {
        if payload.len() == 0 {
            return Ok(upload);
        }
        let call = ApiCall {
            url: ApiUrl::Given(upload),
            write: Some((Method::PATCH, payload.clone())),
            headers: headers([(CONTENT_TYPE, Some("application/octet-stream".into()))]),
        };
        let request = self.repository.address(&call, subject).await?;
        let call = Call { headers: call.headers, ..Call::new(&self.session, &self.repository, subject, request) };
        next_location(&call.send().await?, subject)
    }

    /// Makes a layer of an upload. The registry compares it with `sha256`.
    async fn commit(&self, mut upload: Url, sha256: &str, size: u64, subject: &str) -> Result<()> {
        upload.query_pairs_mut().append_pair("digest", &format!("sha256:{sha256}"));
        let call = ApiCall { url: ApiUrl::Given(upload), ..ApiCall::get(String::new()).with_method(Method::PUT) };
        let wait = self.session.settings().stall_timeout + Duration::from_secs(size / SLOWEST_COMMIT);
        let attempt = || async {
            let request = self.repository.address(&call, subject).await?;
            Call { wait, ..Call::new(&self.session, &self.repository, subject, request) }.send().await
        };
        match self.session.retrying(attempt).await {
            Ok(reply) if reply.status().is_success() => Ok(()),
            Ok(reply) => Err(Error::broken(subject, &origin(reply.url()), "it has not taken the whole upload")),
            // The bytes were damaged on the way, or the registry has forgotten the upload.
            Err(error) if error.has_code("DIGEST_INVALID") || error.has_code("BLOB_UPLOAD_UNKNOWN") => {
                Err(error.with_retry(Retry::Later))
            }
            Err(error) => Err(error),
        }
    }

    /// Uploads the small file `name`, unless the repository has its `bytes`. Returns their SHA-256 in hexadecimal.
    pub async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<String> {
        let (sha256, bytes) = (hex::encode(Sha256::digest(&bytes)), Bytes::from(bytes));
        if !self.has(name, &sha256).await? {
            let produce = |sender: mpsc::Sender<Bytes>| {
                let (bytes, sha256) = (bytes.clone(), sha256.clone());
                async move {
                    _ = sender.send(bytes).await;
                    Ok::<_, Error>(Some(sha256))
                }
            };
            self.upload(name, bytes.len() as u64, produce).await?;
        }
        Ok(sha256)
    }

    /// Moves the tag to an image of these `layers`. Equal layers give an image with an equal digest.
    pub async fn publish(&self, layers: &[NewLayer]) -> Result<()> {
        let layers: Vec<_> = layers.iter().map(NewLayer::descriptor).collect();
        let digests: Vec<_> = layers.iter().map(|layer| &layer.digest).collect();
        let config = json!({"descriptor": {}, "modelfs": {"type": "layers", "diffIds": digests}, "config": {}});
        let config = config.to_string().into_bytes();
        let size = config.len();
        let config = json!({"mediaType": CONFIG_TYPE, "digest": format!("sha256:{}", self.put("", config).await?), "size": size});
        let manifest = json!({
            "schemaVersion": 2, "mediaType": OCI_MANIFEST, "artifactType": ARTIFACT_TYPE,
            "config": config, "layers": layers,
        });
        let manifest = Bytes::from(manifest.to_string());
        let call = ApiCall {
            url: ApiUrl::Route(format!("manifests/{}", self.repository.reference.name)),
            write: Some((Method::PUT, Payload::new(manifest, Vec::new()))),
            headers: headers([(CONTENT_TYPE, Some(OCI_MANIFEST.into()))]),
        };
        let subject = self.repository.display("");
        let reply = self.send(&call, &subject).await?;
        if !reply.status().is_success() {
            let message = format!("the registry has refused to move `{subject}` (HTTP {})", reply.status().as_u16());
            return Err(Error::new(ErrorKind::AccessDenied, message, "its tags may be immutable; push to a new one"));
        }
        Ok(())
    }
}

/// Where an upload goes on, by the `reply` to its last step.
fn next_location(reply: &Response, subject: &str) -> Result<Url> {
    let next = header(reply.headers(), LOCATION).and_then(|location| reply.url().join(location).ok());
    let Some(next) = next.filter(|_| reply.status().is_success()) else {
        let message = format!("{} does not say where the upload of `{subject}` goes on", origin(reply.url()));
        return Err(Error::new(ErrorKind::InvalidFormat, message, "check that it is a registry that can be pushed to"));
    };
    if next.scheme() != "https" && next.scheme() != reply.url().scheme() {
        let message = format!("{} wants the upload of `{subject}` at an insecure address", origin(reply.url()));
        let hint = "have the proxy before the registry set X-Forwarded-Proto";
        return Err(Error::new(ErrorKind::Unsupported, message, hint));
    }
    Ok(next)
}
