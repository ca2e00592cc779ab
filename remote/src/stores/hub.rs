//! The Hugging Face hub.
//!
//! A revision is resolved to a commit once, and files are asked for at that commit. So all files are of one version,
//! even if the branch moves meanwhile.

use std::path::PathBuf;

use async_trait::async_trait;
use http::header::{AUTHORIZATION, LINK};
use http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use url::Url;

use super::call::fetch_parsed;
use super::store::{Store, check_listing_length};
use crate::error::{Error, ErrorKind, Result};
use crate::net::address::{below, encode, encode_path, parse_endpoint};
use crate::net::refusal::Refusal;
use crate::net::reply::header;
use crate::net::request::StoreRequest;
use crate::net::session::Session;
use crate::settings::{Settings, variable};
use crate::version::{Digest, Listing, ObjectInfo, Version};

const ACCESS_HINT: &str = "check the name; for a private or gated model, accept its terms and set HF_TOKEN";

/// One revision of a model on the hub.
pub(super) struct Repository {
    endpoint: Url,
    name: String,
    revision: String,
    credentials: HeaderMap,
    /// Where the token came from, for messages.
    who: &'static str,
    /// The commit that `revision` stands for, once it is known.
    commit: OnceCell<String>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

/// The first segments of the addresses of repositories that are not models.
pub(super) const NOT_MODELS: [&str; 2] = ["datasets", "spaces"];

pub(super) fn not_a_model() -> Error {
    let message = "the hub's datasets and spaces cannot be listed; only its models can";
    let hint = "give a public file's download link, like https://huggingface.co/datasets/org/name/resolve/main/FILE";
    Error::new(ErrorKind::Unsupported, message, hint)
}

/// The hub's address, or that of its mirror in `HF_ENDPOINT`.
pub(super) fn endpoint() -> Result<Url> {
    parse_endpoint(&variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()), "HF_ENDPOINT")
}

/// Splits `org/name[@revision][/path]` into the repository's name, the revision and the path.
fn parse(text: &str) -> Option<(String, String, String)> {
    let (org, rest) = text.split_once('/')?;
    let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
    let (revision, path) = match rest.strip_prefix('@') {
        Some(rest) => {
            // A revision like `refs/pr/3` has two slashes of its own.
            let slashes = if rest.starts_with("refs/") { 2 } else { 0 };
            rest.split_at(rest.match_indices('/').nth(slashes).map_or(rest.len(), |(at, _)| at))
        }
        None => ("main", rest),
    };
    let is_word = |part: &str| !part.trim_matches('.').is_empty() && encode(part) == part;
    let revision = percent_decode_str(revision).decode_utf8().ok()?;
    (is_word(org) && is_word(name) && !revision.trim_matches('.').is_empty())
        .then(|| (format!("{org}/{name}"), revision.into(), path.trim_start_matches('/').into()))
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// The user's token and a description of its source. It is looked for where the hub's own client looks.
pub(crate) fn token() -> Option<(String, &'static str)> {
    let named =
        [("HF_TOKEN", "the token in HF_TOKEN"), ("HUGGING_FACE_HUB_TOKEN", "the token in HUGGING_FACE_HUB_TOKEN")];
    if let Some(found) = named.into_iter().find_map(|(name, source)| Some((variable(name)?, source))) {
        return Some(found);
    }
    let path = |name| variable(name).map(PathBuf::from);
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = || path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    let saved = std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?).ok()?;
    let saved = saved.trim_start_matches('\u{feff}').trim();
    (!saved.is_empty()).then(|| (saved.into(), "the saved login"))
}

impl Repository {
    /// The repository and the path that `text` names, which is a URL without its `hf://`.
    pub fn locate(settings: &Settings, text: &str) -> Result<(Self, String)> {
        let invalid = || Error::argument("the hf:// URL is not valid", "write it like hf://org/name[@revision][/path]");
        let (name, revision, path) = parse(text).ok_or_else(invalid)?;
        if name.split_once('/').is_some_and(|(org, _)| NOT_MODELS.contains(&org)) {
            return Err(not_a_model());
        }
        let endpoint = endpoint()?;
        let mut credentials = HeaderMap::new();
        let mut who = "no token";
        if let Some((token, source)) = token().filter(|_| !settings.anonymous) {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Error::argument(format!("{source} has characters that no token has"), "copy it again"))?;
            value.set_sensitive(true);
            credentials.insert(AUTHORIZATION, value);
            who = source;
        }
        let commit = OnceCell::new_with(is_hex(&revision, 40).then(|| revision.clone()));
        Ok((Self { endpoint, name, revision, credentials, who, commit }, path))
    }

    /// A GET of `url`, which carries the token only if it goes to the hub itself.
    fn address(&self, url: Url) -> StoreRequest {
        let is_hub = url.origin() == self.endpoint.origin();
        StoreRequest { url, credentials: if is_hub { self.credentials.clone() } else { HeaderMap::new() }, write: None }
    }

    /// Fetches one page of a reply of the API. Also returns the address of the next page, if there is one.
    async fn page<T: DeserializeOwned>(&self, session: &Session, url: Url, subject: &str) -> Result<(T, Option<Url>)> {
        let parse = |body: &[u8]| serde_json::from_slice(body).map_err(|error| error.to_string());
        let address = || std::future::ready(Ok(self.address(url.clone())));
        let reply = fetch_parsed(session, self, subject, address, parse).await?;
        Ok((reply.value, next_page(&reply.headers, &reply.url)))
    }

    /// The commit that the revision stands for. The hub is asked only once.
    async fn commit(&self, session: &Session) -> Result<&String> {
        let url = below(&self.endpoint, &format!("api/models/{}/revision/{}", self.name, encode(&self.revision)));
        let subject = self.display("");
        self.commit.get_or_try_init(|| async { Ok(self.page::<Revision>(session, url, &subject).await?.0.sha) }).await
    }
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

    fn has_commits(&self) -> bool {
        true
    }

    async fn request(&self, path: &str, version: Option<&Version>) -> Result<StoreRequest> {
        let at = if let Some(Version::Commit { commit, .. }) = version { commit } else { &self.revision };
        Ok(self.address(below(&self.endpoint, &format!("{}/resolve/{}/{}", self.name, encode(at), encode_path(path)))))
    }

    async fn list(&self, session: &Session, folder: &str) -> Result<Option<Listing>> {
        let commit = self.commit(session).await?;
        let subject = self.display(folder);
        let tree = format!("api/models/{}/tree/{}/{}", self.name, encode(commit), encode_path(folder));
        let mut next = Some(below(&self.endpoint, tree.trim_end_matches('/')));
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
                if item.r#type != "file" {
                    listing.folders.push(name.into());
                    continue;
                }
                let (size, digest) = match item.lfs {
                    Some(lfs) if is_hex(&lfs.oid, 64) => (lfs.size, Digest::Sha256(lfs.oid)),
                    // The hub lists a gated repository to anyone, with the hashes starred out.
                    Some(_) => {
                        let message = format!("`{subject}` is gated, and {} does not open it", self.who);
                        return Err(Error::new(ErrorKind::AccessDenied, message, ACCESS_HINT));
                    }
                    None => (item.size, Digest::GitBlob(item.oid)),
                };
                let version = Version::Commit { commit: commit.clone(), digest };
                listing.files.push(ObjectInfo::new(name.into(), size, version, None));
            }
        }
        Ok(Some(listing))
    }

    async fn explain(&self, _: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        let mut error = refusal.error(self.who);
        match error.kind {
            ErrorKind::AccessDenied => error.hint = ACCESS_HINT.into(),
            ErrorKind::NotFound => error.hint = "check the repository's name, the revision and the path".into(),
            _ => {}
        }
        error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revisions_and_paths_are_told_apart() {
        for (text, revision, path) in [
            ("o/n", "main", ""),
            ("o/n/", "main", ""),
            ("o/n/a/b@c", "main", "a/b@c"),
            ("o/n@v1/a/", "v1", "a/"),
            ("o/n@refs/pr/3/a", "refs/pr/3", "a"),
            ("o/n@feature%2Fx", "feature/x", ""),
        ] {
            assert_eq!(parse(text), Some(("o/n".into(), revision.into(), path.into())), "{text}");
        }
        for bad in ["gpt2", "o/", "/n", "o/n@", "../n", "o/n@..", "o/n?x"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
