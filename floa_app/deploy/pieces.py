"""A large audit request travels as pieces, so that no party has to hold it whole."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from floa_app.deploy.trouble import Trouble, TroubleError
from strategies.protocol.packets import Packet, prefixed, unbundle
from strategies.protocol.spool import Spool

PIECE_SIZE = 64 << 20
"""Flower holds several copies of a message. A piece has one update at least."""


def split(request: Packet) -> tuple[list[Packet], Packet]:
    """The pieces, and the request without what they hold. A small request has none."""
    if "parts" not in request.header or request.size <= PIECE_SIZE:
        return [], request
    groups = list(_groups(request))
    envelope = {k: v for k, v in request.header.items() if k not in ("parts", "layers")}
    pieces = [Packet({**envelope, "piece": k}, tensors) for k, tensors in enumerate(groups)]
    sent = {name for tensors in groups for name in tensors}
    rest = {name: tensor for name, tensor in request.tensors.items() if name not in sent}
    return pieces, Packet({**request.header, "pieces": len(pieces)}, rest)


def _groups(request: Packet) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for device, upload in unbundle(request).items():
        assert isinstance(upload, Packet)
        if group and size + upload.size > PIECE_SIZE:
            yield group
            group, size = {}, 0
        group, size = group | prefixed(str(device), upload.tensors), size + upload.size
    yield group


@dataclass
class Gathering:
    """The auditor's side. The signed digests show whether it got what the server admitted."""

    spool: Spool
    _nonce: object = None
    _count: int = 0
    _tensors: dict[str, Tensor] = field(default_factory=dict)

    def add(self, piece: Packet) -> None:
        if piece.header["piece"] == 0:
            self.clear()
            self._nonce = piece.header["nonce"]
        self._require(piece, piece.header["piece"])
        self._tensors |= self.spool.keep(piece.tensors, at_once=True)
        self._count += 1

    def whole(self, request: Packet) -> Packet:
        if "pieces" not in request.header:
            self.clear()
            return request
        self._require(request, request.header["pieces"])
        return Packet(request.header, {**self._tensors, **request.tensors})

    def clear(self) -> None:
        self.spool.clear()
        self._nonce, self._count, self._tensors = None, 0, {}

    def _require(self, packet: Packet, count: object) -> None:
        if (packet.header["nonce"], count) != (self._nonce, self._count):
            raise TroubleError(Trouble.PIECES)
