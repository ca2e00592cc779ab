//! Web addresses that people copy from a browser, and the URLs of stores that they stand for.
//!
//! A page of the hub or of a cloud's console is never a model, so it is translated or refused before any request.
//! An address that may work as plain HTTP is tried as that, and its other spelling only goes into the hint of a
//! failure.

use percent_encoding::percent_decode_str;
use url::Url;

use super::hub;
use crate::error::{Error, Result};
use crate::secrets::find_signed_query;

const HUB_HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];
/// Paths on the hub that look like `org/name`, and are not.
const HUB_SECTIONS: [&str; 7] = ["api", "blog", "collections", "docs", "organizations", "papers", "settings"];
/// On a mirror's host, a path like `a/b` with one of these endings is a plain file and not a model's page.
const FILE_ENDINGS: [&str; 9] = [".safetensors", ".json", ".mega", ".megakv", ".gguf", ".bin", ".pt", ".pth", ".ckpt"];

/// The kinds of address on the hub.
#[derive(Debug, PartialEq)]
enum HubUrl {
    /// The page of a repository, or of a folder or a file in it, with its `hf://` spelling.
    Page(String),
    /// Anything else in a repository, such as a download link, with the nearest `hf://` spelling.
    Other(String),
    /// The page of one of the hub's storage buckets.
    Bucket,
}

/// The `hf://` URL for `text`, if that is the page of a repository on the hub. `None` if `text` is to be taken as it
/// is. Fails for a page that cannot be read at all.
pub(super) fn resolve_page(text: &str) -> Result<Option<String>> {
    let Some(url) = unsigned_web_address(text) else { return Ok(None) };
    if let Some(spelling) = console_spelling(&url) {
        let message = "the URL is a page of a cloud's console, which only a browser can read";
        return Err(Error::argument(message, format!("write it as `{spelling}`")));
    }
    match classify_hub_url(&url, hub::endpoint().ok().as_ref()) {
        Some(HubUrl::Page(spelling)) => Ok(Some(spelling)),
        Some(HubUrl::Bucket) => Err(hub::bucket_error()),
        Some(HubUrl::Other(_)) | None => Ok(None),
    }
}

/// Advice on how else to write the web address `text`, for the hint of a failure to read it as plain HTTP.
pub fn advice_on_url(text: &str) -> Option<String> {
    let url = unsigned_web_address(text)?;
    let spelling = match classify_hub_url(&url, hub::endpoint().ok().as_ref()) {
        Some(HubUrl::Other(spelling)) => spelling,
        Some(_) => return None,
        None if HUB_HOSTS.contains(&url.host_str()?) => "hf://org/name".into(),
        None => bucket_spelling(&url)?,
    };
    Some(format!("plain HTTP has no listings and sends no credentials, so write it as `{spelling}`"))
}

/// Whether `url` is on the hub's own hosts, or on that of the mirror in `HF_ENDPOINT`.
pub(super) fn is_on_hub(url: &Url) -> bool {
    url.host_str().is_some_and(|host| HUB_HOSTS.contains(&host))
        || hub::endpoint().is_ok_and(|endpoint| endpoint.origin() == url.origin())
}

/// Parses `text` if it is a web address without credentials. One that has credentials is meant exactly as it is.
fn unsigned_web_address(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
    let has_credentials = !url.username().is_empty() || url.password().is_some() || find_signed_query(text).is_some();
    (!has_credentials).then_some(url)
}

fn decoded(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

/// What `url` is on the hub, if it is there. `endpoint` is the configured hub, which may be a mirror below some path.
fn classify_hub_url(url: &Url, endpoint: Option<&Url>) -> Option<HubUrl> {
    let is_public_hub = HUB_HOSTS.contains(&url.host_str()?);
    let path = if is_public_hub {
        url.path()
    } else {
        let base = endpoint.filter(|endpoint| endpoint.origin() == url.origin())?.path();
        url.path().strip_prefix(base.trim_end_matches('/'))?
    };
    let parts: Vec<_> = path.strip_prefix('/')?.split('/').filter(|part| !part.is_empty()).collect();
    let (kind, parts) = match &parts[..] {
        ["buckets", _, _] if is_public_hub => return Some(HubUrl::Bucket),
        ["buckets", _, _, "tree", ..] => return Some(HubUrl::Bucket),
        ["buckets", ..] => return None,
        // A mirror's host may well have a plain folder with such a name.
        ["models", rest @ ..] if is_public_hub => (String::new(), rest),
        ["models", ..] => return None,
        [kind, rest @ ..] if hub::OTHER_KINDS.contains(kind) => {
            if !is_public_hub && !matches!(rest, [_, _, "tree" | "blob" | "resolve", ..]) {
                return None;
            }
            (format!("{kind}/"), rest)
        }
        all => (String::new(), all),
    };
    let [org, name, rest @ ..] = parts else { return None };
    // The oldest models have no organisation in their addresses.
    if HUB_SECTIONS.contains(org) || ["tree", "blob", "resolve", "raw"].contains(name) {
        return None;
    }
    let repository = format!("hf://{kind}{org}/{}", name.trim_end_matches(".git"));
    let spell = |revision: &str, path: &[&str]| {
        let revision = if revision == "main" { String::new() } else { format!("@{revision}") };
        let path: String = path.iter().map(|part| format!("/{}", decoded(part))).collect();
        format!("{repository}{revision}{path}")
    };
    Some(match rest {
        [] if !is_public_hub && FILE_ENDINGS.iter().any(|ending| name.ends_with(ending)) => return None,
        [] => HubUrl::Page(spell("main", &[])),
        ["tree" | "blob" | "blame" | "commit", revision, path @ ..] => HubUrl::Page(spell(revision, path)),
        ["resolve" | "raw", revision, path @ ..] => HubUrl::Other(spell(revision, path)),
        _ => HubUrl::Other(spell("main", &[])),
    })
}

/// The `s3://` or `gs://` URL for `url`, if that is the page of a bucket or an object in AWS's or Google's console.
fn console_spelling(url: &Url) -> Option<String> {
    let host = url.host_str()?;
    if host == "console.aws.amazon.com" || host.ends_with(".console.aws.amazon.com") {
        let path = url.path().strip_prefix("/s3/buckets/").or(url.path().strip_prefix("/s3/object/"))?;
        let (bucket, in_path) = path.split_once('/').unwrap_or((path, ""));
        let in_query = url.query_pairs().find(|(name, _)| name == "prefix").map(|(_, key)| key.into_owned());
        return Some(format!("s3://{bucket}/{}", in_query.unwrap_or_else(|| decoded(in_path))));
    }
    let path = url.path().strip_prefix("/storage/browser/").filter(|_| host == "console.cloud.google.com")?;
    // The page's own state follows a semicolon.
    Some(format!("gs://{}", decoded(path.trim_start_matches("_details/").split(';').next()?)))
}

/// The `s3://`, `gs://` or `az://` URL for `url`, if that is on a cloud's endpoint. The bucket may be in its host or in
/// its path.
fn bucket_spelling(url: &Url) -> Option<String> {
    let (host, path) = (url.host_str()?, decoded(url.path().trim_start_matches('/')));
    let (scheme, bucket) = if let Some(rest) = host.trim_end_matches(".cn").strip_suffix(".amazonaws.com") {
        // As in `bucket.s3.region`, `bucket.s3-region` and `s3.dualstack.region`. A bucket's name may have dots.
        let labels: Vec<_> = rest.split('.').collect();
        let service = labels.iter().rposition(|label| *label == "s3" || label.starts_with("s3-"))?;
        ("s3", labels[..service].join("."))
    } else if ["storage.googleapis.com", "storage.cloud.google.com"].contains(&host) {
        ("gs", String::new())
    } else if let Some(bucket) = host.strip_suffix(".storage.googleapis.com") {
        ("gs", bucket.into())
    } else if host.ends_with(".blob.core.windows.net") {
        ("az", String::new())
    } else {
        return None;
    };
    match (bucket.is_empty(), path.is_empty()) {
        (true, true) => None,
        (true, false) => Some(format!("{scheme}://{path}")),
        (false, _) => Some(format!("{scheme}://{bucket}/{path}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        Url::parse(text).unwrap()
    }

    #[test]
    fn pages_of_the_hub_are_told_from_its_downloads() {
        let page = |spelling: &str| Some(HubUrl::Page(spelling.into()));
        for (text, link) in [
            ("https://huggingface.co/o/n?library=transformers#usage", page("hf://o/n")),
            ("https://hf.co/o/n.git", page("hf://o/n")),
            ("https://huggingface.co/o/n.gguf", page("hf://o/n.gguf")),
            ("https://huggingface.co/o/n/tree/refs%2Fpr%2F3/a%20b", page("hf://o/n@refs%2Fpr%2F3/a b")),
            ("https://mirror/hub/o/n/blob/v1/m.gguf", page("hf://o/n@v1/m.gguf")),
            ("https://huggingface.co/o/n/resolve/main/m.gguf", Some(HubUrl::Other("hf://o/n/m.gguf".into()))),
            ("https://huggingface.co/spaces/o/n", page("hf://spaces/o/n")),
            ("https://huggingface.co/models/o/n/tree/refs/pr/3", page("hf://o/n@refs/pr/3")),
            ("https://hf.co/datasets/o/n/resolve/main/m", Some(HubUrl::Other("hf://datasets/o/n/m".into()))),
            ("https://huggingface.co/buckets/o/n/tree/a", Some(HubUrl::Bucket)),
            ("https://huggingface.co/buckets/o/n/resolve/m.gguf", None),
            ("https://mirror/hub/models/o/n", None),
            ("https://huggingface.co/gpt2/resolve/main/m.gguf", None),
            ("https://mirror/hub/files/m.gguf", None),
            ("https://mirror/hubris/o/n", None),
            ("https://other/hub/o/n", None),
        ] {
            assert_eq!(classify_hub_url(&url(text), Some(&url("https://mirror/hub/"))), link, "{text}");
        }
    }

    #[test]
    fn buckets_are_found_in_hosts_and_paths() {
        for (text, spelling) in [
            ("https://my.s3.b.s3.dualstack.eu-west-1.amazonaws.com/a%20b/", Some("s3://my.s3.b/a b/")),
            ("https://s3-models.s3-us-west-2.amazonaws.com/m", Some("s3://s3-models/m")),
            ("https://s3.cn-north-1.amazonaws.com.cn/b/m", Some("s3://b/m")),
            ("https://storage.googleapis.com/b/m", Some("gs://b/m")),
            ("https://account.blob.core.windows.net/c/m", Some("az://c/m")),
            ("https://api.execute-api.us-east-1.amazonaws.com/m", None),
        ] {
            assert_eq!(bucket_spelling(&url(text)).as_deref(), spelling, "{text}");
        }
    }
}
