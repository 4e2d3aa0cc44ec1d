"""Certificates that `xrcctl cert` would never issue, signed by an authority that it made."""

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


def issue(authority, *names, common_name=None, days=(-1, 30), seconds=0):
    """`authority` is a directory, and `days` the validity's two ends, counted from now."""
    issuer = x509.load_pem_x509_certificate((authority / "ca.crt").read_bytes())
    signer = serialization.load_pem_private_key((authority / "ca.key").read_bytes(), None)
    key = ec.generate_private_key(ec.SECP256R1())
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
