"""Bind an auditor's reply to the request that it answers, and sign it."""

from collections.abc import Mapping
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from strategies.protocol.packets import (
    Failure,
    Packet,
    RefusedError,
    Reply,
    canonical,
    digest,
    unbundle,
    under,
)
from strategies.protocol.spool import Spool

_PURPOSE = b"floa auditor reply 1\n"
_ECHOED = ("experiment", "round", "nonce", "log-hash")

Binding = dict[str, Any]


def binding(request: Packet, spool: Spool | None = None) -> Binding:
    """What a reply must repeat. Each side computes it from the bytes that it holds."""
    uploads = unbundle(request) if "parts" in request.header else {}
    model = {"weights": request.tensors["weights"], **under("buffer", request.tensors)}
    digests = []
    for _, upload in sorted(uploads.items()):
        if isinstance(upload, Packet):
            digests.append(digest(upload.tensors, upload.header))
        if spool:
            spool.release()
    if shares := under("shares", request.tensors):
        digests.append(digest(shares, {}))
    return {
        **{key: request.header[key] for key in _ECHOED},
        "model-digest": digest(model, {}),
        "digests": digests,
    }


def sign(reply: Packet, bound_to: Binding, key: Ed25519PrivateKey) -> Packet:
    """The reply with what it is bound to, its tensors' digest, and a signature of its header."""
    header = {**reply.header, **bound_to, "reply-digest": digest(reply.tensors, {})}
    return Packet(
        {**header, "signature": key.sign(_PURPOSE + canonical(header)).hex()}, reply.tensors
    )


def check_signature(header: Mapping[str, Any], public: str) -> None:
    """Raise `RefusedError` unless this OpenSSH Ed25519 key signed the header."""
    key = load_ssh_public_key(public.encode())
    signed = {name: value for name, value in header.items() if name != "signature"}
    try:
        assert isinstance(key, Ed25519PublicKey)
        key.verify(bytes.fromhex(header["signature"]), _PURPOSE + canonical(signed))
    except (InvalidSignature, KeyError, TypeError, ValueError):
        raise RefusedError("the signature is not the auditor's") from None


def authentic(reply: Reply, bound_to: Binding, public: str) -> Reply:
    """The reply, or a failure if it is forged, replayed, or about other bytes."""
    if isinstance(reply, Failure):
        return reply
    try:
        check_signature(reply.header, public)
    except RefusedError as error:
        return Failure(str(error))
    for key, value in {**bound_to, "reply-digest": digest(reply.tensors, {})}.items():
        if reply.header.get(key) != value:
            return Failure(f"the reply answers another request: wrong {key}")
    return reply
