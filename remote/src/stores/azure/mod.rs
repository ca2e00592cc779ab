//! Azure Blob Storage. object_store signs the requests, at the last moment, since a signature covers the range.

mod account;

use std::sync::Arc;

use async_trait::async_trait;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName, Method};
use object_store::azure::{AzureAuthorizer, AzureCredential};
use object_store::client::HttpRequestBody;
use percent_encoding::percent_decode_str;
use reqwest::Response;
use serde::Deserialize;
use url::Url;

pub(crate) use self::account::Account;
use self::account::HINT;
use super::bucket::{self, Bucket, Dialect, Page, Start, name_in};
use super::{Request, Store, Wire, below, encode_path, headers};
use crate::error::Retry;
use crate::payload::Payload;
use crate::reply::{Refusal, strong_tag};
use crate::{Algorithm, Checksum, Client, Error, ErrorKind, ObjectInfo, Result, Version};

/// For anonymous requests; the signer sets its own. Without one, Azure speaks as in 2009, and leaves ETags unquoted.
const VERSION: &str = "2023-11-03";

pub(super) struct Container {
    account: Arc<Account>,
    name: String,
}

impl Container {
    pub async fn locate(client: &Client, text: &str) -> Result<(Self, String)> {
        let (name, key) = bucket::split("az", text)?;
        Ok((Self { account: client.azure().await?, name: name.into() }, key.into()))
    }

    fn url(&self, path: &str) -> Url {
        let slash = if path.is_empty() { "" } else { "/" };
        below(&self.account.endpoint, &format!("{}{slash}{}", self.name, encode_path(path)))
    }

    async fn credential(&self, path: &str) -> Result<Option<Arc<AzureCredential>>> {
        let Some(tokens) = &self.account.tokens else { return Ok(None) };
        tokens.get(&self.display(path)).await.map(Some)
    }

    fn sign(&self, credential: &AzureCredential, request: &Request, headers: &HeaderMap) -> Option<Request> {
        let (method, length) = request.write.as_ref().map(|(method, payload)| (method.clone(), payload.len())).unzip();
        let signed = http::Request::builder().method(method.unwrap_or_default()).uri(request.url.as_str());
        let mut signed = signed.header(CONTENT_LENGTH, length.unwrap_or(0)).body(HttpRequestBody::empty()).ok()?;
        signed.headers_mut().extend(headers.clone());
        signed.headers_mut().extend(request.credentials.clone());
        AzureAuthorizer::new(credential, &self.account.name).try_authorize(&mut signed).ok()?;
        signed.headers_mut().remove(CONTENT_LENGTH);
        let url = Url::parse(&signed.uri().to_string()).ok()?;
        Some(Request { url, credentials: signed.into_parts().0.headers, write: request.write.clone() })
    }
}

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

fn parse(body: &[u8], folder: &str) -> std::result::Result<Page, String> {
    let Results { blobs, next_marker } = quick_xml::de::from_reader(body).map_err(|error| error.to_string())?;
    let file = |Blob { name, properties }| {
        let version =
            strong_tag(&properties.etag).map_or_else(|| Version::unpinned(""), |tag| Version::ListedEtag(tag.into()));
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

#[async_trait]
impl Bucket for Container {
    fn dialect(&self) -> Dialect {
        Dialect::Azure
    }

    async fn page(&self, client: &Client, folder: &str, from: Start<'_>) -> Result<Page> {
        let query = format!("restype=container&comp=list&{}", from.query(folder, "marker", "maxresults"));
        // Servers differ on how to sign an empty parameter.
        let query = query.split('&').filter(|part| *part != "prefix=").collect::<Vec<_>>().join("&");
        let address = || self.address("", Some(&query), HeaderMap::new(), None);
        let (page, reply, _) =
            client.document(self, &self.display(folder), address, |body| parse(body, folder)).await?;
        Ok(page.dated(&reply))
    }

    async fn address(
        &self,
        path: &str,
        query: Option<&str>,
        headers: HeaderMap,
        write: Option<(Method, Payload)>,
    ) -> Result<Request> {
        // Getting a token may take longer than a reply is waited for.
        self.credential(path).await?;
        let mut url = self.url(path);
        url.set_query(query);
        Ok(Request { url, credentials: headers, write })
    }

    /// The store reads the source as any client would, so it is told credentials of its own.
    async fn copy_source(&self, path: &str) -> Result<Option<HeaderMap>> {
        let (mut url, mut bearer) = (self.url(path), None);
        match self.credential(path).await?.as_deref() {
            None => {}
            Some(AzureCredential::BearerToken(token)) => bearer = Some(format!("Bearer {token}")),
            Some(AzureCredential::SASToken(pairs)) => _ = url.query_pairs_mut().extend_pairs(pairs),
            Some(AzureCredential::AccessKey(_)) => match self.account.lend(&self.name, path) {
                Some(pairs) => _ = url.query_pairs_mut().extend_pairs(pairs),
                None => return Ok(None),
            },
        }
        let named = HeaderName::from_static;
        Ok(Some(headers([
            (named("x-ms-copy-source"), Some(url.into())),
            (named("x-ms-copy-source-authorization"), bearer),
        ])))
    }
}

#[async_trait]
impl Store for Container {
    fn display(&self, path: &str) -> String {
        format!("az://{}/{path}", self.name)
    }

    fn identity(&self, path: &str) -> String {
        format!("az {}/{path}", self.url(""))
    }

    fn endpoint(&self) -> Option<Url> {
        Some(self.account.endpoint.clone())
    }

    fn as_bucket(&self) -> Option<&dyn Bucket> {
        Some(self)
    }

    async fn request(&self, path: &str, _: Option<&Version>) -> Result<Request> {
        self.address(path, None, HeaderMap::new(), None).await
    }

    async fn exchange(&self, wire: Wire<'_>, request: &Request, headers: &HeaderMap) -> Result<Response> {
        // An address that a redirect has led to is not the account's.
        let is_ours = request.url.origin() == self.account.endpoint.origin();
        let Some(tokens) = self.account.tokens.as_ref().filter(|_| is_ours) else {
            let mut headers = headers.clone();
            headers.insert("x-ms-version", http::HeaderValue::from_static(VERSION));
            return wire.send(request, &headers).await;
        };
        let send = |credential: Arc<AzureCredential>| async move {
            // The signer would panic.
            if matches!(&*credential, AzureCredential::BearerToken(token) if !token.bytes().all(|b| b.is_ascii_graphic()))
            {
                return Err(tokens.not_text());
            }
            let unsignable =
                || Error::argument(format!("cannot sign a request for `{}`", wire.subject), "check the URL");
            wire.send(&self.sign(&credential, request, headers).ok_or_else(unsignable)?, headers).await
        };
        tokens.send(wire.subject, send).await
    }

    async fn explain(&self, request: &Request, refusal: &Refusal<'_>) -> Error {
        let source = self.account.tokens.as_ref().map(|tokens| tokens.source);
        let who = source.map_or("no credentials".into(), |source| format!("credentials from {source}"));
        let (error, is_anonymous) = (refusal.error(&who), source.is_none());
        match refusal.code.as_deref().unwrap_or_default() {
            "ContainerNotFound" => refusal.no_bucket(&who, "check the container's name and the account"),
            // That is how a container whose blobs alone are public refuses a listing.
            "ResourceNotFound" | "NoAuthenticationInformation" | "AuthorizationFailure" if is_anonymous => {
                Error { forbidden: request.url.query().is_some(), hint: HINT.into(), ..error }
            }
            "AuthorizationPermissionMismatch" | "AuthorizationResourceTypeMismatch" => {
                Error { forbidden: true, ..error }
            }
            "AuthenticationFailed" | "InvalidAuthenticationInfo" | "AuthorizationFailure" => {
                Error { hint: "check the key or the token, which may have expired, and the clock".into(), ..error }
            }
            "PublicAccessNotPermitted" => {
                let what = format!("access to `{}` was denied", refusal.subject);
                Error::new(ErrorKind::AccessDenied, refusal.describe(&what, &who), "leave --anonymous out")
            }
            "InvalidBlobOrBlock" => Error {
                kind: ErrorKind::Unsupported,
                hint:
                    "another tool may have left an upload to it unfinished; write any blob of that name, and push again"
                        .into(),
                ..error
            },
            "Md5Mismatch" => Error { kind: ErrorKind::Unreachable, ..error.retry(Retry::Later) },
            "BlobArchived" => Error { kind: ErrorKind::AccessDenied, hint: "rehydrate it first".into(), ..error },
            "APINotImplemented" => Error { kind: ErrorKind::Unsupported, ..error.retry(Retry::Never) },
            _ => error,
        }
    }
}
