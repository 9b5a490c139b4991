"""A throw-away certificate authority for the servers inside this cloud's VPC, and for its CloudFront."""

import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sandyard.local.state import State

PEM = serialization.Encoding.PEM
AUTHORITY = x509.Name.from_rfc4514_string("CN=sandyard local cloud")
SIGNS_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


def _unsigned(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(AUTHORITY, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
    )


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def create_authority(state: State) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _unsigned(AUTHORITY, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(SIGNS_CERTIFICATES, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    state.ca_key.write_bytes(_pem(key))
    state.ca_certificate.write_bytes(certificate.public_bytes(PEM))
    state.trust_bundle.write_bytes(host_bundle(state))


def host_bundle(state: State) -> bytes:
    """What this machine trusts, and the cloud's authority."""
    system = Path(ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt")
    return b"\n".join(file.read_bytes() for file in (system, state.ca_certificate) if file.exists())


def server_context(state: State, name: str) -> ssl.SSLContext:
    """`name` is a host's name, or an IPv4 address."""
    subject = x509.IPAddress(IPv4Address(name)) if name.replace(".", "").isdigit() else x509.DNSName(name)
    authority = serialization.load_pem_private_key(state.ca_key.read_bytes(), None)
    assert isinstance(authority, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _unsigned(x509.Name([]), key)
        .add_extension(x509.SubjectAlternativeName([subject]), critical=True)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), critical=False)
        .sign(authority, hashes.SHA256())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile(dir=state.root, buffering=0) as chain:
        chain.write(_pem(key) + certificate.public_bytes(PEM))
        context.load_cert_chain(chain.name)
    return context
