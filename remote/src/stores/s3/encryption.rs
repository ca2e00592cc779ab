//! Server-side encryption and ACLs: which requests carry which headers.
//!
//! S3's own keys (SSE-S3), KMS keys and an ACL are named only when an object is made. A customer's key (SSE-C) goes
//! with every request that touches the object's bytes. S3 refuses it for an object that is not encrypted with one, and
//! listings do not say which those are. So a read is first sent with the key, and after such a refusal without it.

use std::collections::HashSet;
use std::sync::Mutex;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use md5::{Digest, Md5};
use url::Url;

use crate::error::{Error, Result};
use crate::net::reply::header;
use crate::net::request::{StoreRequest, headers};
use crate::settings::{S3WriteOptions, variable};
use crate::util::locked;

pub(super) const KEY_VARIABLE: &str = "MEGA_S3_SSE_C_KEY";
pub(super) const COPY_SOURCE: &str = "x-amz-copy-source";
const SSE: &str = "x-amz-server-side-encryption";
const KMS_KEY_ID: &str = "x-amz-server-side-encryption-aws-kms-key-id";
/// The headers of a customer's key: its algorithm, the key itself, and its MD5.
const KEY_HEADERS: [&str; 3] = [
    "x-amz-server-side-encryption-customer-algorithm",
    "x-amz-server-side-encryption-customer-key",
    "x-amz-server-side-encryption-customer-key-md5",
];
/// The same headers for the source of a copy.
const SOURCE_KEY_HEADERS: [&str; 3] = [
    "x-amz-copy-source-server-side-encryption-customer-algorithm",
    "x-amz-copy-source-server-side-encryption-customer-key",
    "x-amz-copy-source-server-side-encryption-customer-key-md5",
];
const KINDS: [&str; 3] = ["AES256", "aws:kms", "aws:kms:dsse"];
const ACLS: [&str; 7] = [
    "private",
    "bucket-owner-full-control",
    "bucket-owner-read",
    "authenticated-read",
    "aws-exec-read",
    "public-read",
    "public-read-write",
];

pub(super) struct Encryption {
    /// The headers for SSE-S3 or SSE-KMS.
    pub managed: HeaderMap,
    acl: HeaderMap,
    /// The values for [`KEY_HEADERS`], if there is a customer's key.
    customer_key: Option<[HeaderValue; 3]>,
    /// The objects that the store has said are not encrypted with a customer's key, as [`object_read_by`] names them.
    without_key: Mutex<HashSet<String>>,
}

impl Encryption {
    /// `endpoint` is `None` for AWS itself.
    pub fn load(options: &S3WriteOptions, endpoint: Option<&Url>) -> Result<Self> {
        let kms_key_id = options.sse_kms_key_id.clone();
        let kind = options.sse.as_deref().or(kms_key_id.as_ref().map(|_| "aws:kms"));
        let kind = kind.map(|text| one_of("MEGA_S3_SSE", text, &KINDS)).transpose()?;
        let acl = options.acl.as_deref().map(|text| one_of("MEGA_S3_ACL", text, &ACLS)).transpose()?;
        if kms_key_id.as_ref().is_some_and(|id| id.is_empty() || !id.bytes().all(|c| c.is_ascii_graphic())) {
            return Err(Error::argument("MEGA_S3_SSE_KMS_KEY_ID is not valid", "give the key's id, ARN or alias"));
        }
        if kms_key_id.is_some() && kind == Some("AES256") {
            return Err(Error::argument("MEGA_S3_SSE=AES256 takes no KMS key", "set MEGA_S3_SSE=aws:kms"));
        }
        let customer_key = variable(KEY_VARIABLE).map(|text| parse_key(&text)).transpose()?;
        if customer_key.is_some() && kind.is_some() {
            let message = format!("{KEY_VARIABLE} cannot be combined with MEGA_S3_SSE or a KMS key");
            return Err(Error::argument(message, "an object has one kind of encryption; unset the other"));
        }
        if customer_key.is_some() && endpoint.is_some_and(|url| url.scheme() != "https") {
            let message = format!("the key in {KEY_VARIABLE} is not sent to an endpoint without TLS");
            return Err(Error::argument(message, "use an https:// endpoint, or unset it"));
        }
        let named = HeaderName::from_static;
        Ok(Self {
            managed: headers([(named(SSE), kind.map(Into::into)), (named(KMS_KEY_ID), kms_key_id)]),
            acl: headers([(named("x-amz-acl"), acl.map(Into::into))]),
            customer_key,
            without_key: Mutex::default(),
        })
    }

    /// The headers of a request that makes an object.
    pub fn new_object_headers(&self) -> HeaderMap {
        let mut headers = self.managed.clone();
        headers.extend(self.acl.clone());
        self.add_key(&mut headers, KEY_HEADERS);
        headers
    }

    /// Adds what `request` needs, which is about an object. `may_have_key` is false if the objects of its bucket cannot
    /// be encrypted with a customer's key. Writes carry it all the same, so that they fail instead of going without.
    pub fn add_headers(&self, request: &mut StoreRequest, may_have_key: bool) {
        if let Some((object, key_headers)) = object_read_by(request)
            && may_have_key
            && !locked(&self.without_key).contains(&object)
        {
            self.add_key(&mut request.credentials, key_headers);
        }
        match *request.method() {
            Method::DELETE => {}
            _ if is_about_upload(request) => self.add_key(&mut request.credentials, KEY_HEADERS),
            Method::PUT | Method::POST => request.credentials.extend(self.new_object_headers()),
            _ => {}
        }
    }

    fn add_key(&self, headers: &mut HeaderMap, names: [&'static str; 3]) {
        for (name, value) in names.into_iter().zip(self.customer_key.iter().flatten()) {
            headers.insert(name, value.clone());
        }
    }

    /// Notes whether the object that `request` reads `needs_key`. Returns whether the request did otherwise, and so is
    /// worth sending again.
    pub fn learn(&self, request: &StoreRequest, needs_key: bool) -> bool {
        let Some((object, [_, key_header, _])) = object_read_by(request) else { return false };
        if self.customer_key.is_none() || request.credentials.contains_key(key_header) == needs_key {
            return false;
        }
        let mut without_key = locked(&self.without_key);
        if needs_key {
            without_key.remove(&object);
        } else {
            without_key.insert(object);
        }
        true
    }

    /// The customer's key as it is sent, if there is one.
    pub fn secret(&self) -> Option<&str> {
        self.customer_key.as_ref()?[1].to_str().ok()
    }
}

fn is_about_upload(request: &StoreRequest) -> bool {
    request.url.query_pairs().any(|(name, _)| name == "uploadId")
}

/// Text that names the stored object that `request` reads or copies from, and the headers for that object's key.
fn object_read_by(request: &StoreRequest) -> Option<(String, [&'static str; 3])> {
    if let Some(source) = header(&request.credentials, COPY_SOURCE) {
        return Some((source.into(), SOURCE_KEY_HEADERS));
    }
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD) && !is_about_upload(request);
    is_read.then(|| (request.url[..url::Position::AfterPath].into(), KEY_HEADERS))
}

/// The one of `choices` that `text` names. The error does not repeat `text`, which may be a misplaced key.
fn one_of(setting: &str, text: &str, choices: &[&'static str]) -> Result<&'static str> {
    let invalid = || Error::argument(format!("{setting} is not valid"), format!("give one of {}", choices.join(", ")));
    choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(text)).ok_or_else(invalid)
}

/// The values for [`KEY_HEADERS`], from a key in base64.
fn parse_key(text: &str) -> Result<[HeaderValue; 3]> {
    let Some(key) = BASE64.decode(text).ok().filter(|key| key.len() == 32) else {
        let hint = "give the 256-bit key as `openssl rand -base64 32` prints one";
        return Err(Error::argument(format!("{KEY_VARIABLE} is not 32 bytes in base64"), hint));
    };
    let secret = |bytes: &[u8]| {
        let mut value = HeaderValue::try_from(BASE64.encode(bytes)).expect("base64 is text");
        value.set_sensitive(true);
        value
    };
    Ok([HeaderValue::from_static("AES256"), secret(&key), secret(&Md5::digest(&key))])
}
