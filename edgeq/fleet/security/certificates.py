"""The fleet's own certificate authority, for a broker that has none.

Certificates are valid from 1970, because a board with no clock battery boots in the past, and
would otherwise be locked out until it had the time from somewhere else.
"""

import ipaddress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFETIME = timedelta(days=20 * 365)
_OTHER_USES = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement")


class Identity(NamedTuple):
    """Both as PEM."""

    certificate: str
    key: str


def make_authority(fleet: str) -> Identity:
    return _make(f"edgeq fleet {fleet}", None, [])


def issue_for_broker(authority: Identity, host: str) -> Identity:
    name: x509.GeneralName
    try:
        name = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host.encode("idna").decode())
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _make("broker", authority, [usage, x509.SubjectAlternativeName([name])])


def issue_for_client(authority: Identity, user: str) -> Identity:
    return _make(user, authority, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])


def _make(name: str, authority: Identity | None, extensions: list[x509.ExtensionType]) -> Identity:
    key = signer = ec.generate_private_key(ec.SECP256R1())
    subject = issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    if authority:
        loaded = serialization.load_pem_private_key(authority.key.encode(), None)
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        signer = loaded
        issuer = x509.load_pem_x509_certificate(authority.certificate.encode()).subject
    is_authority = authority is None
    uses = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
        **dict.fromkeys(_OTHER_USES, False),
    )
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime.now(UTC) + _LIFETIME)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(uses, critical=True)
    )
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        builder = builder.add_extension(extension, critical=False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    certificate = builder.sign(signer, hashes.SHA256()).public_bytes(pem)
    return Identity(certificate.decode(), private.decode())
