//! Azure Blob Storage.
//!
//! object_store signs the requests. That happens only as they are sent, in `exchange`, since a signature covers the
//! `Range` header.

mod account;
mod listing;

use std::sync::Arc;

use async_trait::async_trait;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName, Method};
use object_store::azure::{AzureAuthorizer, AzureCredential};
use object_store::client::HttpRequestBody;
use reqwest::Response;
use tokio::sync::OnceCell;
use url::Url;

pub(crate) use self::account::Account;
use self::account::HINT;
use super::bucket;
use super::call::fetch_parsed;
use super::quote::with_store_message;
use super::store::{Bucket, Dialect, Page, Store, WhichPage};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::{below, encode_path};
use crate::net::payload::Payload;
use crate::net::refusal::Refusal;
use crate::net::request::{StoreRequest, headers};
use crate::net::session::Session;
use crate::net::transport::RequestSender;
use crate::settings::Settings;
use crate::version::Version;

/// The API version for anonymous requests; the signer sets its own for the others. Without one, Azure answers as it did
/// in 2009, and leaves ETags unquoted.
const VERSION: &str = "2023-11-03";

/// One container, which is Azure's word for a bucket.
pub(super) struct Container {
    account: Arc<Account>,
    name: String,
}

impl Container {
    /// The container and the blob's name that `text` names, which is a URL without its `az://`.
    pub async fn locate(settings: &Settings, account: &OnceCell<Arc<Account>>, text: &str) -> Result<(Self, String)> {
        let (name, key) = bucket::split("az", text)?;
        Ok((Self { account: Account::get_or_load(account, settings).await?, name: name.into() }, key.into()))
    }

    fn url(&self, path: &str) -> Url {
        let slash = if path.is_empty() { "" } else { "/" };
        below(&self.account.endpoint, &format!("{}{slash}{}", self.name, encode_path(path)))
    }

    /// The credential for a request about `path`. `None` for anonymous access.
    async fn credential(&self, path: &str) -> Result<Option<Arc<AzureCredential>>> {
        let Some(tokens) = &self.account.tokens else { return Ok(None) };
        tokens.get(&self.display(path)).await.map(Some)
    }

    /// `request` with a signature that covers `headers` too. `None` if it cannot be signed.
    fn sign(&self, credential: &AzureCredential, request: &StoreRequest, headers: &HeaderMap) -> Option<StoreRequest> {
        let (method, length) = request.write.as_ref().map(|(method, payload)| (method.clone(), payload.len())).unzip();
        let signed = http::Request::builder().method(method.unwrap_or_default()).uri(request.url.as_str());
        let mut signed = signed.header(CONTENT_LENGTH, length.unwrap_or(0)).body(HttpRequestBody::empty()).ok()?;
        signed.headers_mut().extend(headers.clone());
        signed.headers_mut().extend(request.credentials.clone());
        AzureAuthorizer::new(credential, &self.account.name).try_authorize(&mut signed).ok()?;
        signed.headers_mut().remove(CONTENT_LENGTH);
        let url = Url::parse(&signed.uri().to_string()).ok()?;
        Some(StoreRequest { url, credentials: signed.into_parts().0.headers, write: request.write.clone() })
    }
}

#[async_trait]
impl Bucket for Container {
    fn dialect(&self) -> Dialect {
        Dialect::Azure
    }

    async fn page(&self, session: &Session, folder: &str, which: WhichPage<'_>) -> Result<Page> {
        let query = format!("restype=container&comp=list&{}", which.query(folder, "marker", "maxresults"));
        // Servers differ on how to sign an empty parameter.
        let query = query.split('&').filter(|part| *part != "prefix=").collect::<Vec<_>>().join("&");
        let address = || self.address("", Some(&query), HeaderMap::new(), None);
        let reply =
            fetch_parsed(session, self, &self.display(folder), address, |body| listing::parse(body, folder)).await?;
        Ok(reply.value.dated(&reply.headers))
    }

    async fn address(
        &self,
        path: &str,
        query: Option<&str>,
        headers: HeaderMap,
        write: Option<(Method, Payload)>,
    ) -> Result<StoreRequest> {
        // The token is got now, before the deadline for the reply starts, since that may take longer.
        self.credential(path).await?;
        let mut url = self.url(path);
        url.set_query(query);
        Ok(StoreRequest { url, credentials: headers, write })
    }

    /// Azure reads the source of a copy as any client would, so these headers include credentials for it.
    async fn copy_source(&self, path: &str) -> Result<Option<HeaderMap>> {
        let mut url = self.url(path);
        let mut bearer = None;
        match self.credential(path).await?.as_deref() {
            None => {}
            Some(AzureCredential::BearerToken(token)) => bearer = Some(format!("Bearer {token}")),
            Some(AzureCredential::SASToken(pairs)) => _ = url.query_pairs_mut().extend_pairs(pairs),
            Some(AzureCredential::AccessKey(_)) => match self.account.read_signature(&self.name, path) {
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

    async fn request(&self, path: &str, _: Option<&Version>) -> Result<StoreRequest> {
        self.address(path, None, HeaderMap::new(), None).await
    }

    async fn exchange(
        &self,
        sender: RequestSender<'_>,
        request: &StoreRequest,
        headers: &HeaderMap,
    ) -> Result<Response> {
        // Credentials do not go to an address that a redirect has led to.
        let is_to_endpoint = request.url.origin() == self.account.endpoint.origin();
        let Some(tokens) = self.account.tokens.as_ref().filter(|_| is_to_endpoint) else {
            let mut headers = headers.clone();
            headers.insert("x-ms-version", http::HeaderValue::from_static(VERSION));
            return sender.send(request, &headers).await;
        };
        let send = |credential: Arc<AzureCredential>| async move {
            // The signer would panic on a token that cannot go into a header.
            if matches!(&*credential, AzureCredential::BearerToken(token) if !token.bytes().all(|b| b.is_ascii_graphic()))
            {
                return Err(tokens.not_text());
            }
            let unsignable =
                || Error::argument(format!("cannot sign a request for `{}`", sender.subject), "check the URL");
            sender.send(&self.sign(&credential, request, headers).ok_or_else(unsignable)?, headers).await
        };
        tokens.send(sender.subject, send).await
    }

    async fn explain(&self, request: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        let source = self.account.tokens.as_ref().map(|tokens| tokens.source);
        let who = source.map_or("no credentials".into(), |source| format!("credentials from {source}"));
        let error = refusal.error(&who);
        let is_anonymous = source.is_none();
        let credential = self.account.tokens.as_ref().and_then(|tokens| tokens.last());
        let error = match refusal.code.as_deref().unwrap_or_default() {
            "ContainerNotFound" => refusal.no_bucket(&who, "check the container's name and the account"),
            // A container whose blobs are public, but whose listing is not, refuses a listing with these.
            "ResourceNotFound" | "NoAuthenticationInformation" | "AuthorizationFailure" if is_anonymous => {
                Error { lacks_permission: request.url.query().is_some(), hint: HINT.into(), ..error }
            }
            "AuthorizationPermissionMismatch" | "AuthorizationResourceTypeMismatch" => {
                Error { lacks_permission: true, ..error }
            }
            // The signature covers the name of its blob or directory, so for anything else it does not match.
            "AuthenticationFailed" if credential.as_deref().is_some_and(is_narrow_sas) => {
                let hint = "the SAS token opens only the blob or the directory that it was made for; check the URL, \
                            and whether the token has expired";
                Error { lacks_permission: true, hint: hint.into(), ..error }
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
            "Md5Mismatch" => Error { kind: ErrorKind::Unreachable, ..error.with_retry(Retry::Later) },
            "BlobArchived" => Error { kind: ErrorKind::AccessDenied, hint: "rehydrate it first".into(), ..error },
            "APINotImplemented" => Error { kind: ErrorKind::Unsupported, ..error.with_retry(Retry::Never) },
            _ => error,
        };
        let secret = match credential.as_deref() {
            Some(AzureCredential::BearerToken(token)) => Some(token.as_str()),
            Some(sas) => sas_parameter(sas, "sig"),
            None => None,
        };
        with_store_message(error, refusal, secret.as_slice())
    }
}

/// The parameter `name` of `credential`, if that is a SAS token.
fn sas_parameter<'a>(credential: &'a AzureCredential, name: &str) -> Option<&'a str> {
    let AzureCredential::SASToken(pairs) = credential else { return None };
    pairs.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}

/// Whether `credential` is a SAS token for less than a whole container.
fn is_narrow_sas(credential: &AzureCredential) -> bool {
    sas_parameter(credential, "sr").is_some_and(|resource| resource != "c")
}
