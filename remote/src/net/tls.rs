//! The settings of TLS: whom to trust, and how to decrypt.

use std::sync::{Arc, LazyLock};

use rustls::ClientConfig;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls_platform_verifier::Verifier;

use super::gcm::{decrypting_with_ring, is_ring_faster};
use crate::error::{Error, Result, root_cause};
use crate::settings::variable;

/// The settings for a client that trusts the system's certificates. Reading those takes a while.
pub(super) fn trusting_the_system() -> Result<ClientConfig> {
    let provider = provider();
    let verifier = Verifier::new_with_extra_roots(extra_certificates()?, provider.clone()).map_err(setup_error)?;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(setup_error)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = builder.with_no_client_auth();
    // HTTP/2 would put all ranges on one TCP connection.
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(config)
}

/// The settings for a client that never uses TLS.
pub(super) fn trusting_nobody() -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(builder.map_err(setup_error)?.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth())
}

pub(super) fn setup_error(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    let hint = "install the system's CA certificates, or name a PEM file in SSL_CERT_FILE";
    Error::argument(format!("cannot set up TLS: {}", root_cause(&error)), hint).with_source(error)
}

/// The certificates in `AWS_CA_BUNDLE`. They are added to the system's, whereas `SSL_CERT_FILE` replaces those.
fn extra_certificates() -> Result<Vec<CertificateDer<'static>>> {
    // Images often point both variables at the system's bundle, which is slow to parse twice.
    let bundle = variable("AWS_CA_BUNDLE").filter(|path| Some(path) != variable("SSL_CERT_FILE").as_ref());
    let Some(path) = bundle else { return Ok(Vec::new()) };
    CertificateDer::pem_file_iter(&path).and_then(Iterator::collect).map_err(|error| {
        let message = format!("cannot read the certificates in `{path}`: {}", root_cause(&error));
        Error::argument(message, "point AWS_CA_BUNDLE at a PEM file").with_source(error)
    })
}

/// The cryptography that the program has installed for rustls, or else the fastest for this processor.
fn provider() -> Arc<CryptoProvider> {
    static FASTEST: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = aws_lc_rs::default_provider();
        if is_ring_faster() {
            provider.cipher_suites = provider.cipher_suites.into_iter().map(decrypting_with_ring).collect();
        }
        Arc::new(provider)
    });
    CryptoProvider::get_default().unwrap_or_else(|| &FASTEST).clone()
}
