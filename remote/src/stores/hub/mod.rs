//! The Hugging Face hub.
//!
//! A revision is resolved to a commit once, and files are asked for at that commit. So all files are of one version,
//! even if the branch moves meanwhile.
//!
//! The hub allows only so many requests in five minutes. A source costs one call to its API for the commit, and one for
//! each folder. The reply about the commit can name all files too, but may be cut short without saying so.

mod address;
mod environment;
mod tree;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use http::header::{AUTHORIZATION, LINK};
use http::{HeaderMap, HeaderValue};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use url::Url;

pub(crate) use self::address::is_download_link;
use self::address::{Address, is_revision};
pub(super) use self::address::{OTHER_KINDS, bucket_error};
pub(crate) use self::environment::Login;
pub(super) use self::environment::{endpoint, offline_variable};
pub(crate) use self::tree::Listings;
use self::tree::{TreeEntry, is_hex};
use super::call::fetch_parsed;
use super::store::{Store, check_listing_length};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::{below, encode, encode_path};
use crate::net::refusal::Refusal;
use crate::net::reply::header;
use crate::net::request::StoreRequest;
use crate::net::session::Session;
use crate::settings::Settings;
use crate::version::{Listing, ObjectInfo, Version};

/// One revision of a repository on the hub.
pub(super) struct Repository {
    endpoint: Url,
    /// `org/name` for a model, and `kind/org/name` for any other repository.
    name: String,
    revision: String,
    login: Login,
    credentials: HeaderMap,
    /// Whether the hub has refused the saved login, which is then no longer sent. A login by the browser expires, and
    /// the hub refuses such a token even for public repositories.
    is_logged_out: AtomicBool,
    /// The commit that `revision` stands for, once it is known.
    commit: OnceCell<String>,
    listings: Arc<Listings>,
    offline_variable: Option<&'static str>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

/// The error for a request that the hub has refused with 429, since the quota of `who` is used up.
pub(super) fn rate_limit_error(refusal: &Refusal<'_>, who: &str, has_token: bool) -> Error {
    let (remark, hint) = if has_token {
        ("", "try again in five minutes, or copy the model to a bucket with `mega push`; what was fetched is kept")
    } else {
        (", which is higher with HF_TOKEN set,", "set HF_TOKEN, or try again in five minutes; what was fetched is kept")
    };
    let what = format!("the hub's rate limit{remark} holds up `{}`", refusal.subject);
    Error::new(ErrorKind::Throttled, refusal.describe(&what, who), hint).with_retry(Retry::Later)
}

impl Repository {
    /// The repository and the path that `text` names, which is a URL without its `hf://`.
    pub fn locate(settings: &Settings, listings: &Arc<Listings>, text: &str) -> Result<(Self, String)> {
        let Address { repository: name, revision, path } = Address::parse(text)?;
        let login = Login::find(settings);
        let mut credentials = HeaderMap::new();
        if let Some(token) = login.token() {
            let mut value = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
                Error::argument(format!("{} has characters that no token has", login.describe()), "copy it again")
            })?;
            value.set_sensitive(true);
            credentials.insert(AUTHORIZATION, value);
        }
        let repository = Self {
            endpoint: endpoint()?,
            name,
            commit: commit_if_given(&revision),
            revision,
            login,
            credentials,
            is_logged_out: AtomicBool::new(false),
            listings: listings.clone(),
            offline_variable: offline_variable(),
        };
        Ok((repository, path))
    }

    /// Which token is sent, for messages.
    fn who(&self) -> &'static str {
        if self.is_logged_out.load(Relaxed) {
            "no token, since the saved login was refused"
        } else {
            self.login.describe()
        }
    }

    fn access_hint(&self) -> &'static str {
        if self.is_logged_out.load(Relaxed) {
            "the saved login may have expired; run `hf auth login`, or set HF_TOKEN"
        } else if matches!(self.login, Login::Disabled) {
            "check the name; for a private or gated model, set HF_TOKEN and unset HF_HUB_DISABLE_IMPLICIT_TOKEN"
        } else {
            "check the name; for a private or gated model, accept its terms and set HF_TOKEN"
        }
    }

    /// A GET of `url`, which carries the token only if it goes to the hub itself.
    fn address(&self, url: Url) -> StoreRequest {
        let sends_token = url.origin() == self.endpoint.origin() && !self.is_logged_out.load(Relaxed);
        let credentials = if sends_token { self.credentials.clone() } else { HeaderMap::new() };
        StoreRequest { url, credentials, write: None }
    }

    /// The API's address for `route` of this repository.
    fn api(&self, route: &str) -> Url {
        let is_model = self.name.matches('/').count() == 1;
        below(&self.endpoint, &format!("api/{}{}/{route}", if is_model { "models/" } else { "" }, self.name))
    }

    /// Fetches one page of a reply of the API. Also returns the address of the next page, if there is one.
    async fn page<T: DeserializeOwned>(&self, session: &Session, url: Url, subject: &str) -> Result<(T, Option<Url>)> {
        let parse = |body: &[u8]| serde_json::from_slice(body).map_err(|error| error.to_string());
        let address = || std::future::ready(Ok(self.address(url.clone())));
        let reply = fetch_parsed(session, self, subject, address, parse).await?;
        if self.is_logged_out.load(Relaxed) {
            session.announce("the hub has refused the saved login, so no token is sent; `hf auth login` renews it");
        }
        Ok((reply.value, next_page(&reply.headers, &reply.url)))
    }

    /// The commit that the revision stands for. The hub is asked only once.
    async fn commit(&self, session: &Session) -> Result<&String> {
        let url = self.api(&format!("revision/{}", encode(&self.revision)));
        let subject = self.display("");
        self.commit.get_or_try_init(|| async { Ok(self.page::<Revision>(session, url, &subject).await?.0.sha) }).await
    }

    /// Asks the hub what is directly in `folder` at `commit`.
    async fn fetch_listing(&self, session: &Session, commit: &str, folder: &str) -> Result<Listing> {
        let subject = self.display(folder);
        let route = format!("tree/{}/{}", encode(commit), encode_path(folder));
        let mut next = Some(self.api(route.trim_end_matches('/')));
        let mut seen = 0;
        let mut listing = Listing::default();
        while let Some(url) = next {
            let items: Vec<TreeEntry>;
            (items, next) = self.page(session, url, &subject).await?;
            // Each page counts for at least 100 names, so that an endless run of empty pages fails too.
            seen += items.len().max(100);
            check_listing_length(seen, &subject)?;
            for item in items {
                let Some(name) = item.path.strip_prefix(folder).filter(|name| !name.contains('/')) else { continue };
                if !item.is_file() {
                    listing.folders.push(name.into());
                    continue;
                }
                let Some((size, digest)) = item.size_and_digest() else {
                    let message = format!("`{subject}` is gated, and is not open to this request ({})", self.who());
                    return Err(Error::new(ErrorKind::AccessDenied, message, self.access_hint()));
                };
                let version = Version::Commit { commit: commit.into(), digest };
                listing.files.push(ObjectInfo::new(name.into(), size, version, None));
            }
        }
        Ok(listing)
    }
}

/// The commit, if `revision` is a whole commit id already.
fn commit_if_given(revision: &str) -> OnceCell<String> {
    OnceCell::new_with(is_hex(revision, 40).then(|| revision.into()))
}

/// The address of the next page, from the `Link` header of a `reply` that came from `url`.
fn next_page(reply: &HeaderMap, url: &Url) -> Option<Url> {
    let link = header(reply, LINK)?.split(',').find(|link| link.contains("rel=\"next\""))?;
    let (_, rest) = link.split_once('<')?;
    let (target, _) = rest.split_once('>')?;
    url.join(target).ok()
}

#[async_trait]
impl Store for Repository {
    fn display(&self, path: &str) -> String {
        let revision = if self.revision == "main" { String::new() } else { format!("@{}", self.revision) };
        format!("hf://{}{revision}{}{path}", self.name, if path.is_empty() { "" } else { "/" })
    }

    fn identity(&self, path: &str) -> String {
        below(&self.endpoint, &format!("{}/{}", self.name, encode_path(path))).into()
    }

    fn endpoint(&self) -> Option<Url> {
        Some(self.endpoint.clone())
    }

    fn revision(&self) -> &str {
        &self.revision
    }

    fn at_revision(&self, revision: &str) -> Option<Arc<dyn Store>> {
        if !is_revision(revision) {
            return None;
        }
        Some(Arc::new(Self {
            endpoint: self.endpoint.clone(),
            name: self.name.clone(),
            revision: revision.into(),
            login: self.login.clone(),
            credentials: self.credentials.clone(),
            is_logged_out: AtomicBool::new(self.is_logged_out.load(Relaxed)),
            commit: commit_if_given(revision),
            listings: self.listings.clone(),
            offline_variable: self.offline_variable,
        }))
    }

    fn has_commits(&self) -> bool {
        true
    }

    fn has_download_links(&self) -> bool {
        true
    }

    fn offline_variable(&self) -> Option<&'static str> {
        self.offline_variable
    }

    async fn request(&self, path: &str, version: Option<&Version>) -> Result<StoreRequest> {
        let at = if let Some(Version::Commit { commit, .. }) = version { commit } else { &self.revision };
        Ok(self.address(below(&self.endpoint, &format!("{}/resolve/{}/{}", self.name, encode(at), encode_path(path)))))
    }

    async fn list(&self, session: &Session, folder: &str) -> Result<Option<Listing>> {
        let commit = self.commit(session).await?;
        let listing = self.listings.of(self.display(""), commit, folder);
        Ok(Some(listing.get_or_try_init(|| self.fetch_listing(session, commit, folder)).await?.clone()))
    }

    async fn explain(&self, request: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        let is_from_cdn = request.url.origin() != self.endpoint.origin();
        let has_token = request.credentials.contains_key(AUTHORIZATION);
        let mut error = refusal.error(if is_from_cdn { "a URL that the hub has signed" } else { self.who() });
        match (refusal.status, error.kind) {
            (_, ErrorKind::AccessDenied) if is_from_cdn => {
                error.hint = "try again later, and check that no proxy or firewall blocks that host".into();
            }
            (429, _) if !is_from_cdn => return rate_limit_error(refusal, self.who(), has_token),
            (401, _) if has_token && matches!(self.login, Login::Saved(_)) => {
                self.is_logged_out.store(true, Relaxed);
                error.retry = Retry::Now;
            }
            (401, _) if has_token => {
                error.hint =
                    "the token may have expired; renew HF_TOKEN, or pass --anonymous for a public model".into();
            }
            (402, _) => {
                error.kind = ErrorKind::AccessDenied;
                error.hint = "the account may have used up its allowance for downloads; see its billing page".into();
            }
            (_, ErrorKind::AccessDenied) => error.hint = self.access_hint().into(),
            (_, ErrorKind::NotFound) => error.hint = "check the repository's name, the revision and the path".into(),
            _ => {}
        }
        error
    }
}
