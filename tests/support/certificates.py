"""Certificates as another issuer would make them, laid out as Kubernetes mounts a secret."""

import datetime
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

NODE, OPERATOR = "node.gradwire.internal", "operator.gradwire.internal"
FILES = ("ca.crt", "tls.crt", "tls.key")
CLIENT, SERVER = ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH
DAY = 86400


def rsa_key():
    return rsa.generate_private_key(65537, 2048)


@dataclass
class Identity:
    certificate: x509.Certificate
    key: object
    issuer: "Identity | None"

    @property
    def pem(self):
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def files(self):
        """As in cert-manager: the root alone, the rest of the chain, and a PKCS #1 or SEC 1 key."""
        chain, root = b"", self
        while root.issuer:
            chain, root = chain + root.pem, root.issuer
        key = self.key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        return {"ca.crt": root.pem, "tls.crt": chain, "tls.key": key}

    def issue(self, *names, usages=(CLIENT, SERVER), **options):
        """Its subject is empty, as that of a Certificate with nothing but `dnsNames` is."""
        extensions = [
            (x509.SubjectAlternativeName([x509.DNSName(name) for name in names]), True),
            (x509.ExtendedKeyUsage(usages), False),
        ]
        return sign(x509.Name([]), extensions, self, **options)


def sign(subject, extensions, issuer, key=None, valid=(-DAY, DAY)):
    """`valid` is in seconds from now."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    first, last = (now + datetime.timedelta(seconds=seconds) for seconds in valid)
    signer = issuer.certificate.subject if issuer else subject
    draft = x509.CertificateBuilder().subject_name(subject).issuer_name(signer)
    draft = draft.public_key(key.public_key()).serial_number(x509.random_serial_number())
    draft = draft.not_valid_before(first).not_valid_after(last)
    for extension, is_critical in extensions:
        draft = draft.add_extension(extension, is_critical)
    return Identity(draft.sign(issuer.key if issuer else key, hashes.SHA256()), key, issuer)


def authority(name, issuer=None, **options):
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    return sign(subject, [(x509.BasicConstraints(True, None), True)], issuer, **options)


def mount(directory, files):
    """Each file is a link through `..data`, which a later call swaps."""
    directory.mkdir(exist_ok=True)
    edition = Path(tempfile.mkdtemp(prefix="..", dir=directory))
    for name, content in files.items():
        (edition / name).write_bytes(content)
        if not (directory / name).is_symlink():
            (directory / name).symlink_to(f"..data/{name}")
    (directory / "..data_tmp").symlink_to(edition.name)
    os.replace(directory / "..data_tmp", directory / "..data")
    return directory


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in FILES}
