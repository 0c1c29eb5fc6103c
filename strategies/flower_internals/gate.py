"""What the SuperLink takes from a node: its own replies, once they are whole and checked.

Flower stores a message before its pieces, and believes the sender about who it is from and how
the pieces hang together. Equal pieces are stored once for everyone. So one node could speak as
the server, or describe a piece falsely and make every other message that holds it fail.
"""

import json
import math
import operator
import secrets
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr.app import Error

from strategies.flower_internals.hooks import hooking
from strategies.flower_internals.shelf import Shelf, ShelfStore

with hooking():
    from flwr.app.message import make_message
    from flwr.common.constant import ErrorCode
    from flwr.common.serde import message_to_proto
    from flwr.common.serde_utils import metadata_from_proto
    from flwr.proto.fleet_pb2 import PushMessagesRequest, PushMessagesResponse
    from flwr.proto.message_pb2 import ObjectTree, PushObjectRequest, PushObjectResponse
    from flwr.server.superlink.linkstate import LinkState
    from flwr.supercore.inflatable.inflatable_object import (
        get_object_head_values_from_object_content as head_of,
    )
    from flwr.supercore.inflatable.inflatable_object import get_object_id, iterate_object_tree
    from flwr.supercore.inflatable.inflatable_utils import validate_object_content
    from flwr.superlink.servicer.fleet.fleet_handlers import push_messages, push_object

_SPARE_BYTES = 1 << 22
_LIMIT_FILE = "flwr/reply-limit.json"


@dataclass(frozen=True)
class ReplyLimit:
    """The most bytes and pieces that a reply may have.

    Only the run knows its model, so it leaves this for the SuperLink before it asks any node.
    """

    size: int
    pieces: int

    @classmethod
    def for_model(cls, size: int, tensors: int) -> "ReplyLimit":
        """The limit for a model of `size` bytes in so many tensors."""
        # Flower makes two pieces of an array, and one more for each 5 MiB.
        return cls(size + _SPARE_BYTES, 2 * tensors + (size >> 22) + 32)

    @classmethod
    def read(cls, party: Path) -> "ReplyLimit":
        """The limit that the run left in the server's folder."""
        return cls(**json.loads((party / _LIMIT_FILE).read_text(encoding="utf-8")))

    def write(self, party: Path) -> None:
        """Leave the limit in the server's folder, where it is never seen half written."""
        (draft := party / f"{_LIMIT_FILE}.new").parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps(asdict(self)), encoding="utf-8")
        draft.replace(party / _LIMIT_FILE)


@dataclass
class _Arriving:
    request: PushMessagesRequest
    limit: ReplyLimit
    folder: TemporaryDirectory[str]
    """It has a file for each piece that has come."""
    children: dict[str, list[str]] = field(default_factory=dict)
    """Each piece's, as the sender lists them."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the pieces that have come."""
    session: str = field(default_factory=lambda: secrets.token_hex(16))

    def expect(self, tree: ObjectTree) -> None:
        pieces = list(islice(iterate_object_tree(tree), self.limit.pieces + 1))
        if len(pieces) > self.limit.pieces:
            raise ValueError(f"it has over {self.limit.pieces} pieces")
        if tree.object_id != self.request.messages_list[0].metadata.message_id:
            raise ValueError("its pieces are another message's")
        for piece in pieces:
            listed = sorted(child.object_id for child in piece.children)
            if self.children.setdefault(piece.object_id, listed) != listed:
                raise ValueError("it lists a piece in two ways")

    def take(self, piece: str, content: bytes) -> None:
        if piece not in self.children or get_object_id(content) != piece:
            raise ValueError("a piece is not one that it listed")
        validate_object_content(content)
        if sorted(set(head_of(content)[1])) != self.children[piece]:
            raise ValueError("its list of pieces is incomplete or false")
        if piece not in self.sizes:
            if sum(self.sizes.values()) + len(content) > self.limit.size:
                raise ValueError(f"it is over the limit of {self.limit.size:,} bytes")
            self.sizes[piece] = Path(self.folder.name, piece).write_bytes(content)


class Gate:
    """Takes the place of two Fleet API handlers. A node has one reply on its way at a time."""

    def __init__(self, party: Path, later: Callable[..., object] = operator.call) -> None:
        """`later` runs a function with its arguments, so that no node waits for the database."""
        self._party, self._later, self._lock = party, later, threading.Lock()
        self._arriving: dict[int, _Arriving] = {}
        self.objects = ShelfStore(Shelf(party))
        """The object store that the SuperLink must use, to which whole replies are moved."""

    def push_messages(self, request: PushMessagesRequest, state: LinkState) -> PushMessagesResponse:
        """Take a reply's envelope and its list of pieces, and store nothing yet."""
        node, envelope = request.node.node_id, request.messages_list[0].metadata
        # Flower has authenticated `request.node`, and nothing else.
        own_reply = envelope.src_node_id == node and envelope.reply_to_message_id
        if not own_reply or not math.isfinite(envelope.created_at + envelope.ttl):
            return PushMessagesResponse()
        tree = request.message_object_trees[0]
        plain = PushMessagesRequest(
            node=request.node, messages_list=request.messages_list[:1], message_object_trees=[tree]
        )
        limit, shelf = ReplyLimit.read(self._party), self.objects.shelf
        arriving = _Arriving(plain, limit, TemporaryDirectory(dir=shelf.folder))
        try:
            arriving.expect(tree)
        except ValueError as error:
            self._refuse(arriving, error, state)
            return PushMessagesResponse()
        with self._lock:
            if earlier := self._arriving.get(node):
                earlier.folder.cleanup()
            self._arriving[node] = arriving
        return PushMessagesResponse(
            results={tree.object_id: 0},
            objects_to_push=arriving.children,
            session_id=arriving.session,
        )

    def push_object(self, request: PushObjectRequest, state: LinkState) -> PushObjectResponse:
        """Take one piece, and with the last one store the whole reply."""
        node, problem = request.node.node_id, None
        with self._lock:
            arriving = self._arriving.get(node)
            if arriving is None or arriving.session != request.session_id:
                return PushObjectResponse(stored=False)
            try:
                arriving.take(request.object_id, request.object_content)
                if len(arriving.sizes) < len(arriving.children):
                    return PushObjectResponse(stored=True)
            except Exception as error:  # whatever Flower's parser makes of a stranger's bytes
                problem = error
            del self._arriving[node]
        if problem is None:
            self._later(self._keep, arriving, state)
        else:
            self._refuse(arriving, problem, state)
        return PushObjectResponse(stored=problem is None)

    def _keep(self, arriving: _Arriving, state: LinkState) -> None:
        with arriving.folder as folder, self.objects.offered(Path(folder)):
            _store(arriving.request, lambda piece: Path(folder, piece).read_bytes(), state)
        self.objects.shelf.announce()

    def _refuse(self, arriving: _Arriving, cause: Exception, state: LinkState) -> None:
        arriving.folder.cleanup()
        _store_refusal(arriving.request, cause, state)
        self.objects.shelf.announce()


def _store(request: PushMessagesRequest, read: Callable[[str], bytes], state: LinkState) -> None:
    taken, run = push_messages(request, state), request.messages_list[0].metadata.run_id
    for piece in dict.fromkeys(taken.objects_to_push):
        sent = {"session_id": taken.session_id, "object_id": piece, "object_content": read(piece)}
        push_object(PushObjectRequest(node=request.node, run_id=run, **sent), state)


def _store_refusal(request: PushMessagesRequest, cause: Exception, state: LinkState) -> None:
    """Store an error in the reply's place, so that the audit log has the cause."""
    reason = cause if type(cause) is ValueError else f"{type(cause).__name__}: {cause}"
    error = Error(ErrorCode.UNKNOWN, f"the SuperLink refused its reply: {reason}")
    message = make_message(metadata_from_proto(request.messages_list[0].metadata), error=error)
    envelope, tree = message_to_proto(message), ObjectTree(object_id=message.object_id)
    envelope.metadata.message_id = message.object_id
    substitute = PushMessagesRequest(
        node=request.node, messages_list=[envelope], message_object_trees=[tree]
    )
    _store(substitute, lambda _: message.deflate(), state)
