//! HDFS, through its REST API. That has neither ranges nor ETags, so each read is turned into a reply that does: it is
//! opened at its offset, and the file's status is asked for afterwards, which shows what was opened.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use percent_encoding::percent_decode_str;
use reqwest::Response;
use serde::Deserialize;
use url::Url;

use super::{Request, Store, Wire, check_listing_length, encode_path, variable};
use crate::reply::{Refusal, asked_range, header, made_reply, origin};
use crate::transport::failure;
use crate::{Client, Error, ErrorKind, Listing, ObjectInfo, Result, Version, is_html};

/// Hadoop 3's, without and with TLS.
const PORTS: [u16; 2] = [9870, 9871];

pub(super) struct Cluster {
    scheme: &'static str,
    namenode: Url,
    /// The query's parameter that says who asks, and its description.
    caller: Option<(&'static str, String, String)>,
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

#[derive(Deserialize)]
struct Statuses<T> {
    #[serde(rename = "FileStatus", alias = "FileStatuses")]
    inner: T,
}

impl Status {
    /// Overwriting makes a new file, and appending or truncating changes the length.
    fn tag(&self) -> String {
        format!("{}-{}-{}", self.file_id.unwrap_or_default(), self.modification_time, self.length)
    }
}

impl Cluster {
    /// `text` is `[user@]host[:port]/path`. As in Hadoop's tools, the path is taken as it is typed.
    pub fn locate(client: &Client, is_secure: bool, text: &str) -> Result<(Self, String)> {
        let (scheme, transport) = if is_secure { ("swebhdfs", "https") } else { ("webhdfs", "http") };
        let (authority, path) = text.split_once('/').unwrap_or((text, ""));
        let invalid = || {
            Error::argument(
                format!("the {scheme}:// URL is not valid"),
                format!("write it like {scheme}://host:9870/folder/"),
            )
        };
        let given = Url::parse(&format!("{scheme}://{authority}")).ok();
        let given = given.filter(|url| url.password().is_none() && url.query().is_none()).ok_or_else(invalid)?;
        let (host, port) =
            (given.host_str().ok_or_else(invalid)?, given.port().unwrap_or(PORTS[usize::from(is_secure)]));
        let namenode = Url::parse(&format!("{transport}://{host}:{port}")).map_err(|_| invalid())?;
        let user =
            Some(percent_decode_str(given.username()).decode_utf8_lossy().into_owned()).filter(|user| !user.is_empty());
        let user = user
            .or_else(|| variable("HADOOP_USER_NAME"))
            .map(|user| ("user.name", user.clone(), format!("as `{user}`")));
        let token =
            variable("WEBHDFS_TOKEN").map(|token| ("delegation", token, "credentials from WEBHDFS_TOKEN".into()));
        Ok((Self { scheme, namenode, caller: token.filter(|_| !client.settings().anonymous).or(user) }, path.into()))
    }

    fn ask(&self, mut url: Url, operation: &str, numbers: &[(&str, u64)]) -> Request {
        let mut query = url.query_pairs_mut();
        query.clear().append_pair("op", operation).extend_pairs(numbers.iter().map(|(name, n)| (name, n.to_string())));
        query.extend_pairs(self.caller.iter().map(|(name, value, _)| (name, value)));
        drop(query);
        Request::anonymous(url)
    }

    fn url(&self, path: &str) -> Url {
        super::below(&self.namenode, &format!("webhdfs/v1/{}", encode_path(path)))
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

    /// One with no query is a read.
    async fn request(&self, path: &str, _: Option<&Version>) -> Result<Request> {
        Ok(Request::anonymous(self.url(path)))
    }

    async fn exchange(&self, wire: Wire<'_>, request: &Request, headers: &HeaderMap) -> Result<Response> {
        let (url, none) = (&request.url, &HeaderMap::new());
        if url.query().is_some() {
            return wire.send(request, headers).await;
        }
        let part = asked_range(headers).map(|range| vec![("offset", range.start), ("length", range.end - range.start)]);
        let opened = wire.send(&self.ask(url.clone(), "OPEN", &part.unwrap_or_default()), none).await?;
        if opened.status() == 404 {
            return Ok(opened);
        }
        let described = wire.send(&self.ask(url.clone(), "GETFILESTATUS", &[]), none).await?;
        if !described.status().is_success() {
            return Ok(described);
        }
        let body = described.bytes().await.map_err(|error| failure(wire.subject, url, error))?;
        let unreadable = |_| match is_html(&body) {
            true => Error::html(wire.subject, &origin(url)),
            false => Error::broken(wire.subject, &origin(url), "a status that cannot be read"),
        };
        let status = serde_json::from_slice::<Statuses<Status>>(&body).map_err(unreadable)?.inner;
        // A datanode also refuses an offset past the end, which the status explains better.
        let (mut reply, range) = made_reply(url, headers, &status.tag(), status.length);
        let body = match range {
            None => Vec::new().into(),
            Some(_) if opened.status() != 200 => return Ok(opened),
            Some(_) if header(opened.headers(), CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html")) => {
                return Err(Error::html(wire.subject, &origin(opened.url())));
            }
            Some(range) if opened.content_length().is_some_and(|length| length != range.end - range.start) => {
                return Err(Error::broken(
                    wire.subject,
                    &origin(opened.url()),
                    "a reply of another length than was asked for",
                ));
            }
            Some(_) => {
                // The request lasts for as long as this does.
                reply.extensions_mut().into_iter().for_each(|kept| kept.extend(opened.extensions().clone()));
                reqwest::Body::from(opened)
            }
        };
        Ok(reply.body(body).expect("the headers are valid").into())
    }

    async fn list(&self, client: &Client, folder: &str) -> Result<Option<Listing>> {
        let (subject, address) = (self.display(folder), async || Ok(self.ask(self.url(folder), "LISTSTATUS", &[])));
        let parse =
            |body: &[u8]| serde_json::from_slice::<Statuses<Statuses<Vec<Status>>>>(body).map_err(|e| e.to_string());
        let statuses = match client.document(self, &subject, &address, parse).await {
            Err(error) if error.forbidden => return Ok(None),
            Err(error) if error.has_code("FileNotFoundException") => Vec::new(),
            listed => listed?.0.inner.inner,
        };
        check_listing_length(statuses.len(), &subject)?;
        let mut listing = Listing::default();
        // A file lists itself, with no name.
        for status in
            statuses.into_iter().filter(|status| !status.path_suffix.is_empty() && !status.path_suffix.contains('/'))
        {
            let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(status.modification_time));
            let (version, size, name) = (Version::ListedEtag(status.tag()), status.length, status.path_suffix);
            match &*status.r#type {
                "DIRECTORY" => listing.folders.push(name),
                "FILE" => listing.files.push(ObjectInfo::new(name, size, version, modified)),
                _ => {}
            }
        }
        Ok(Some(listing))
    }

    async fn explain(&self, _: &Request, refusal: &Refusal<'_>) -> Error {
        let error = refusal.error(self.caller.as_ref().map_or("no credentials", |(.., who)| who));
        match refusal.code.as_deref().unwrap_or_default() {
            "AccessControlException" => Error { forbidden: true, ..error },
            "StandbyException" => Error {
                kind: ErrorKind::Unreachable,
                hint: "this namenode is the standby; name the active one".into(),
                ..error
            },
            // Hadoop answers 403 for any failure of I/O.
            "RetriableException" | "SafeModeException" | "BlockMissingException" | "IOException" => Error {
                kind: ErrorKind::Unreachable,
                hint: "try again later; what was fetched is kept".into(),
                ..error.retry(crate::error::Retry::Later)
            },
            _ if error.kind == ErrorKind::AccessDenied => Error {
                hint: "set HADOOP_USER_NAME, or with Kerberos WEBHDFS_TOKEN to a valid delegation token".into(),
                ..error
            },
            _ => error,
        }
    }
}
