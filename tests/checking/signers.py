"""Keys and certificates, and model signatures that the `model_signing` package makes with them."""

import dataclasses
import datetime
import functools
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID as Usage

PEM = serialization.Encoding.PEM
SIGNATURE = "model.sig"


@functools.cache
def key_of(name, kind):
    if kind == "rsa":
        return rsa.generate_private_key(65537, 2048)
    return ec.generate_private_key({"p256": ec.SECP256R1, "p384": ec.SECP384R1, "p521": ec.SECP521R1}[kind]())


@dataclasses.dataclass
class Party:
    """A certificate and its key. One without an issuer is a root."""

    name: str
    issuer: "Party | None" = None
    is_authority: bool = False
    kind: str = "p256"
    usage: x509.ObjectIdentifier | None = Usage.CODE_SIGNING
    signs: bool = True
    issues: bool = True
    days: tuple = (-10, 10)

    @property
    def key(self):
        return key_of(self.name, self.kind)

    @property
    def private_pem(self):
        return self.key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()

    @property
    def public_pem(self):
        return self.key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()

    @property
    def pem(self):
        """Its certificate."""
        issuer, today = self.issuer or self, datetime.datetime.now(datetime.UTC)
        names = [x509.Name.from_rfc4514_string(party.name) for party in (issuer, self)]
        builder = x509.CertificateBuilder(
            *names, self.key.public_key(), 7, *(today + datetime.timedelta(d) for d in self.days)
        )
        builder = builder.add_extension(x509.BasicConstraints(self.is_authority, None), True)
        bits = [self.signs, not self.signs, False, False, False, self.is_authority and self.issues, False, False, False]
        builder = builder.add_extension(x509.KeyUsage(*bits), True)
        if self.usage and not self.is_authority:
            builder = builder.add_extension(x509.ExtendedKeyUsage([self.usage]), False)
        return builder.sign(issuer.key, hashes.SHA256()).public_bytes(PEM).decode()


PUBLISHER = Party("CN=Publisher")
STRANGER = Party("CN=Stranger")


def sign_model(path, party=PUBLISHER, ignore=(), **hashing):
    """Writes `model.sig` in the folder `path`, or beside the file. A party with an issuer signs with its certificate.

    `hashing` is for the package's `use_file_serialization`, or with `shard_size` for `use_shard_serialization`.
    """
    # Imported late, since that takes a second, which each worker would spend on collecting the tests.
    import model_signing

    signature = (path if path.is_dir() else path.parent) / SIGNATURE
    signature.unlink(missing_ok=True)
    hasher = model_signing.hashing.Config()
    (hasher.use_shard_serialization if "shard_size" in hashing else hasher.use_file_serialization)(**hashing)
    hasher.set_ignored_paths(paths=ignore)
    with tempfile.TemporaryDirectory() as folder:
        key, certificate, chain = (Path(folder, name) for name in ("key", "certificate", "chain"))
        key.write_text(party.private_pem)
        signer = model_signing.signing.Config().set_hashing_config(hasher)
        if party.issuer:
            certificate.write_text(party.pem)
            chain.write_text(party.issuer.pem)
            signer.use_certificate_signer(private_key=key, signing_certificate=certificate, certificate_chain=[chain])
        else:
            signer.use_elliptic_key_signer(private_key=key)
        signer.sign(path, signature)
    return signature


def signed_by(*parties):
    """The flag that demands a signature by one of the keys of `parties`, by default the publisher's."""
    parties = parties or [PUBLISHER]
    path = Path("+".join(party.name.removeprefix("CN=") for party in parties) + ".pub")
    path.write_text("".join(party.public_pem for party in parties))
    return ["--signed-by", path.absolute()]
