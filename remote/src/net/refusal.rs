//! Replies in which a store refuses a request, and the errors that they mean in any store.

use http::header::WWW_AUTHENTICATE;
use reqwest::Response;
use url::Url;

use super::address::origin;
use super::reply::header;
use crate::error::{Error, ErrorKind, Retry};

/// The codes that AWS's own clients take for throttling, whatever the status. Several come with 400.
const THROTTLING_CODES: [&str; 14] = [
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
];

/// What a store has said in refusing a request. The rest of its reply may echo secrets, and is not kept.
pub(crate) struct Refusal<'a> {
    /// What errors call the file or folder that was asked for.
    pub subject: &'a str,
    /// Where the reply came from, after redirects.
    pub url: Url,
    pub status: u16,
    /// The store's own code for the error, such as `NoSuchKey`.
    pub code: Option<String>,
    /// The store's own words. They may echo a secret, so only `stores::quote` may put them into an error.
    pub message: Option<String>,
    /// The region that the store says the bucket is in.
    pub region: Option<String>,
    /// The `WWW-Authenticate` header, which says how to log in.
    pub challenge: Option<String>,
}

impl<'a> Refusal<'a> {
    /// Looks for a code, a message and a region in the headers of `response`, and in its `body`.
    pub fn parse(response: &Response, body: &[u8], subject: &'a str) -> Self {
        let body = String::from_utf8_lossy(body);
        let find = |header_name: &str, xml_tag: &str| {
            let in_xml = || Some(body.split_once(&format!("<{xml_tag}>"))?.1.split_once('<')?.0);
            header(response.headers(), header_name).or_else(in_xml).and_then(plain_word)
        };
        // Google, Hadoop and registries write JSON.
        let code_in_json = || {
            let json = serde_json::from_str::<serde_json::Value>(&body).ok()?;
            let pointers = ["/error/errors/0/reason", "/RemoteException/exception", "/errors/0/code"];
            plain_word(pointers.iter().find_map(|pointer| json.pointer(pointer)?.as_str())?)
        };
        Self {
            subject,
            url: response.url().clone(),
            status: response.status().as_u16(),
            code: find("x-error-code", "Code").or_else(|| find("x-ms-error-code", "Code")).or_else(code_in_json),
            message: find_message(&body),
            region: find("x-amz-bucket-region", "Region"),
            challenge: header(response.headers(), WWW_AUTHENTICATE).map(String::from),
        }
    }

    /// The error that the status implies, or a code for throttling. `who` says which credentials were sent.
    pub fn error(&self, who: &str) -> Error {
        let subject = self.subject;
        let status = if self.has_throttling_code() { 429 } else { self.status };
        let (kind, what, hint, retry) = match status {
            404 | 410 => (ErrorKind::NotFound, format!("`{subject}` was not found"), "check the URL", Retry::Never),
            401 | 403 => {
                let hint = "check the credentials and their permissions";
                (ErrorKind::AccessDenied, format!("access to `{subject}` was denied"), hint, Retry::Never)
            }
            429 | 503 => {
                let hint = "try again later, or lower MEGA_CONCURRENCY; what was fetched is kept";
                (ErrorKind::Throttled, format!("the store is throttling requests for `{subject}`"), hint, Retry::Later)
            }
            408 | 500 | 502 | 504.. => {
                let hint = "try again later; what was fetched is kept";
                (ErrorKind::Unreachable, format!("the store failed to serve `{subject}`"), hint, Retry::Later)
            }
            _ => {
                let hint = "check the URL and the endpoint";
                (ErrorKind::InvalidArgument, format!("the request for `{subject}` was rejected"), hint, Retry::Never)
            }
        };
        Error::new(kind, self.describe(&what, who), hint).with_retry(retry)
    }

    fn has_throttling_code(&self) -> bool {
        // S3 passes on the codes of its key service with a prefix.
        self.code.as_ref().is_some_and(|code| THROTTLING_CODES.contains(&code.trim_start_matches("KMS.")))
    }

    /// The error for a bucket that does not exist.
    pub fn no_bucket(&self, who: &str, hint: &str) -> Error {
        let what = format!("the bucket of `{}` does not exist", self.subject);
        Error::new(ErrorKind::NotFound, self.describe(&what, who), hint)
    }

    /// A message that says `what` happened, followed by the status, the code, the endpoint and `who` asked.
    pub fn describe(&self, what: &str, who: &str) -> String {
        let code = self.code.as_ref().map(|code| format!(" {code}")).unwrap_or_default();
        format!("{what} (HTTP {}{code} from {}; {who})", self.status, origin(&self.url))
    }
}

/// The message in an error's `body`, which is the XML of S3, Google or Azure, or the JSON of Google or a registry.
fn find_message(body: &str) -> Option<String> {
    if let Some((_, rest)) = body.split_once("<Message>") {
        return Some(quick_xml::escape::unescape(rest.split_once('<')?.0).ok()?.into_owned());
    }
    let json = serde_json::from_str::<serde_json::Value>(body).ok()?;
    Some(json.pointer("/error/message").or(json.pointer("/errors/0/message"))?.as_str()?.into())
}

/// `text`, if it is one short word that is safe to put in a message or a host name.
fn plain_word(text: &str) -> Option<String> {
    let is_word = (1..64).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    is_word.then(|| text.into())
}
