//! Signing a request to S3, which object_store does.

use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequestBody;

use crate::error::{Error, Result};
use crate::net::request::StoreRequest;

/// `request` with a signature by `keys`, which covers its headers and the SHA-256 of its body.
pub(super) fn sign(
    request: StoreRequest,
    keys: &AwsCredential,
    service: &str,
    region: &str,
    subject: &str,
) -> Result<StoreRequest> {
    let unsignable =
        |cause: String| Error::argument(format!("cannot sign a request for `{subject}`: {cause}"), "check the URL");
    let head = http::Request::builder().method(request.method()).uri(request.url.as_str());
    let signed = head.body(HttpRequestBody::empty());
    let mut signed = signed.map_err(|error| unsignable(error.to_string()).with_source(error))?;
    *signed.headers_mut() = request.credentials;
    let hash = request.write.as_ref().map(|(_, payload)| &payload.hash[..]);
    let authorized = AwsAuthorizer::new(keys, service, region).try_authorize(&mut signed, hash);
    authorized.map_err(|error| unsignable(error.to_string()).with_source(error))?;
    Ok(StoreRequest { credentials: signed.into_parts().0.headers, ..request })
}
