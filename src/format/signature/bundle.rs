//! The outer layers of `model.sig`: a Sigstore bundle, with a DSSE envelope around the signed statement.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls_pki_types::CertificateDer;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::base::text::decode_text;
use crate::{Error, ErrorKind, Result};

/// The name of the signature in the folder that it signs.
pub(crate) const SIGNATURE: &str = "model.sig";
/// The most bytes in a signature. It is enough for about 200,000 files.
pub(crate) const MAX_SIGNATURE_SIZE: u64 = 64 << 20;

const MEDIA_TYPES: [&str; 2] =
    ["application/vnd.dev.sigstore.bundle.v0.3+json", "application/vnd.dev.sigstore.bundle+json;version=0.3"];
const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
const MAX_CERTIFICATES: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    media_type: String,
    verification_material: Material,
    dsse_envelope: Envelope,
}

/// A signature by a key has only a hint here. That is not signed, so it is of no use.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Material {
    x509_certificate_chain: Option<Chain>,
    /// The short-lived certificate of a keyless signature.
    certificate: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Chain {
    certificates: Vec<Certificate>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Certificate {
    raw_bytes: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Envelope {
    payload: String,
    payload_type: String,
    signatures: Vec<EnvelopeSignature>,
}

#[derive(Deserialize)]
struct EnvelopeSignature {
    sig: String,
}

/// A parsed `model.sig`. Nothing in it has been verified.
pub(crate) struct Bundle {
    /// The statement.
    pub payload: Vec<u8>,
    pub(super) signature: Vec<u8>,
    /// The signer's certificate, and then those of its issuers. Empty for a signature by a bare key.
    pub(super) certificates: Vec<CertificateDer<'static>>,
}

/// The error for the file `label`, which breaks the format's rules in the way that `how` says.
pub(super) fn malformed(label: &str, how: impl std::fmt::Display) -> Error {
    let message = format!("`{label}` is not a valid model signature: {how}");
    Error::new(ErrorKind::InvalidFormat, message, "sign the model again with `model_signing`")
}

impl Bundle {
    /// Parses the file that messages call `label`.
    pub fn parse(bytes: &[u8], label: &str) -> Result<Self> {
        let text = decode_text(bytes).ok_or_else(|| malformed(label, "it is not text"))?;
        let Document { media_type, verification_material: material, dsse_envelope: envelope } =
            serde_json::from_str(&text).map_err(|error| malformed(label, describe_json_error(&error)))?;
        if material.certificate.is_some() {
            let message = format!("`{label}` is a keyless Sigstore signature, which mega cannot verify");
            let hint = "verify it with `model_signing verify sigstore`, then sign it with a key or a certificate";
            return Err(Error::new(ErrorKind::Unsupported, message, hint));
        }
        if !MEDIA_TYPES.contains(&&*media_type) {
            return Err(malformed(label, "it is not a Sigstore bundle of version 0.3"));
        }
        if envelope.payload_type != PAYLOAD_TYPE {
            return Err(malformed(label, "its payload is not an in-toto statement"));
        }
        let [signature] = &envelope.signatures[..] else {
            return Err(malformed(label, "its envelope must have exactly one signature"));
        };
        let chain = material.x509_certificate_chain.map(|chain| chain.certificates).unwrap_or_default();
        if chain.len() > MAX_CERTIFICATES {
            return Err(malformed(label, format_args!("it has more than {MAX_CERTIFICATES} certificates")));
        }

        let decode = |text: &str| BASE64_STANDARD.decode(text).map_err(|_| malformed(label, "a field is not Base64"));
        let mut certificates = Vec::new();
        for certificate in &chain {
            certificates.push(decode(&certificate.raw_bytes)?.into());
        }
        Ok(Self { payload: decode(&envelope.payload)?, signature: decode(&signature.sig)?, certificates })
    }

    /// The bytes that were signed: DSSE's "pre-authentication encoding" of the payload.
    pub(super) fn signed_message(&self) -> Vec<u8> {
        let start = format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), self.payload.len());
        [start.as_bytes(), &self.payload].concat()
    }
}

/// The start of `error`, which may quote a string of any length from the file.
pub(super) fn describe_json_error(error: &serde_json::Error) -> String {
    error.to_string().chars().take(200).collect()
}
