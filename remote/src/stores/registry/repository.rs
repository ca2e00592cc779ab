//! [`Repository`]: the requests for one tag or digest.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use http::header::ACCEPT;
use http::{HeaderMap, Method};
use reqwest::Response;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;
use url::Url;

use super::address::{Reference, RegistryHost, sha256_of};
use super::image::Image;
use super::login::Login;
use super::manifest::{ACCEPTED, LARGEST_MANIFEST, Manifest};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::{below, origin};
use crate::net::payload::Payload;
use crate::net::refusal::Refusal;
use crate::net::reply::{header, is_html};
use crate::net::request::{StoreRequest, headers};
use crate::net::session::Session;
use crate::net::transport::RequestSender;
use crate::stores::call::Call;
use crate::stores::quote::with_store_message;
use crate::stores::store::Store;
use crate::unpack_cache::UnpackedFile;
use crate::util::locked;
use crate::version::{ObjectInfo, Version};

const DIGEST_HEADER: &str = "docker-content-digest";
/// How often a manifest that does not match its digest is fetched again.
const DAMAGE_RETRIES: u32 = 3;
/// How many indexes may lie between a tag and its image.
const MOST_INDEXES: usize = 2;

/// What a client has learnt of registries.
#[derive(Default)]
pub(crate) struct Registries {
    logins: Mutex<HashMap<LoginKey, Arc<Login>>>,
    /// The last image of each URL.
    images: Mutex<HashMap<String, Arc<Image>>>,
}

/// A host, and the scopes of its tokens.
type LoginKey = (RegistryHost, Vec<String>);

impl Registries {
    fn login(&self, host: &RegistryHost, scopes: Vec<String>) -> Arc<Login> {
        let new = || Arc::new(Login::new(host.clone(), scopes.clone()));
        locked(&self.logins).entry((host.clone(), scopes.clone())).or_insert_with(new).clone()
    }
}

/// The files of an image.
pub(crate) struct Files {
    pub by_path: BTreeMap<String, ObjectInfo>,
    /// The cache's copies of those that have just been unpacked. They are not evicted while these are open.
    pub _unpacked: Vec<Box<dyn UnpackedFile>>,
}

/// One tag or digest of a repository. A tag is resolved once, so all files are of one image even if it moves meanwhile.
pub(crate) struct Repository {
    pub reference: Reference,
    session: Session,
    registries: Arc<Registries>,
    login: Arc<Login>,
    image: OnceCell<Arc<Image>>,
    pub files: OnceCell<Files>,
}

/// A request of the registry's API, before it is authorised.
pub(crate) struct ApiCall {
    pub url: ApiUrl,
    pub write: Option<(Method, Payload)>,
    pub headers: HeaderMap,
}

pub(crate) enum ApiUrl {
    /// A path below the repository's, which may have a query.
    Route(String),
    /// An address that the registry has given.
    Given(Url),
}

impl ApiCall {
    pub fn get(route: String) -> Self {
        Self { url: ApiUrl::Route(route), write: None, headers: HeaderMap::new() }
    }

    pub fn with_method(self, method: Method) -> Self {
        Self { write: Some((method, Payload::new(Bytes::new(), Vec::new()))), ..self }
    }
}

impl Repository {
    /// The repository and the path that `text` names, which is a URL without its `oci://`.
    pub fn locate(session: &Session, registries: &Arc<Registries>, text: &str) -> Result<(Self, String)> {
        let (reference, path) = Reference::parse(text)?;
        let scopes = vec![format!("repository:{}:pull", reference.repository)];
        Ok((Self::new(session, registries, reference, scopes), path))
    }

    fn new(session: &Session, registries: &Arc<Registries>, reference: Reference, scopes: Vec<String>) -> Self {
        Self {
            login: registries.login(&reference.host, scopes),
            reference,
            session: session.clone(),
            registries: registries.clone(),
            image: OnceCell::new(),
            files: OnceCell::new(),
        }
    }

    /// `store` as a repository, if it is one.
    pub fn of(store: &dyn Store) -> Option<&Self> {
        (store as &dyn Any).downcast_ref()
    }

    /// This repository, with tokens that may write to it, and read the `others` of its registry.
    pub fn for_writing(&self, others: &[String]) -> Self {
        let mut scopes = vec![format!("repository:{}:pull,push", self.reference.repository)];
        scopes.extend(others.iter().map(|other| format!("repository:{other}:pull")));
        Self::new(&self.session, &self.registries, self.reference.clone(), scopes)
    }

    /// Addresses and authorises one attempt at `call`.
    pub async fn address(&self, call: &ApiCall, subject: &str) -> Result<StoreRequest> {
        let endpoint = self.login.endpoint(&self.session, subject).await?;
        let url = match &call.url {
            ApiUrl::Given(url) => url.clone(),
            ApiUrl::Route(route) => {
                let (path, query) = route.split_once('?').map_or((&**route, None), |(path, query)| (path, Some(query)));
                let mut url = below(&endpoint, &format!("v2/{}/{path}", self.reference.repository));
                url.set_query(query);
                url
            }
        };
        let is_to_registry = url.origin() == endpoint.origin();
        let credentials =
            if is_to_registry { self.login.headers(&self.session, subject).await? } else { HeaderMap::new() };
        Ok(StoreRequest { url, credentials, write: call.write.clone() })
    }

    /// Makes one attempt at `call`. The 401 with which a registry asks for a login is no failure, and is answered.
    pub async fn send(&self, session: &Session, call: &ApiCall, subject: &str) -> Result<Response> {
        let attempt = || async {
            let request = self.address(call, subject).await?;
            Call { headers: call.headers.clone(), ..Call::new(session, self, subject, request) }.send().await
        };
        match attempt().await {
            Err(error) if error.retry == Retry::Now => attempt().await,
            other => other,
        }
    }

    /// The image, if it has been resolved.
    pub fn known_image(&self) -> Option<&Image> {
        self.image.get().map(Arc::as_ref)
    }

    /// The image that the tag stands for. The registry is asked only once.
    pub async fn image(&self, session: &Session) -> Result<&Image> {
        let resolve = async {
            let url = self.display("");
            let earlier = locked(&self.registries.images).get(&url).cloned();
            // Docker Hub's quota counts each GET of a manifest, but no HEAD, and a watch asks again and again.
            if let Some(earlier) = earlier
                && self.is_still_at(session, &earlier.digest).await?
            {
                return Ok(earlier);
            }
            let image = Arc::new(self.fetch_image(session).await?);
            locked(&self.registries.images).insert(url, image.clone());
            Ok(image)
        };
        self.image.get_or_try_init(|| resolve).await.map(Arc::as_ref)
    }

    async fn is_still_at(&self, session: &Session, digest: &str) -> Result<bool> {
        let (call, subject) = (manifest_call(&self.reference.name).with_method(Method::HEAD), self.display(""));
        match session.retrying(|| self.send(session, &call, &subject)).await {
            Ok(reply) => Ok(header(reply.headers(), DIGEST_HEADER).and_then(sha256_of) == Some(digest)),
            // The refusal of a GET has a body, which says more.
            Err(error) if error.retry == Retry::Never => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn fetch_image(&self, session: &Session) -> Result<Image> {
        let mut name = self.reference.name.clone();
        let mut first_digest = None;
        for _ in 0..=MOST_INDEXES {
            let (digest, bytes) = self.fetch_manifest(session, &name).await?;
            let digest = first_digest.get_or_insert(digest).clone();
            match Manifest::parse(&bytes).map_err(|why| self.bad_manifest(&why))? {
                Manifest::Index(next) => name = next,
                Manifest::Image { config_type, layers } => {
                    return Image::new(digest, &config_type, &layers).map_err(|why| self.bad_manifest(&why));
                }
            }
        }
        Err(self.bad_manifest("leads from index to index"))
    }

    /// The manifest with the tag or digest `name`: its SHA-256, and its bytes.
    async fn fetch_manifest(&self, session: &Session, name: &str) -> Result<(String, Vec<u8>)> {
        let (call, subject) = (manifest_call(name), self.display(""));
        let mismatches = AtomicU32::new(0);
        let attempt = || async {
            let mut reply = self.send(session, &call, &subject).await?;
            let bytes = session.read_body(&mut reply, LARGEST_MANIFEST + 1, &subject).await?;
            if is_html(&bytes) {
                return Err(Error::html(&subject, &origin(reply.url())));
            }
            if bytes.len() > LARGEST_MANIFEST {
                return Err(self.bad_manifest("is past the limit of 4 MiB"));
            }
            let digest = hex::encode(Sha256::digest(&bytes));
            let expected = sha256_of(name).or_else(|| sha256_of(header(reply.headers(), DIGEST_HEADER)?));
            // The digest of a manifest of schema 1 leaves out its signatures. Parsing it gives the better error.
            let is_schema_1 = header(reply.headers(), "content-type").is_some_and(|kind| kind.ends_with("prettyjws"));
            if expected.is_some_and(|expected| expected != digest) && !(is_schema_1 && Manifest::parse(&bytes).is_err())
            {
                let message = format!("the manifest of `{subject}` does not match its digest");
                let error = Error::new(ErrorKind::Corrupt, message, "check the registry, and any proxy before it");
                let has_retries_left = mismatches.fetch_add(1, Relaxed) < DAMAGE_RETRIES;
                return Err(if has_retries_left { error.with_retry(Retry::Now) } else { error });
            }
            Ok((digest, bytes))
        };
        session.retrying(attempt).await
    }

    /// The error for a manifest that is wrong as `why` says.
    pub fn bad_manifest(&self, why: &str) -> Error {
        let message = format!("the manifest of `{}` {why}", self.display(""));
        Error::new(ErrorKind::InvalidFormat, message, "check that it is a model, or push it again with `mega push`")
    }
}

fn manifest_call(name: &str) -> ApiCall {
    ApiCall { headers: headers([(ACCEPT, Some(ACCEPTED.into()))]), ..ApiCall::get(format!("manifests/{name}")) }
}

#[async_trait]
impl Store for Repository {
    fn display(&self, path: &str) -> String {
        self.reference.url(path)
    }

    /// It has no tag, so that a file is cached once for all the tags that have it.
    fn identity(&self, path: &str) -> String {
        format!("{}:{path}", self.reference.repository_url())
    }

    fn revision(&self) -> &str {
        &self.reference.name
    }

    fn lists_hashes(&self) -> bool {
        true
    }

    async fn request(&self, path: &str, version: Option<&Version>) -> Result<StoreRequest> {
        let subject = self.display(path);
        let digest = match version {
            Some(Version::Layer(file)) => &file.layer,
            _ => match self.image(&self.session).await?.file_layer(path) {
                Some(layer) => &layer.digest,
                None => {
                    return Err(Error::new(ErrorKind::NotFound, format!("`{subject}` was not found"), "check the URL"));
                }
            },
        };
        self.address(&ApiCall::get(format!("blobs/sha256:{digest}")), &subject).await
    }

    async fn exchange(
        &self,
        sender: RequestSender<'_>,
        request: &StoreRequest,
        headers: &HeaderMap,
    ) -> Result<Response> {
        let response = sender.send(request, headers).await?;
        if response.status().is_success() || response.status() == 404 {
            self.login.note_accepted(request);
        }
        Ok(response)
    }

    async fn explain(&self, request: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        let host = &self.reference.host;
        if !["http", "https"].iter().any(|scheme| host.url(scheme).origin() == refusal.url.origin()) {
            // A missing blob is reported by the registry itself.
            let error = refusal.error("a URL that the registry has signed");
            let hint = "try again later, and check that no proxy or firewall blocks that host";
            return if error.retry == Retry::Never { Error { hint: hint.into(), ..error } } else { error };
        }
        let may_retry = refusal.status == 401 && self.login.note_refused(request, refusal.challenge.as_deref());
        let mut error = refusal.error(&self.login.who());
        match error.kind {
            _ if may_retry => error.retry = Retry::Now,
            ErrorKind::AccessDenied => error.hint = self.login.hint(),
            ErrorKind::NotFound if request.url.path().contains("/blobs/sha256:") => {
                error.hint = "the registry has lost this layer, or has deleted it with an old tag; run again".into();
            }
            ErrorKind::NotFound if self.reference.name == "latest" => {
                error.hint = "check the repository's name and the tag; a path in it needs a tag before it".into();
            }
            ErrorKind::NotFound => error.hint = "check the repository's name and the tag".into(),
            _ => {}
        }
        let secrets: Vec<_> = request.credentials.values().filter_map(|value| value.to_str().ok()).collect();
        with_store_message(error, refusal, &secrets)
    }
}
