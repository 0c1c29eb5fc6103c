"""The server's certificate, and the authority that nodes know it by."""

import ipaddress
import secrets
import shutil
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat

from floa_app.deploy.party import Party
from floa_app.support.errors import InputError, blame
from floa_app.support.files import replacing
from strategies.private.keys import write_secret

NOTICE = timedelta(days=30)

_LIFETIME = timedelta(days=5 * 365)
_NEXT = "next-certificate"
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def new_certificates(folder: Path, host: str) -> None:
    """Write ca.crt, server.crt and server.key. The authority's key is dropped after use."""
    authority, server = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    # A name of its own, since a node may trust two authorities for a while.
    issuer = x509.Name.from_rfc4514_string(f"CN=FL-OA federation {secrets.token_hex(4)}")

    def certificate(
        subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            (now - timedelta(days=1)).replace(tzinfo=None),
            (now + _LIFETIME).replace(tzinfo=None),
        )
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
        ]
        for extension in (*identifiers, *extensions):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)

    root = certificate(issuer, authority, x509.BasicConstraints(True, 0), _SIGNS_CERTIFICATES)
    (folder / "ca.crt").write_bytes(root)
    names = x509.SubjectAlternativeName(map(_name, sorted({host, "localhost", "127.0.0.1"})))
    subject = x509.Name.from_rfc4514_string("CN=FL-OA server")
    (folder / "server.crt").write_bytes(certificate(subject, server, names))
    write_secret(folder / "server.key", server, PrivateFormat.PKCS8)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def read_certificates(path: Path) -> list[x509.Certificate]:
    """All the certificates in a PEM file."""
    with blame(f"cannot read {path}"):
        return x509.load_pem_x509_certificates(path.read_bytes())


def end_of(party: Party) -> datetime:
    """When the server's certificate expires, or at a node the last authority that it trusts."""
    name = "server.crt" if party.config.role == "server" else "ca.crt"
    return max(own.not_valid_after_utc for own in read_certificates(party.folder / name))


def issuers_of(server: Party, trusted: Path) -> list[x509.Certificate]:
    """Those of the `trusted` file's authorities that signed the server's certificate."""
    own, found = read_certificates(server.folder / "server.crt")[0], []
    for authority in read_certificates(trusted):
        with suppress(ValueError, InvalidSignature):
            own.verify_directly_issued_by(authority)
            found.append(authority)
    return found


def prepare_next(server: Party) -> None:
    """Make the next certificate, and add its authority to ca.crt. The present one stays in use."""
    server.roster()  # a clear error for a folder that is not the server's
    folder, trusted = server.folder / _NEXT, server.folder / "ca.crt"
    if not (folder / "server.key").exists():  # else nodes may already have its authority
        folder.mkdir(mode=0o700, exist_ok=True)
        new_certificates(folder, server.config.endpoint[0])
    both = [*issuers_of(server, trusted), *read_certificates(folder / "ca.crt")]
    with replacing(trusted, durable=True) as file:
        file.write_bytes(b"".join(own.public_bytes(Encoding.PEM) for own in both))


def switch_to_next(server: Party) -> None:
    """Put the certificate that `prepare_next` made in the present one's place."""
    folder = server.folder / _NEXT
    if not (folder / "server.key").exists():
        raise InputError("there is no next certificate; run this without --switch first")
    for name in ("server.crt", "server.key"):  # copied, so that this can be repeated after a crash
        with replacing(server.folder / name, durable=True) as file:
            file.touch(0o600)
            file.write_bytes((folder / name).read_bytes())
    shutil.rmtree(folder)
