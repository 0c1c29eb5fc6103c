"""The fixture federation's private keys, which are derived so that git holds none."""

import hashlib

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, x25519


def seeded_key(party, file):
    seed = hashlib.sha256(f"floa fixture {party} {file}".encode()).digest()
    if file == "signing.key":
        return ed25519.Ed25519PrivateKey.from_private_bytes(seed)
    if file == "sealing.key":
        return x25519.X25519PrivateKey.from_private_bytes(seed)
    return ec.derive_private_key(int.from_bytes(seed), ec.SECP384R1())


def write_keys(federation):
    for folder in (path.parent for path in federation.glob("*/data.npz")):
        for file in ("node.key", "signing.key")[: 1 + folder.name.startswith("auditor")]:
            (folder / file).write_bytes(
                seeded_key(folder.name, file).private_bytes(
                    serialization.Encoding.PEM,
                    serialization.PrivateFormat.OpenSSH,
                    serialization.NoEncryption(),
                )
            )
            (folder / file).chmod(0o600)


def write_sealing_key(federation):
    """The auditor's, and its public half wherever one is pinned."""
    key, pem = seeded_key("auditor-0", "sealing.key"), serialization.Encoding.PEM
    secret = federation / "auditor-0/sealing.key"
    secret.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    secret.chmod(0o600)
    for path in federation.glob("*/auditor.pub"):
        form = serialization.PublicFormat.SubjectPublicKeyInfo
        path.write_bytes(key.public_key().public_bytes(pem, form))


def public_key(party, file):
    public = seeded_key(party, file).public_key()
    form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    return public.public_bytes(*form).decode()
