//! MEGA's signatures: a statement about the payload's hash, signed with a certificate for code signing.

use base64::Engine;
use rustls_pki_types::{SignatureVerificationAlgorithm, UnixTime};
use serde::Serialize;
use serde_json::Value;
use webpki::EndEntityCert;
use x509_cert::TbsCertificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix;

use super::shard::Shard;
use crate::format::PAYLOAD_SHA256;
use crate::format::signature::{CODE_SIGNING, Roots, certificates};
use crate::{Error, ErrorKind, Result};

/// How each line of the signed statement starts.
const STATEMENT: [&str; 8] = [
    "MEGA-TRUST-v1",
    "format_version=1",
    "artifact_kind=model",
    "publisher=",
    "model_id=",
    "payload_sha256=",
    "created_at=",
    "expires_at=",
];

/// What the signer of a weight file has stated. It covers the payload, but not the header or the index.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Signature {
    /// The subject of the signer's certificate.
    pub publisher: String,
    /// The signer's name for the model.
    pub model_id: String,
    /// In Unix seconds.
    pub created_at: u64,
    /// In Unix seconds.
    pub expires_at: u64,
}

/// Why a weight file is not trusted.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Distrust {
    /// A code for programs, as megatensors has them: `unsigned`, `untrusted_issuer`, `hash_mismatch` and so on.
    pub risk: &'static str,
    /// In words for people.
    pub reason: String,
}

impl Distrust {
    /// For a signed file whose payload does not have the hash that is signed.
    pub(crate) fn hash_mismatch(error: &Error) -> Self {
        distrust("hash_mismatch", error.to_string())
    }
}

fn distrust(risk: &'static str, reason: impl Into<String>) -> Distrust {
    Distrust { risk, reason: reason.into() }
}

/// The certificates that a signature must lead to.
pub(crate) struct TrustedRoots(Roots);

impl TrustedRoots {
    pub fn parse(pem: &[u8]) -> Result<Self> {
        Roots::parse(pem).map(Self)
    }

    /// Like [`check`](Self::check), but a shard that is not trusted is an error.
    pub(super) fn require_signature(&self, shard: &Shard) -> Result<()> {
        self.check(shard).map(drop).map_err(|Distrust { reason, .. }| {
            let hint = "check that the roots are the publisher's, and get a signed copy from them";
            Error::new(ErrorKind::AccessDenied, format!("`{}` is not trusted: {reason}", shard.file.label), hint)
        })
    }

    /// Checks the signature in the header. It is for the caller to check that the payload has the hash that is signed.
    pub fn check(&self, shard: &Shard) -> Result<Signature, Distrust> {
        let (metadata, now) = (&shard.header.metadata, UnixTime::now());
        let field = |key: &str| metadata.get(&format!("mega.trust.{key}")).and_then(Value::as_str).unwrap_or_default();
        // Other formats can have the keys, but nothing would check their payloads.
        if field("signature.statement").is_empty() || shard.header.payload_checks.is_empty() {
            return Err(distrust("unsigned", "it is not signed"));
        }
        let pems = [field("certificate.leaf_pem"), field("certificate.chain_pem")].join("\n");
        let chain = certificates(pems.as_bytes()).filter(|_| field("certificate.format") == "x509-pem-v1");
        let unreadable = || distrust("unsupported_certificate_format", "its certificate cannot be read");
        let (der, intermediates) = chain.as_deref().and_then(<[_]>::split_first).ok_or_else(unreadable)?;
        let leaf = EndEntityCert::try_from(der).map_err(|_| unreadable())?;
        let details = x509_cert::Certificate::from_der(der).map_err(|_| unreadable())?;

        let value = base64::prelude::BASE64_STANDARD.decode(field("signature.value")).unwrap_or_default();
        let statement = field("signature.statement");
        let fits = |algorithm: &_| leaf.verify_signature(*algorithm, statement.as_bytes(), &value).is_ok();
        if !algorithms_named(field("signature.algorithm"))?.iter().any(fits) {
            return Err(distrust("signature_invalid", "its signature does not fit its statement"));
        }
        let malformed = || distrust("statement_invalid", "its signed statement is malformed");
        let (signature, hash) = parse_statement(statement).ok_or_else(malformed)?;
        let recorded = metadata.get(PAYLOAD_SHA256).and_then(Value::as_str);
        if !recorded.is_some_and(|recorded| recorded.eq_ignore_ascii_case(hash)) {
            return Err(distrust("hash_mismatch", "its signature is for another payload"));
        }
        if now.as_secs() < signature.created_at {
            return Err(distrust("statement_not_yet_valid", "its signature is dated in the future"));
        }
        if now.as_secs() >= signature.expires_at {
            return Err(distrust("statement_expired", "its signature has expired"));
        }
        check_leaf(details.tbs_certificate(), &signature.publisher)?;
        self.0.check_chain(&leaf, intermediates).map_err(|reason| distrust("untrusted_issuer", reason))?;
        Ok(signature)
    }
}

fn check_leaf(leaf: &TbsCertificate, publisher: &str) -> Result<(), Distrust> {
    let signs = matches!(leaf.get_extension::<pkix::KeyUsage>(), Ok(Some((_, usage))) if usage.digital_signature());
    let purposes = leaf.get_extension::<pkix::ExtendedKeyUsage>().ok().flatten();
    if !signs || !purposes.is_some_and(|(_, purposes)| purposes.0.contains(&CODE_SIGNING)) {
        return Err(distrust("certificate_policy_invalid", "its certificate is not for digital signatures on code"));
    }
    // A name can be spelled in several ways.
    let subject = leaf.subject().to_string();
    if !publisher.parse::<x509_cert::name::Name>().is_ok_and(|stated| stated.to_string() == subject) {
        let reason = format!("it names the publisher `{publisher}`, and its certificate is for `{subject}`");
        return Err(distrust("publisher_certificate_mismatch", reason));
    }
    Ok(())
}

fn algorithms_named(name: &str) -> Result<Vec<&'static dyn SignatureVerificationAlgorithm>, Distrust> {
    use webpki::aws_lc_rs::*;
    Ok(match name {
        "" | "sha256-rsa-pss" => vec![RSA_PSS_2048_8192_SHA256_LEGACY_KEY],
        "sha256-rsa-pkcs1" | "sha256-rsa" => vec![RSA_PKCS1_2048_8192_SHA256],
        "sha256-ecdsa" => vec![ECDSA_P256_SHA256, ECDSA_P384_SHA256, ECDSA_P521_SHA256],
        _ => return Err(distrust("signature_invalid", format!("it is signed by the unknown algorithm `{name}`"))),
    })
}

/// What the signed statement says, and the hash that it gives for the payload.
fn parse_statement(statement: &str) -> Option<(Signature, &str)> {
    let lines: [&str; 8] = statement.strip_suffix('\n')?.split('\n').collect::<Vec<_>>().try_into().ok()?;
    let values =
        lines.iter().zip(STATEMENT).map(|(line, start)| line.strip_prefix(start)).collect::<Option<Vec<_>>>()?;
    let ["", "", "", publisher, model_id, hash, created_at, expires_at] = values[..] else { return None };
    let (created_at, expires_at) = (created_at.parse().ok()?, expires_at.parse().ok()?);
    let signature = Signature { publisher: publisher.into(), model_id: model_id.into(), created_at, expires_at };
    (!publisher.is_empty() && !model_id.is_empty()).then_some((signature, hash))
}
