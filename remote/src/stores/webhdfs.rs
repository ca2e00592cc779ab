//! HDFS, through its REST API.
//!
//! That API has neither ranges nor ETags, so each read is turned into a reply that has both. The file is opened at the
//! offset, and its status is asked for afterwards. If that still shows the expected version, so did the opened file.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use percent_encoding::percent_decode_str;
use reqwest::Response;
use serde::Deserialize;
use url::Url;

use super::call::fetch_parsed;
use super::store::{Store, check_listing_length};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::{below, encode_path, origin};
use crate::net::refusal::Refusal;
use crate::net::reply::{asked_range, emulate_reply, header, is_html};
use crate::net::request::StoreRequest;
use crate::net::session::Session;
use crate::net::transport::{RequestSender, explain_failure};
use crate::settings::{Settings, variable};
use crate::version::{Listing, ObjectInfo, Version};

/// Hadoop 3's default ports.
const HTTP_PORT: u16 = 9870;
const HTTPS_PORT: u16 = 9871;

/// An HDFS cluster.
pub(super) struct Cluster {
    /// `webhdfs` or `swebhdfs`.
    scheme: &'static str,
    namenode: Url,
    caller: Option<Caller>,
}

/// The query parameter that tells the cluster who is asking.
struct Caller {
    parameter: &'static str,
    value: String,
    /// What messages say about it.
    description: String,
}

impl Caller {
    /// A delegation token if there is one, or else the user in `url`, or else the one in the environment.
    fn find(settings: &Settings, url: &Url) -> Option<Self> {
        if let Some(token) = variable("WEBHDFS_TOKEN").filter(|_| !settings.anonymous) {
            let description = "credentials from WEBHDFS_TOKEN".into();
            return Some(Self { parameter: "delegation", value: token, description });
        }
        let in_url = percent_decode_str(url.username()).decode_utf8_lossy().into_owned();
        let user = if in_url.is_empty() { variable("HADOOP_USER_NAME")? } else { in_url };
        Some(Self { parameter: "user.name", description: format!("as `{user}`"), value: user })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    path_suffix: String,
    r#type: String,
    length: u64,
    modification_time: u64,
    file_id: Option<u64>,
}

/// The object that Hadoop wraps a status, or a list of them, in.
#[derive(Deserialize)]
struct Statuses<T> {
    #[serde(rename = "FileStatus", alias = "FileStatuses")]
    inner: T,
}

impl Status {
    /// What stands for the file's ETag. Overwriting gives it a new id, and appending or truncating changes its length.
    fn tag(&self) -> String {
        format!("{}-{}-{}", self.file_id.unwrap_or_default(), self.modification_time, self.length)
    }
}

impl Cluster {
    /// The cluster and the path that `text` names, which is `[user@]host[:port]/path`. As in Hadoop's own tools, the
    /// path is not percent-decoded.
    pub fn locate(settings: &Settings, has_tls: bool, text: &str) -> Result<(Self, String)> {
        let (scheme, web_scheme, default_port) =
            if has_tls { ("swebhdfs", "https", HTTPS_PORT) } else { ("webhdfs", "http", HTTP_PORT) };
        let (authority, path) = text.split_once('/').unwrap_or((text, ""));
        let invalid = || {
            let hint = format!("write it like {scheme}://host:9870/folder/");
            Error::argument(format!("the {scheme}:// URL is not valid"), hint)
        };
        let given = Url::parse(&format!("{scheme}://{authority}")).map_err(|error| invalid().with_source(error))?;
        if given.password().is_some() || given.query().is_some() {
            return Err(invalid());
        }
        let host = given.host_str().ok_or_else(invalid)?;
        let port = given.port().unwrap_or(default_port);
        let namenode =
            Url::parse(&format!("{web_scheme}://{host}:{port}")).map_err(|error| invalid().with_source(error))?;
        Ok((Self { scheme, namenode, caller: Caller::find(settings, &given) }, path.into()))
    }

    /// A request for `operation` on the file at `url`, with these numeric `parameters`.
    fn operation(&self, mut url: Url, operation: &str, parameters: &[(&str, u64)]) -> StoreRequest {
        let mut query = url.query_pairs_mut();
        query.clear().append_pair("op", operation);
        for (name, number) in parameters {
            query.append_pair(name, &number.to_string());
        }
        if let Some(caller) = &self.caller {
            query.append_pair(caller.parameter, &caller.value);
        }
        drop(query);
        StoreRequest::anonymous(url)
    }

    fn url(&self, path: &str) -> Url {
        below(&self.namenode, &format!("webhdfs/v1/{}", encode_path(path)))
    }
}

#[async_trait]
impl Store for Cluster {
    fn display(&self, path: &str) -> String {
        let (host, port) = (self.namenode.host_str(), self.namenode.port_or_known_default());
        format!("{}://{}:{}/{path}", self.scheme, host.unwrap_or_default(), port.unwrap_or_default())
    }

    fn identity(&self, path: &str) -> String {
        self.display(path)
    }

    /// The request has no query, by which `exchange` knows that it is a read.
    async fn request(&self, path: &str, _: Option<&Version>) -> Result<StoreRequest> {
        Ok(StoreRequest::anonymous(self.url(path)))
    }

    async fn exchange(
        &self,
        sender: RequestSender<'_>,
        request: &StoreRequest,
        headers: &HeaderMap,
    ) -> Result<Response> {
        let url = &request.url;
        let no_headers = &HeaderMap::new();
        if url.query().is_some() {
            return sender.send(request, headers).await;
        }
        let part = asked_range(headers).map(|range| vec![("offset", range.start), ("length", range.end - range.start)]);
        let opened = sender.send(&self.operation(url.clone(), "OPEN", &part.unwrap_or_default()), no_headers).await?;
        if opened.status() == 404 {
            return Ok(opened);
        }
        let described = sender.send(&self.operation(url.clone(), "GETFILESTATUS", &[]), no_headers).await?;
        if !described.status().is_success() {
            return Ok(described);
        }
        let body = described.bytes().await.map_err(|error| explain_failure(sender.subject, url, error))?;
        let unreadable = |_| {
            if is_html(&body) {
                Error::html(sender.subject, &origin(url))
            } else {
                Error::broken(sender.subject, &origin(url), "a status that cannot be read")
            }
        };
        let status = serde_json::from_slice::<Statuses<Status>>(&body).map_err(unreadable)?.inner;
        // The status is looked at before a datanode's refusal, since it explains an offset past the end better.
        let (mut reply, range) = emulate_reply(url, headers, &status.tag(), status.length);
        let body = match range {
            None => Vec::new().into(),
            Some(_) if opened.status() != 200 => return Ok(opened),
            Some(_) if header(opened.headers(), CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html")) => {
                return Err(Error::html(sender.subject, &origin(opened.url())));
            }
            Some(range) if opened.content_length().is_some_and(|length| length != range.end - range.start) => {
                let cause = "a reply of another length than was asked for";
                return Err(Error::broken(sender.subject, &origin(opened.url()), cause));
            }
            Some(_) => {
                // The extensions hold what counts the request as under way, which must last as long as the body.
                if let Some(extensions) = reply.extensions_mut() {
                    extensions.extend(opened.extensions().clone());
                }
                reqwest::Body::from(opened)
            }
        };
        Ok(reply.body(body).expect("the headers are valid").into())
    }

    async fn list(&self, session: &Session, folder: &str) -> Result<Option<Listing>> {
        let subject = self.display(folder);
        let address = || std::future::ready(Ok(self.operation(self.url(folder), "LISTSTATUS", &[])));
        let parse =
            |body: &[u8]| serde_json::from_slice::<Statuses<Statuses<Vec<Status>>>>(body).map_err(|e| e.to_string());
        let statuses = match fetch_parsed(session, self, &subject, address, parse).await {
            Err(error) if error.lacks_permission => return Ok(None),
            Err(error) if error.has_code("FileNotFoundException") => Vec::new(),
            listed => listed?.value.inner.inner,
        };
        check_listing_length(statuses.len(), &subject)?;
        let mut listing = Listing::default();
        for status in statuses {
            // The listing of a file holds that file itself, without a name.
            if status.path_suffix.is_empty() || status.path_suffix.contains('/') {
                continue;
            }
            let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(status.modification_time));
            let version = Version::ListedEtag(status.tag());
            match &*status.r#type {
                "DIRECTORY" => listing.folders.push(status.path_suffix),
                "FILE" => listing.files.push(ObjectInfo::new(status.path_suffix, status.length, version, modified)),
                _ => {}
            }
        }
        Ok(Some(listing))
    }

    async fn explain(&self, _: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        let error = refusal.error(self.caller.as_ref().map_or("no credentials", |caller| &caller.description));
        match refusal.code.as_deref().unwrap_or_default() {
            "AccessControlException" => Error { lacks_permission: true, ..error },
            "StandbyException" => Error {
                kind: ErrorKind::Unreachable,
                hint: "this namenode is the standby; name the active one".into(),
                ..error
            },
            // Hadoop answers 403 for any failure of I/O.
            "RetriableException" | "SafeModeException" | "BlockMissingException" | "IOException" => Error {
                kind: ErrorKind::Unreachable,
                hint: "try again later; what was fetched is kept".into(),
                ..error.with_retry(Retry::Later)
            },
            _ if error.kind == ErrorKind::AccessDenied => Error {
                hint: "set HADOOP_USER_NAME, or with Kerberos WEBHDFS_TOKEN to a valid delegation token".into(),
                ..error
            },
            _ => error,
        }
    }
}
