"""Certificates and authorities that `xrcctl cert` would never make."""

import datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Identity(NamedTuple):
    key: bytes
    certificate: bytes

    def install(self, directory, node):
        (directory / f"{node}.key").write_bytes(self.key)
        (directory / f"{node}.crt").write_bytes(self.certificate)


def make_authority(directory, name, days, parent=None, renews=None):
    """Writes ca.crt and ca.key, as a root or under the authority in `parent`. With `renews`, the
    key is that of the authority in that directory."""
    def key_in(folder):
        return serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
    key = key_in(renews) if renews else ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, name)])
    issuer = parent and x509.load_pem_x509_certificate((parent / "ca.crt").read_bytes()).subject
    now = datetime.datetime.utcnow()
    certificate = x509.CertificateBuilder(
        issuer_name=issuer or subject, subject_name=subject, public_key=key.public_key(),
        serial_number=x509.random_serial_number(), not_valid_before=now - datetime.timedelta(30),
        not_valid_after=now + datetime.timedelta(days),
    ).add_extension(x509.BasicConstraints(True, None), critical=True).sign(
        key_in(parent) if parent else key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    directory.mkdir()
    (directory / "ca.crt").write_bytes(certificate.public_bytes(pem))
    (directory / "ca.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return directory


def issue(authority, *names, common_name=None, days=(-1, 30), seconds=0, key=None):
    """`authority` is a directory, and `days` the validity's two ends, counted from now."""
    issuer = x509.load_pem_x509_certificate((authority / "ca.crt").read_bytes())
    signer = serialization.load_pem_private_key((authority / "ca.key").read_bytes(), None)
    key = key or ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.utcnow()
    builder = x509.CertificateBuilder(
        issuer_name=issuer.subject, public_key=key.public_key(),
        subject_name=x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, common_name or names[0])]),
        serial_number=x509.random_serial_number(),
        not_valid_before=now + datetime.timedelta(days[0]),
        not_valid_after=now + datetime.timedelta(days[1], seconds))
    if names:
        builder = builder.add_extension(
            x509.SubjectAlternativeName([x509.DNSName(name) for name in names]), critical=False)
    pem = serialization.Encoding.PEM
    return Identity(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        builder.sign(signer, hashes.SHA256()).public_bytes(pem))
