"""The pieces of the messages in a SuperLink, as files that are named by their hashes.

Flower keeps pieces in SQLite, which writes each twice and locks the database meanwhile. Files can
be moved in without a copy, and a ServerApp on the same machine can read them without a request.
"""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from strategies.flower_internals.hooks import hooking, require

with hooking():
    from flwr.proto.message_pb2 import ObjectTree
    from flwr.supercore.inflatable.inflatable_object import get_object_id, is_valid_sha256_hash
    from flwr.supercore.inflatable.inflatable_utils import validate_object_content
    from flwr.supercore.object_store import NoObjectInStoreError
    from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

require(InMemoryObjectStore(), "store", "lock_store")


class Shelf:
    """The files, in the server's folder. Each appears whole, and only the SuperLink removes one."""

    def __init__(self, party: Path) -> None:
        self.folder = party / "flwr/pieces"
        self.stored = self.folder / "stored"
        self.outbox = self.folder / "outbox"
        """Where the ServerApp offers the pieces of the messages that it is about to send."""

    def empty(self) -> None:
        """Remove every piece. No message outlives its SuperLink."""
        shutil.rmtree(self.folder, ignore_errors=True)
        for folder in (self.stored, self.outbox):
            folder.mkdir(parents=True, exist_ok=True)

    def read(self, piece: str) -> bytes | None:
        """The piece, if it is there. Its name may come from a stranger."""
        with suppress(FileNotFoundError):
            return (self.stored / piece).read_bytes() if is_valid_sha256_hash(piece) else None
        return None

    def write(self, path: Path, content: bytes) -> None:
        """Write a file in this shelf, so that it is never seen half written."""
        (draft := self.folder / secrets.token_hex(16)).write_bytes(content)
        draft.replace(path)

    def announce(self) -> None:
        """Change `news`, to say that a reply has been stored."""
        self.write(self.folder / "news", secrets.token_bytes(16))

    def news(self) -> bytes:
        """A value that differs after each reply that has been stored."""
        with suppress(FileNotFoundError):
            return (self.folder / "news").read_bytes()
        return b""


class ShelfStore(InMemoryObjectStore):
    """Flower's object store, with its index in memory and the contents on an emptied shelf."""

    def __init__(self, shelf: Shelf) -> None:
        super().__init__()
        shelf.empty()
        self.shelf, self._offers = shelf, [shelf.outbox]

    @contextmanager
    def offered(self, folder: Path) -> Iterator[None]:
        """Let messages take their pieces from this folder. The caller has checked each hash."""
        with self.lock_store:
            self._offers.append(folder)
        try:
            yield
        finally:
            with self.lock_store:
                self._offers.remove(folder)

    def preregister(self, run_id: int, object_tree: ObjectTree) -> list[str]:
        """Register a message, move in its pieces that are on offer, and return the others.

        The root is always left to be pushed, since Flower closes a push session only on a push.
        """
        with self.lock_store:
            missing = dict.fromkeys(super().preregister(run_id, object_tree))
            return [own for own in missing if own == object_tree.object_id or not self._take(own)]

    def put(self, object_id: str, object_content: bytes) -> None:
        if object_id != get_object_id(object_content):
            raise ValueError(f"the piece {object_id} does not match its hash")
        validate_object_content(object_content)
        with self.lock_store:
            if object_id not in self.store:
                raise NoObjectInStoreError(f"no message has the piece {object_id}")
            self.shelf.write(self.shelf.stored / object_id, object_content)
            self.store[object_id].is_available = True

    def get(self, object_id: str) -> bytes | None:
        """The piece; no bytes if it is still to come; `None` if no message has it."""
        return (self.shelf.read(object_id) or b"") if object_id in self else None

    def delete(self, object_id: str) -> None:
        with self.lock_store:
            if object_id in self.store and not self.store[object_id].ref_count:
                (self.shelf.stored / object_id).unlink(missing_ok=True)
            super().delete(object_id)

    def clear(self) -> None:
        with self.lock_store:
            super().clear()
            self.shelf.empty()

    def _take(self, piece: str) -> bool:
        for folder in self._offers:
            with suppress(FileNotFoundError):
                (folder / piece).replace(self.shelf.stored / piece)
                self.store[piece].is_available = True
                return True
        return False
