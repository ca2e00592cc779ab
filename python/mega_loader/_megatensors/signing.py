"""Signing local MEGA files. Checking a signature is native, and needs no `cryptography`."""

from __future__ import annotations

import base64
import dataclasses
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core.arguments import Source
from .._core.errors import InvalidArgumentError
from .._core.frameworks import require
from .._core.local import local_path
from .._core.session import Session
from .footer import open_mega
from .metadata import SHA256_KEY, resolve_artifacts, sha256_of
from .values import plain_metadata, whole_number

if TYPE_CHECKING:
    from typing_extensions import Self

_YEAR = 365 * 24 * 3600


@dataclasses.dataclass(frozen=True)
class SigningConfig:
    """`publisher` is the leaf's subject in RFC 2253 form. A signature lasts from now, for a year, unless told."""

    private_key_pem: str | bytes = dataclasses.field(repr=False)
    leaf_certificate_pem: str | bytes = dataclasses.field(repr=False)
    publisher: str
    model_id: str
    chain_pem: str | bytes = dataclasses.field(default="", repr=False)
    algorithm: str = "sha256-rsa-pss"
    created_at: int | None = None
    expires_at: int | None = None
    key_password: str | bytes | None = dataclasses.field(default=None, repr=False)
    generation: int = 1

    @classmethod
    def from_pem_bundle(
        cls,
        bundle_pem: str | bytes,
        *,
        model_id: str,
        key_password: str | bytes | None = None,
        algorithm: str = "sha256-rsa-pss",
        expires_at: int | None = None,
        generation: int = 1,
    ) -> Self:
        """From a key, its certificate and then any intermediates. The password defaults to `MEGA_SIGNING_PASSWORD`."""
        leaf, *chain = _certificates(bundle_pem, "the bundle")
        return cls(
            private_key_pem=bundle_pem,
            leaf_certificate_pem=_pem([leaf]),
            publisher=_subject(leaf),
            model_id=model_id,
            chain_pem=_pem(chain),
            algorithm=algorithm,
            expires_at=expires_at,
            key_password=os.environ.get("MEGA_SIGNING_PASSWORD") if key_password is None else key_password,
            generation=generation,
        )


def _bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _certificates(pem: str | bytes, what: str) -> list[Any]:
    require("cryptography", "signing")
    from cryptography import x509

    try:
        return x509.load_pem_x509_certificates(_bytes(pem))
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{what} holds no valid certificate", "give the PEM text, not its path") from None


def _pem(certificates: list[Any]) -> str:
    from cryptography.hazmat.primitives.serialization import Encoding

    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in certificates)


def _subject(certificate: Any) -> str:
    """Spelled as by OpenSSL, with whose spelling megatensors compares the publisher."""
    from cryptography.x509 import NameOID

    names = {
        NameOID.EMAIL_ADDRESS: "emailAddress",
        NameOID.SERIAL_NUMBER: "serialNumber",
        NameOID.STREET_ADDRESS: "street",
        NameOID.POSTAL_CODE: "postalCode",
        NameOID.BUSINESS_CATEGORY: "businessCategory",
    }
    text = certificate.subject.rfc4514_string(names)
    return "".join(chr(byte) if byte < 128 else f"\\{byte:02X}" for byte in text.encode())


class Signer:
    """A configuration that has been checked, so that a mistake shows before any file is written."""

    def __init__(self, config: SigningConfig) -> None:
        if not hasattr(config, "private_key_pem"):
            message = f"a signing configuration cannot be of type `{type(config).__name__}`"
            raise InvalidArgumentError(message, "give a mega_loader.SigningConfig")
        self._config = config
        # Parsed and written anew, so that a private key in the same text cannot end up in the model.
        self._leaf, *self._chain = _certificates(config.leaf_certificate_pem, "`leaf_certificate_pem`")
        self._chain += _certificates(config.chain_pem, "`chain_pem`") if config.chain_pem else []
        self._key = self._load_key()
        self._scheme = self._choose_scheme()
        self._check_usage()
        self._generation = whole_number(config.generation, "`generation`", 64, least=1)
        self._created = int(time.time() if config.created_at is None else config.created_at)
        self._expires = self._created + _YEAR if config.expires_at is None else int(config.expires_at)
        if self._expires <= self._created:
            raise InvalidArgumentError("the signature would never be valid", "put `expires_at` after `created_at`")
        for field, value in [("publisher", config.publisher), ("model_id", config.model_id)]:
            if not isinstance(value, str) or value.splitlines() != [value]:
                raise InvalidArgumentError(f"`{field}` cannot be {value!r}", "give one line of text")

    def sign(self, path: Path) -> None:
        """Appends a footer with the hash of the payload, the signature and the certificates."""
        with open_mega(path, writing=True) as file:
            # A signature must not vouch for bytes that the file's own checksums condemn.
            with Session({"signed_by": False}) as loader:
                loader.open([str(path)]).verify()
            entries = self._entries(sha256_of(file.payload()))
            file.append(plain_metadata(entries), self._generation)

    def _entries(self, digest: str) -> dict[str, str]:
        fields = {
            "format_version": 1,
            "artifact_kind": "model",
            "publisher": self._config.publisher,
            "model_id": self._config.model_id,
            "payload_sha256": digest,
            "created_at": self._created,
            "expires_at": self._expires,
        }
        statement = "MEGA-TRUST-v1\n" + "".join(f"{name}={value}\n" for name, value in fields.items())
        trust = {
            "certificate.format": "x509-pem-v1",
            "certificate.leaf_pem": _pem([self._leaf]),
            "certificate.chain_pem": _pem(self._chain),
            "signature.statement": statement,
            "signature.algorithm": self._config.algorithm,
            "signature.value": base64.b64encode(self._key.sign(statement.encode(), *self._scheme)).decode(),
        }
        return {SHA256_KEY: digest} | {f"mega.trust.{key}": value for key, value in trust.items()}

    def _load_key(self) -> Any:
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        password = self._config.key_password
        try:
            key = load_pem_private_key(_bytes(self._config.private_key_pem), _bytes(password) if password else None)
        except (TypeError, ValueError) as error:
            message = f"the private key cannot be read: {error}"
            raise InvalidArgumentError(message, "check `private_key_pem` and `key_password`") from None
        if key.public_key() != self._leaf.public_key():
            raise InvalidArgumentError("the private key is not the leaf certificate's", "put its certificate first")
        return key

    def _choose_scheme(self) -> tuple[Any, ...]:
        from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
        from cryptography.hazmat.primitives.hashes import SHA256

        schemes: dict[str, tuple[Any, ...]] = {}
        if isinstance(self._key, rsa.RSAPrivateKey):
            schemes["sha256-rsa-pss"] = padding.PSS(padding.MGF1(SHA256()), 32), SHA256()
            schemes["sha256-rsa-pkcs1"] = schemes["sha256-rsa"] = padding.PKCS1v15(), SHA256()
        elif isinstance(self._key, ec.EllipticCurvePrivateKey):
            schemes["sha256-ecdsa"] = (ec.ECDSA(SHA256()),)
        if self._config.algorithm not in schemes:
            hint = f"set `algorithm` to {' or '.join(schemes)}" if schemes else "use an RSA or EC key"
            raise InvalidArgumentError(f"this key cannot sign by `{self._config.algorithm}`", hint)
        return schemes[self._config.algorithm]

    def _check_usage(self) -> None:
        from cryptography import x509

        found = {type(extension.value): extension.value for extension in self._leaf.extensions}
        signs = x509.KeyUsage in found and found[x509.KeyUsage].digital_signature
        if not signs or x509.oid.ExtendedKeyUsageOID.CODE_SIGNING not in found.get(x509.ExtendedKeyUsage, ()):
            hint = "use one with the key usage digitalSignature and the extended key usage codeSigning"
            raise InvalidArgumentError("the leaf certificate is not for signing code", hint)


def sign_artifact(filename: Source, config: SigningConfig) -> list[Path]:
    """Signs the payload of each file of a local MEGA model, and returns their paths."""
    signer = Signer(config)
    paths = [Path(path) for path in resolve_artifacts(local_path(filename, "sign a local copy, then upload it"))]
    for path in paths:
        signer.sign(path)
    return paths
