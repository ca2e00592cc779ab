//! Google Cloud Storage. Reads use its JSON API, and writes its XML API, which alone has multipart uploads. An object's
//! generation stands in for its ETag throughout, since conditional writes go by that.

use std::sync::Arc;

use async_trait::async_trait;
use http::header::{AUTHORIZATION, ETAG, IF_MATCH};
use http::{HeaderMap, HeaderValue, Method};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use reqwest::Response;
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::bucket::{self, Bucket, Dialect, Page, Start, name_in};
use super::tokens::{Connector, Tokens, no_retries};
use super::{Request, Store, Wire, below, encode, encode_path, parse_endpoint, variable};
use crate::error::Retry;
use crate::payload::Payload;
use crate::reply::{Refusal, header};
use crate::{Algorithm, Checksum, Client, Error, ErrorKind, ObjectInfo, Place, Result, Settings, Version};

const HINT: &str = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`; a public bucket \
                    needs --anonymous";
const METADATA: &str = "the metadata server";
/// The first that is set counts.
const VARIABLES: [(&str, GoogleConfigKey); 4] = [
    ("GOOGLE_BEARER_TOKEN", GoogleConfigKey::BearerToken),
    ("GOOGLE_SERVICE_ACCOUNT_KEY", GoogleConfigKey::ServiceAccountKey),
    ("GOOGLE_SERVICE_ACCOUNT", GoogleConfigKey::ServiceAccount),
    ("GOOGLE_APPLICATION_CREDENTIALS", GoogleConfigKey::ApplicationCredentials),
];

pub(crate) struct Account {
    endpoint: Url,
    tokens: Option<Tokens<GcpCredential>>,
    /// The project that pays for requests.
    payer: Option<HeaderValue>,
}

pub(super) struct Google {
    account: Arc<Account>,
    name: String,
}

impl Account {
    pub fn load(settings: &Settings) -> Result<Self> {
        let emulator =
            variable("STORAGE_EMULATOR_HOST").map(|to| if to.contains("://") { to } else { format!("http://{to}") });
        let endpoint = emulator.as_deref().unwrap_or("https://storage.googleapis.com");
        let named = VARIABLES.into_iter().find_map(|(name, key)| Some((name, key, variable(name)?)));
        let is_anonymous = settings.anonymous || emulator.is_some() && named.is_none();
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

fn tokens(named: Option<(&'static str, GoogleConfigKey, String)>) -> Result<Tokens<GcpCredential>> {
    let login = std::env::home_dir().map(|home| home.join(".config/gcloud/application_default_credentials.json"));
    let otherwise = if login.is_some_and(|file| file.exists()) { "gcloud's login" } else { METADATA };
    let source = named.as_ref().map_or(otherwise, |(name, ..)| name);
    let builder = GoogleCloudStorageBuilder::new().with_bucket_name("any").with_retry(no_retries());
    let builder = named.into_iter().fold(builder, |builder, (_, key, value)| builder.with_config(key, value));
    let builder = builder.with_http_connector(Connector::default());
    let make = move || Some(builder.clone().build().ok()?.credentials().clone());
    Tokens::new(source, HINT, source == METADATA, make).ok_or_else(|| {
        let message =
            format!("the credentials of {source} cannot be read as a service account's key or a user's login");
        let hint = "for another kind, set GOOGLE_BEARER_TOKEN to what `gcloud auth print-access-token` prints";
        Error::new(ErrorKind::AccessDenied, message, hint)
    })
}

impl Google {
    pub async fn locate(client: &Client, text: &str) -> Result<(Self, String)> {
        let (name, key) = bucket::split("gs", text)?;
        Ok((Self { account: client.google().await?, name: name.into() }, key.into()))
    }

    async fn prepare(&self, subject: &str, path: &str, query: Option<&str>, mut headers: HeaderMap) -> Result<Request> {
        let Account { endpoint, tokens, payer } = &*self.account;
        let mut url = below(endpoint, path);
        url.set_query(query);
        // Getting a token may take longer than a reply is waited for.
        if let Some(tokens) = tokens {
            tokens.get(&self.display(subject)).await?;
        }
        payer.iter().for_each(|project| _ = headers.insert("x-goog-user-project", project.clone()));
        Ok(Request { url, credentials: headers, write: None })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Objects {
    /// Tells a listing from any other JSON.
    #[serde(rename = "kind")]
    _kind: String,
    #[serde(default)]
    items: Vec<Item>,
    #[serde(default)]
    prefixes: Vec<String>,
    next_page_token: Option<String>,
}

/// Google writes the numbers as text, and some emulators do not.
#[derive(Deserialize)]
struct Item {
    name: String,
    size: Value,
    generation: Value,
    crc32c: Option<String>,
    /// Of this generation. `updated` also moves when only the metadata changes.
    #[serde(rename = "timeCreated")]
    created: Option<String>,
}

impl Item {
    fn checksum(&self) -> Option<Checksum> {
        Checksum::from_base64(Algorithm::Crc32c, self.crc32c.as_deref()?)
    }
}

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

    async fn page(&self, client: &Client, folder: &str, from: Start<'_>) -> Result<Page> {
        let (path, query) = (format!("storage/v1/b/{}/o", self.name), from.query(folder, "pageToken", "maxResults"));
        let address = || self.prepare(folder, &path, Some(&query), HeaderMap::new());
        let (page, reply, _) =
            client.document(self, &self.display(folder), address, |body| parse(body, folder)).await?;
        Ok(page.dated(&reply))
    }

    /// For an object that was found without a listing.
    async fn checksum(&self, file: &Place, info: &ObjectInfo) -> Result<Option<Checksum>> {
        let path = format!("storage/v1/b/{}/o/{}", self.name, encode(&file.path));
        let query = info.version.tag().map(|generation| format!("generation={}", encode(generation)));
        let address = || self.prepare(&file.path, &path, query.as_deref(), HeaderMap::new());
        let parse = |body: &[u8]| serde_json::from_slice::<Item>(body).map_err(|error| error.to_string());
        match file.client.document(self, &file.to_string(), address, parse).await {
            Ok((item, ..)) => Ok(item.checksum()),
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
    ) -> Result<Request> {
        let below = if path.is_empty() { self.name.clone() } else { format!("{}/{}", self.name, encode_path(path)) };
        Ok(Request { write, ..self.prepare(path, &below, query, headers).await? })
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

    async fn request(&self, path: &str, version: Option<&Version>) -> Result<Request> {
        let pin = version.and_then(Version::tag).map(|tag| format!("&generation={}", encode(tag))).unwrap_or_default();
        let below = format!("download/storage/v1/b/{}/o/{}", self.name, encode(path));
        self.prepare(path, &below, Some(&format!("alt=media{pin}")), HeaderMap::new()).await
    }

    async fn exchange(&self, wire: Wire<'_>, request: &Request, headers: &HeaderMap) -> Result<Response> {
        let mut headers = headers.clone();
        headers.remove(IF_MATCH);
        let headers = &headers;
        let mut response =
            match self.account.tokens.as_ref().filter(|_| request.url.origin() == self.account.endpoint.origin()) {
                None => wire.send(request, headers).await?,
                Some(tokens) => {
                    let send = |token: Arc<GcpCredential>| async move {
                        let (mut request, bearer) = (request.clone(), format!("Bearer {}", token.bearer));
                        request.credentials.insert(AUTHORIZATION, bearer.try_into().map_err(|_| tokens.not_text())?);
                        wire.send(&request, headers).await
                    };
                    tokens.send(wire.subject, send).await?
                }
            };
        if request.write.is_none() && header(response.headers(), "x-goog-stored-content-encoding") == Some("gzip") {
            let message = format!("`{}` is stored compressed, so it has no ranges", wire.subject);
            return Err(Error::new(
                ErrorKind::Unsupported,
                message,
                "upload it again as it is, without gsutil's -z or -Z",
            ));
        }
        // A part has only its ETag.
        if !request.url.query().is_some_and(|query| query.starts_with("partNumber=")) {
            match response.headers().get("x-goog-generation").cloned() {
                Some(generation) => response.headers_mut().insert(ETAG, generation),
                None => response.headers_mut().remove(ETAG),
            };
        }
        Ok(response)
    }

    async fn explain(&self, request: &Request, refusal: &Refusal<'_>) -> Error {
        let source = self.account.tokens.as_ref().map(|tokens| format!("credentials from {}", tokens.source));
        let who = source.as_deref().unwrap_or("no credentials");
        let error = refusal.error(who);
        match (refusal.status, refusal.code.as_deref().unwrap_or_default()) {
            (401, _) => Error { hint: HINT.into(), forbidden: source.is_none(), ..error },
            (403, "rateLimitExceeded" | "userRateLimitExceeded") => {
                Error { kind: ErrorKind::Throttled, hint: "try again later".into(), ..error.retry(Retry::Later) }
            }
            (403, _) => Error { forbidden: true, ..error },
            (400, "required" | "UserProjectMissing") => Error {
                kind: ErrorKind::AccessDenied,
                hint: "if the bucket's readers pay, add --requester-pays".into(),
                ..error
            },
            (400, "BadDigest") => Error { kind: ErrorKind::Unreachable, ..error.retry(Retry::Later) },
            (404, code) if code == "NoSuchBucket" || request.url.path().ends_with(&format!("/b/{}/o", self.name)) => {
                refusal.no_bucket(who, "check the bucket's name")
            }
            _ => error,
        }
    }
}
