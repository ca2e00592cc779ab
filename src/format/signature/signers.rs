//! Who may sign a model: the public keys and the root certificates that the user has given.

use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{
    CertificateDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime,
};
use webpki::aws_lc_rs::{ECDSA_P256_SHA256, ECDSA_P384_SHA384, ECDSA_P521_SHA512};
use webpki::{EndEntityCert, KeyUsage, RawPublicKeyEntity, VerifiedPath};
use x509_cert::der::Decode;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::ext::pkix;
use x509_cert::spki::SubjectPublicKeyInfoRef;

use super::bundle::Bundle;
use crate::base::text::decode_text;
use crate::{Error, Result};

/// The purpose that a certificate for signing code states.
pub(crate) static CODE_SIGNING: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.3");
/// P-256, P-384 and P-521, which are all that the format allows.
const CURVES: [ObjectIdentifier; 3] = [
    ObjectIdentifier::new_unwrap("1.2.840.10045.3.1.7"),
    ObjectIdentifier::new_unwrap("1.3.132.0.34"),
    ObjectIdentifier::new_unwrap("1.3.132.0.35"),
];
/// Each curve goes with one hash.
static ALGORITHMS: [&dyn SignatureVerificationAlgorithm; 3] = [ECDSA_P256_SHA256, ECDSA_P384_SHA384, ECDSA_P521_SHA512];

/// PEM as an editor may have saved it, in the form that the parser takes.
fn normalized(pem: &[u8]) -> String {
    let text = decode_text(pem).unwrap_or_else(|| String::from_utf8_lossy(pem).into());
    text.split(['\r', '\n']).map(str::trim).collect::<Vec<_>>().join("\n")
}

/// The certificates in `pem`. `None` if it is not valid PEM.
pub(crate) fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(normalized(pem).as_bytes()).collect::<Result<_, _>>().ok()
}

/// The certificates that a signer's certificate must lead to.
pub(crate) struct Roots(Vec<TrustAnchor<'static>>);

impl Roots {
    /// Parses the trusted roots, of which there must be at least one.
    pub fn parse(pem: &[u8]) -> Result<Self> {
        let hint = "give one or more certificates, each starting with -----BEGIN CERTIFICATE-----";
        let invalid = || Error::argument("the trusted roots are not certificates in PEM", hint);
        Self::all_in(pem).filter(|roots| !roots.0.is_empty()).ok_or_else(invalid)
    }

    /// `None` if one of the certificates in `pem` cannot be read.
    fn all_in(pem: &[u8]) -> Option<Self> {
        let anchor =
            |root: &CertificateDer<'_>| webpki::anchor_from_trusted_cert(root).ok().map(|anchor| anchor.to_owned());
        certificates(pem)?.iter().map(anchor).collect::<Option<_>>().map(Self)
    }

    /// Checks that `leaf` leads to one of the roots, and that no certificate on the way has expired or is only for
    /// other purposes than signing code. The error says why not.
    pub fn check_chain(&self, leaf: &EndEntityCert<'_>, intermediates: &[CertificateDer<'_>]) -> Result<(), String> {
        let usage = KeyUsage::required_if_present(CODE_SIGNING.as_bytes());
        let now = UnixTime::now();
        let algorithms = webpki::ALL_VERIFICATION_ALGS;
        match leaf.verify_for_usage(algorithms, &self.0, intermediates, now, usage, None, Some(&check_issuers)) {
            Ok(_) => Ok(()),
            Err(webpki::Error::UnknownIssuer) => Err("its certificate does not lead to a trusted root".into()),
            Err(webpki::Error::CertExpired { .. }) => Err("its certificate has expired".into()),
            Err(webpki::Error::RequiredEkuNotFoundContext(_)) => Err("its certificate is not for signing code".into()),
            Err(webpki::Error::CaUsedAsEndEntity) => {
                Err("its certificate is an authority's, which may only sign other certificates".into())
            }
            Err(other) => Err(format!("its certificate is refused ({other})")),
        }
    }

    /// Checks that `bundle` was signed with a certificate that leads to one of the roots. The error says why not.
    pub fn check(&self, bundle: &Bundle) -> Result<(), String> {
        let Some((der, intermediates)) = bundle.certificates.split_first() else {
            return Err("it was made with a bare key, and not with a certificate".into());
        };
        let (Ok(leaf), Ok(details)) = (EndEntityCert::try_from(der), x509_cert::Certificate::from_der(der)) else {
            return Err("its certificate cannot be read".into());
        };
        self.check_chain(&leaf, intermediates)?;
        if !may_sign(details.tbs_certificate()) {
            return Err("its certificate is not for digital signatures".into());
        }
        let message = bundle.signed_message();
        if ALGORITHMS.iter().any(|algorithm| leaf.verify_signature(*algorithm, &message, &bundle.signature).is_ok()) {
            Ok(())
        } else {
            Err("it was not made with its certificate's key, or has been changed since".into())
        }
    }
}

/// Fails if the key usage of an intermediate in `path` leaves out signing certificates. webpki does not look at that.
fn check_issuers(path: &VerifiedPath<'_>) -> Result<(), webpki::Error> {
    for issuer in path.intermediate_certificates() {
        let details = x509_cert::Certificate::from_der(&issuer.der()).map_err(|_| webpki::Error::BadDer)?;
        let usage = details.tbs_certificate().get_extension::<pkix::KeyUsage>().map_err(|_| webpki::Error::BadDer)?;
        if usage.is_some_and(|(_, usage)| !usage.key_cert_sign()) {
            return Err(webpki::Error::EndEntityUsedAsCa);
        }
    }
    Ok(())
}

/// Whether `certificate` says that it is for digital signatures, or for signing code.
fn may_sign(certificate: &x509_cert::TbsCertificate) -> bool {
    let usage = certificate.get_extension::<pkix::KeyUsage>().ok().flatten();
    let purposes = certificate.get_extension::<pkix::ExtendedKeyUsage>().ok().flatten();
    usage.is_some_and(|(_, usage)| usage.digital_signature())
        || purposes.is_some_and(|(_, purposes)| purposes.0.contains(&CODE_SIGNING))
}

/// The public keys and the root certificates of `--signed-by`. Any one of them may vouch for a model.
pub(crate) struct Signers {
    keys: Vec<SubjectPublicKeyInfoDer<'static>>,
    roots: Roots,
}

impl Signers {
    /// Parses `pem`. No error repeats any of it, since a private key may have been given by mistake.
    pub fn parse(pem: &[u8]) -> Result<Self> {
        let text = normalized(pem);
        if text.contains("PRIVATE KEY-----") {
            let hint = "give its public key, which `openssl pkey -in KEY.pem -pubout` prints";
            return Err(Error::argument("the key to check signatures with is a private key", hint));
        }
        let invalid = || {
            let hint = "give a PEM file with -----BEGIN PUBLIC KEY----- or -----BEGIN CERTIFICATE-----";
            Error::argument("the key to check signatures with is not a public key or a certificate in PEM", hint)
        };
        let keys: Result<Vec<_>, _> = SubjectPublicKeyInfoDer::pem_slice_iter(text.as_bytes()).collect();
        let keys = keys.map_err(|_| invalid())?;
        for key in &keys {
            let info = SubjectPublicKeyInfoRef::from_der(key).map_err(|_| invalid())?;
            if !info.algorithm.parameters_oid().is_ok_and(|curve| CURVES.contains(&curve)) {
                let message = "the key to check signatures with is of a type that model signatures do not use";
                return Err(Error::argument(message, "give an ECDSA key on the curve P-256, P-384 or P-521"));
            }
        }
        let roots = Roots::all_in(pem).ok_or_else(invalid)?;
        if keys.is_empty() && roots.0.is_empty() { Err(invalid()) } else { Ok(Self { keys, roots }) }
    }

    /// Checks that one of them has signed `bundle`. The error says why not.
    pub fn check(&self, bundle: &Bundle) -> Result<(), String> {
        let message = bundle.signed_message();
        for key in &self.keys {
            let Ok(key) = RawPublicKeyEntity::try_from(key) else { continue };
            if ALGORITHMS.iter().any(|algorithm| key.verify_signature(*algorithm, &message, &bundle.signature).is_ok())
            {
                return Ok(());
            }
        }
        let may_be_by_certificate = !self.roots.0.is_empty() && !bundle.certificates.is_empty();
        if may_be_by_certificate || self.keys.is_empty() {
            self.roots.check(bundle)
        } else {
            Err("it was made with another key, or has been changed since".into())
        }
    }
}
