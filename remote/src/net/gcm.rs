//! AES-GCM by ring, for the processors on which it decrypts faster than AWS-LC.

use ring::aead::{self, Aad, LessSafeKey, UnboundKey};
use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter, Nonce,
    Tls13AeadAlgorithm, UnsupportedOperationError, make_tls13_aad,
};
use rustls::{CipherSuite, ConnectionTrafficSecrets, SupportedCipherSuite, Tls13CipherSuite};

/// AWS-LC uses the vector AES instructions only along with AVX-512. ring uses them with AVX2, which is all that AMD's
/// Zen 3 has, and takes about 40% less time there.
pub(super) fn is_ring_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// `suite` with ring to decrypt, if it is AES-GCM for TLS 1.3.
///
/// rustls has such suites behind its feature `ring`. But with two providers compiled in, it panics in any part of the
/// program that does not name one.
pub(super) fn decrypting_with_ring(suite: SupportedCipherSuite) -> SupportedCipherSuite {
    let (usual, algorithm) = match (suite.tls13(), suite.suite()) {
        (Some(usual), CipherSuite::TLS13_AES_128_GCM_SHA256) => (usual, &aead::AES_128_GCM),
        (Some(usual), CipherSuite::TLS13_AES_256_GCM_SHA384) => (usual, &aead::AES_256_GCM),
        _ => return suite,
    };
    let aead_alg = Box::leak(Box::new(RingGcm { usual: usual.aead_alg, algorithm }));
    let common = CipherSuiteCommon { ..usual.common };
    SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite { common, aead_alg, ..*usual })))
}

struct RingGcm {
    /// It does all but decrypt.
    usual: &'static dyn Tls13AeadAlgorithm,
    algorithm: &'static aead::Algorithm,
}

impl Tls13AeadAlgorithm for RingGcm {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        self.usual.encrypter(key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        let key = UnboundKey::new(self.algorithm, key.as_ref()).expect("rustls makes keys of `key_len` bytes");
        Box::new(RingDecrypter { key: LessSafeKey::new(key), iv })
    }

    fn key_len(&self) -> usize {
        self.algorithm.key_len()
    }

    fn extract_keys(&self, key: AeadKey, iv: Iv) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        self.usual.extract_keys(key, iv)
    }
}

struct RingDecrypter {
    key: LessSafeKey,
    iv: Iv,
}

impl MessageDecrypter for RingDecrypter {
    fn decrypt<'a>(
        &mut self,
        mut record: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, rustls::Error> {
        let nonce = aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, sequence).0);
        let header = Aad::from(make_tls13_aad(record.payload.len()));
        let opened = self.key.open_in_place(nonce, header, &mut record.payload);
        let len = opened.map_err(|_| rustls::Error::DecryptError)?.len();
        record.payload.truncate(len);
        record.into_tls13_unpadded_message()
    }
}

#[cfg(test)]
mod tests {
    use rustls::crypto::aws_lc_rs;
    use rustls::crypto::cipher::OutboundPlainMessage;
    use rustls::{ContentType, ProtocolVersion};

    use super::*;

    #[test]
    fn ring_opens_what_aws_lc_has_sealed_and_nothing_else() {
        let usual = aws_lc_rs::cipher_suite::TLS13_AES_256_GCM_SHA384;
        let [sealer, opener] = [usual, decrypting_with_ring(usual)].map(|suite| suite.tls13().unwrap().aead_alg);
        let (typ, version, text) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2, [5; 1000]);
        let plain = OutboundPlainMessage { typ, version, payload: text[..].into() };
        let sealed = sealer.encrypter([1; 32].into(), [2; 12].into()).encrypt(plain, 7).unwrap().encode();
        let open = |mut bytes: Vec<u8>, sequence| {
            let mut decrypter = opener.decrypter([1; 32].into(), [2; 12].into());
            decrypter
                .decrypt(InboundOpaqueMessage::new(typ, version, &mut bytes), sequence)
                .map(|it| it.payload.to_vec())
        };
        let record = sealed[5..].to_vec();
        assert_eq!(open(record.clone(), 7), Ok(text.to_vec()));
        let mut flipped = record.clone();
        flipped[500] ^= 1;
        for (bytes, sequence) in [(flipped, 7), (record[..9].to_vec(), 7), (record, 8)] {
            assert_eq!(open(bytes, sequence), Err(rustls::Error::DecryptError));
        }
    }
}
