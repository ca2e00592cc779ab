//! Google Cloud Storage.
//!
//! Reads use its JSON API. Writes use its XML API, which alone has multipart uploads. An object's generation stands in
//! for its ETag throughout, since conditional writes go by the generation.

use std::sync::Arc;

use async_trait::async_trait;
use http::header::{AUTHORIZATION, ETAG, IF_MATCH};
use http::{HeaderMap, HeaderValue, Method};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use reqwest::Response;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OnceCell;
use url::Url;

use super::bucket::{self, name_in};
use super::call::fetch_parsed;
use super::platform;
use super::quote::with_store_message;
use super::store::{Bucket, Dialect, Page, Store, WhichPage};
use super::tokens::{Connector, Issuer, Tokens, no_retries};
use crate::checksum::{Algorithm, Checksum};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::{below, encode, encode_path, parse_endpoint};
use crate::net::payload::Payload;
use crate::net::refusal::Refusal;
use crate::net::reply::header;
use crate::net::request::StoreRequest;
use crate::net::session::Session;
use crate::net::transport::RequestSender;
use crate::settings::{Settings, variable};
use crate::version::{ObjectInfo, Version};

const HINT: &str = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`; a public bucket \
                    needs --anonymous";
const METADATA: &str = "the metadata server";
/// The variables that can name the metadata server.
const METADATA_VARIABLES: [&str; 3] = ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"];
/// The variables that can give credentials. The first that is set is used.
const VARIABLES: [(&str, GoogleConfigKey); 4] = [
    ("GOOGLE_BEARER_TOKEN", GoogleConfigKey::BearerToken),
    ("GOOGLE_SERVICE_ACCOUNT_KEY", GoogleConfigKey::ServiceAccountKey),
    ("GOOGLE_SERVICE_ACCOUNT", GoogleConfigKey::ServiceAccount),
    ("GOOGLE_APPLICATION_CREDENTIALS", GoogleConfigKey::ApplicationCredentials),
];

/// The endpoint and the credentials for all buckets.
pub(crate) struct Account {
    endpoint: Url,
    /// `None` for anonymous access.
    tokens: Option<Tokens<GcpCredential>>,
    /// The project that pays for requests.
    payer: Option<HeaderValue>,
}

/// One bucket.
pub(super) struct Google {
    account: Arc<Account>,
    name: String,
}

impl Account {
    /// The account in `cell`, which is loaded from the settings and the environment if this is its first use.
    pub async fn get_or_load(cell: &OnceCell<Arc<Self>>, settings: &Settings) -> Result<Arc<Self>> {
        cell.get_or_try_init(async || Self::load(settings).map(Arc::new)).await.cloned()
    }

    fn load(settings: &Settings) -> Result<Self> {
        let emulator =
            variable("STORAGE_EMULATOR_HOST").map(|to| if to.contains("://") { to } else { format!("http://{to}") });
        let endpoint = emulator.as_deref().unwrap_or("https://storage.googleapis.com");
        let named = VARIABLES.into_iter().find_map(|(name, key)| Some((name, key, variable(name)?)));
        let is_anonymous = settings.anonymous || (emulator.is_some() && named.is_none());
        let payer = || {
            let project = ["GOOGLE_CLOUD_QUOTA_PROJECT", "GOOGLE_CLOUD_PROJECT"].into_iter().find_map(variable);
            let unknown =
                || Error::argument("no project is named to pay for requests", "set GOOGLE_CLOUD_QUOTA_PROJECT");
            project.and_then(|project| project.try_into().ok()).ok_or_else(unknown)
        };
        Ok(Self {
            endpoint: parse_endpoint(endpoint, "STORAGE_EMULATOR_HOST")?,
            tokens: (!is_anonymous).then(|| tokens(named)).transpose()?,
            payer: settings.requester_pays.then(payer).transpose()?,
        })
    }
}

/// The credentials in the variable that is `named`, with its setting and its value. Without one, they are those of
/// gcloud's login, or else of the metadata server.
fn tokens(named: Option<(&'static str, GoogleConfigKey, String)>) -> Result<Tokens<GcpCredential>> {
    let login = std::env::home_dir().map(|home| home.join(".config/gcloud/application_default_credentials.json"));
    let otherwise = if login.is_some_and(|file| file.exists()) { "gcloud's login" } else { METADATA };
    let source = named.as_ref().map_or(otherwise, |(name, ..)| name);
    let mut builder = GoogleCloudStorageBuilder::new().with_bucket_name("any").with_retry(no_retries());
    if let Some((_, setting, value)) = named {
        builder = builder.with_config(setting, value);
    }
    let builder = builder.with_http_connector(Connector::default());
    let make = move || Some(builder.clone().build().ok()?.credentials().clone());
    let issuer = if source == METADATA {
        let has_address = METADATA_VARIABLES.into_iter().any(|name| variable(name).is_some());
        Issuer::metadata(has_address || platform::is_google())
    } else {
        Issuer::Configured
    };
    Tokens::new(source, HINT, issuer, make).ok_or_else(|| {
        let message =
            format!("the credentials of {source} cannot be read as a service account's key or a user's login");
        let hint = "for another kind, set GOOGLE_BEARER_TOKEN to what `gcloud auth print-access-token` prints";
        Error::new(ErrorKind::AccessDenied, message, hint)
    })
}

impl Google {
    /// The bucket and the key that `text` names, which is a URL without its `gs://`.
    pub async fn locate(settings: &Settings, account: &OnceCell<Arc<Account>>, text: &str) -> Result<(Self, String)> {
        let (name, key) = bucket::split("gs", text)?;
        Ok((Self { account: Account::get_or_load(account, settings).await?, name: name.into() }, key.into()))
    }

    /// A GET of `api_path` below the endpoint, which is about the object or folder `path`. `exchange` adds the token.
    async fn prepare(
        &self,
        path: &str,
        api_path: &str,
        query: Option<&str>,
        mut headers: HeaderMap,
    ) -> Result<StoreRequest> {
        let Account { endpoint, tokens, payer } = &*self.account;
        let mut url = below(endpoint, api_path);
        url.set_query(query);
        // The token is got now, before the deadline for the reply starts, since that may take longer.
        if let Some(tokens) = tokens {
            tokens.get(&self.display(path)).await?;
        }
        if let Some(project) = payer {
            headers.insert("x-goog-user-project", project.clone());
        }
        Ok(StoreRequest { url, credentials: headers, write: None })
    }

    /// Sends `request`, with the token unless it goes to an address that a redirect has led to.
    async fn send(&self, sender: RequestSender<'_>, request: &StoreRequest, headers: &HeaderMap) -> Result<Response> {
        let is_to_endpoint = request.url.origin() == self.account.endpoint.origin();
        let Some(tokens) = self.account.tokens.as_ref().filter(|_| is_to_endpoint) else {
            return sender.send(request, headers).await;
        };
        let send = |token: Arc<GcpCredential>| async move {
            let bearer = format!("Bearer {}", token.bearer).try_into().map_err(|_| tokens.not_text())?;
            let mut request = request.clone();
            request.credentials.insert(AUTHORIZATION, bearer);
            sender.send(&request, headers).await
        };
        tokens.send(sender.subject, send).await
    }
}

/// One page of a listing.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Objects {
    /// Required, so that any other JSON does not pass for an empty listing.
    #[serde(rename = "kind")]
    _kind: String,
    #[serde(default)]
    items: Vec<ObjectResource>,
    #[serde(default)]
    prefixes: Vec<String>,
    next_page_token: Option<String>,
}

/// The metadata of an object. Google writes its numbers as strings, and some emulators as numbers.
#[derive(Deserialize)]
struct ObjectResource {
    name: String,
    size: Value,
    generation: Value,
    crc32c: Option<String>,
    /// When this generation was written. `updated` would not do, as it also moves when only the metadata changes.
    #[serde(rename = "timeCreated")]
    created: Option<String>,
}

impl ObjectResource {
    fn checksum(&self) -> Option<Checksum> {
        Checksum::from_base64(Algorithm::Crc32c, self.crc32c.as_deref()?)
    }
}

/// Reads what one page of a listing has directly in `folder`.
fn parse(body: &[u8], folder: &str) -> std::result::Result<Page, String> {
    let objects: Objects = serde_json::from_slice(body).map_err(|error| error.to_string())?;
    let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok()).ok_or("it has a bad number");
    let mut files = Vec::new();
    for (name, item) in objects.items.iter().filter_map(|item| Some((name_in(folder, &item.name)?, item))) {
        let version = Version::ListedEtag(number(&item.generation)?.to_string());
        let modified = item.created.as_deref().and_then(|text| humantime::parse_rfc3339(text).ok());
        let info = ObjectInfo::new(name, number(&item.size)?, version, modified);
        files.push(ObjectInfo { checksum: item.checksum().into(), ..info });
    }
    let folders = objects.prefixes.iter().filter_map(|prefix| name_in(folder, prefix.strip_suffix('/')?)).collect();
    Ok(Page { files, folders, next: objects.next_page_token.filter(|token| !token.is_empty()) })
}

#[async_trait]
impl Bucket for Google {
    fn dialect(&self) -> Dialect {
        Dialect::Google
    }

    async fn page(&self, session: &Session, folder: &str, which: WhichPage<'_>) -> Result<Page> {
        let api_path = format!("storage/v1/b/{}/o", self.name);
        let query = which.query(folder, "pageToken", "maxResults");
        let address = || self.prepare(folder, &api_path, Some(&query), HeaderMap::new());
        let reply = fetch_parsed(session, self, &self.display(folder), address, |body| parse(body, folder)).await?;
        Ok(reply.value.dated(&reply.headers))
    }

    /// This is needed only for an object that was found without a listing.
    async fn checksum(&self, session: &Session, path: &str, info: &ObjectInfo) -> Result<Option<Checksum>> {
        let api_path = format!("storage/v1/b/{}/o/{}", self.name, encode(path));
        let query = info.version.tag().map(|generation| format!("generation={}", encode(generation)));
        let address = || self.prepare(path, &api_path, query.as_deref(), HeaderMap::new());
        let parse = |body: &[u8]| serde_json::from_slice::<ObjectResource>(body).map_err(|error| error.to_string());
        match fetch_parsed(session, self, &self.display(path), address, parse).await {
            Ok(reply) => Ok(reply.value.checksum()),
            Err(error) if error.retry == Retry::Never => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn address(
        &self,
        path: &str,
        query: Option<&str>,
        headers: HeaderMap,
        write: Option<(Method, Payload)>,
    ) -> Result<StoreRequest> {
        let api_path = if path.is_empty() { self.name.clone() } else { format!("{}/{}", self.name, encode_path(path)) };
        Ok(StoreRequest { write, ..self.prepare(path, &api_path, query, headers).await? })
    }

    async fn copy_source(&self, _: &str) -> Result<Option<HeaderMap>> {
        Ok(None)
    }
}

#[async_trait]
impl Store for Google {
    fn display(&self, path: &str) -> String {
        format!("gs://{}/{path}", self.name)
    }

    fn identity(&self, path: &str) -> String {
        format!("gs {} {}/{path}", self.account.endpoint, self.name)
    }

    fn endpoint(&self) -> Option<Url> {
        Some(self.account.endpoint.clone())
    }

    fn as_bucket(&self) -> Option<&dyn Bucket> {
        Some(self)
    }

    async fn request(&self, path: &str, version: Option<&Version>) -> Result<StoreRequest> {
        let query = match version.and_then(Version::tag) {
            Some(generation) => format!("alt=media&generation={}", encode(generation)),
            None => "alt=media".into(),
        };
        let api_path = format!("download/storage/v1/b/{}/o/{}", self.name, encode(path));
        self.prepare(path, &api_path, Some(&query), HeaderMap::new()).await
    }

    async fn exchange(
        &self,
        sender: RequestSender<'_>,
        request: &StoreRequest,
        headers: &HeaderMap,
    ) -> Result<Response> {
        // The generation in the query does the work of this header.
        let mut headers = headers.clone();
        headers.remove(IF_MATCH);
        let mut response = self.send(sender, request, &headers).await?;
        if request.write.is_none() && header(response.headers(), "x-goog-stored-content-encoding") == Some("gzip") {
            let message = format!("`{}` is stored compressed, so it has no ranges", sender.subject);
            let hint = "upload it again as it is, without gsutil's -z or -Z";
            return Err(Error::new(ErrorKind::Unsupported, message, hint));
        }
        // The generation takes the place of the ETag, except for a part of an upload, which has no generation.
        if !request.url.query().is_some_and(|query| query.starts_with("partNumber=")) {
            match response.headers().get("x-goog-generation").cloned() {
                Some(generation) => response.headers_mut().insert(ETAG, generation),
                None => response.headers_mut().remove(ETAG),
            };
        }
        Ok(response)
    }

    async fn explain(&self, request: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        let source = self.account.tokens.as_ref().map(|tokens| format!("credentials from {}", tokens.source));
        let who = source.as_deref().unwrap_or("no credentials");
        let error = refusal.error(who);
        let error = match (refusal.status, refusal.code.as_deref().unwrap_or_default()) {
            (401, _) => Error { hint: HINT.into(), lacks_permission: source.is_none(), ..error },
            (403, "rateLimitExceeded" | "userRateLimitExceeded") => {
                Error { kind: ErrorKind::Throttled, hint: "try again later".into(), ..error.with_retry(Retry::Later) }
            }
            (403, _) => Error { lacks_permission: true, ..error },
            (400, "required" | "UserProjectMissing") => Error {
                kind: ErrorKind::AccessDenied,
                hint: "if the bucket's readers pay, add --requester-pays".into(),
                ..error
            },
            (400, "BadDigest") => Error { kind: ErrorKind::Unreachable, ..error.with_retry(Retry::Later) },
            (404, code) if code == "NoSuchBucket" || request.url.path().ends_with(&format!("/b/{}/o", self.name)) => {
                refusal.no_bucket(who, "check the bucket's name")
            }
            _ => error,
        };
        let token = self.account.tokens.as_ref().and_then(Tokens::last);
        with_store_message(error, refusal, &[token.as_ref().map_or("", |token| &token.bearer)])
    }
}
