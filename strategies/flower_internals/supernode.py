"""Flower's SuperNode with a resident worker, running only the apps that its owner has approved.

Flower runs an app only if a trusted entity has signed it, but accepts signatures from its hub
alone. Here the one trusted entity is a key made at start, which signs approved apps as they
arrive. If a new Flower bypassed the hook, nothing would be signed, and so nothing would run.
"""

import base64
import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from strategies.flower_internals.hooks import hooking, patch, require

with hooking():
    from flwr.proto.fleet_pb2 import DeactivateNodeRequest
    from flwr.supercore.fab import Fab
    from flwr.supercore.object_store import ObjectStoreFactory
    from flwr.supercore.primitives.asymmetric_ed25519 import create_message_to_sign
    from flwr.supercore.run import RunNotRunningException
    from flwr.supernode import start_client_internal as loop
    from flwr.supernode.cli import flower_supernode
    from flwr.supernode.fleet_http_client import FleetHttpClient
    from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
    from flwr.supernode.nodestate import NodeStateFactory
    from flwr.supernode.start_client_internal import _init_connection, _push_messages

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 3.0
_ASKS_WITHOUT_PAUSE = 2  # the waiting room lets a node go when it has mail, or has just had some
_TIME_TO_BE_MISSED = 2.0  # the server asks for replies at least once a second


@dataclass
class SuperNode:
    """Stands between Flower's SuperNode and its connection to the SuperLink.

    Args:
        approves: Whether the app with this SHA-256 may run.
        on_contact: Called with this node's id whenever the server has answered.
        on_message: Called with Flower's state for each message that has arrived whole. It returns
            once the reply is in that state.
        last_id: The node's id at its last start, if it had one.
    """

    approves: Callable[[str], bool]
    on_contact: Callable[[int], None]
    on_message: Callable[[Any], None]
    last_id: int | None = None
    _key: Ed25519PrivateKey = field(default_factory=Ed25519PrivateKey.generate)
    _has_mail: bool = False

    @hooking()
    def install_hooks(self) -> None:
        """Patch the SuperNode that this process will start, or raise `HookError`."""
        require(NodeStateFactory(ObjectStoreFactory()).state(), "task_store", "lock_task_store")
        require(FleetHttpClient, "DeactivateNode")
        patch(loop, "_init_connection", self._connection, loop.start_client_internal)
        patch(loop, "_push_messages", self._answer, loop.start_client_internal)

    def serve(self, home: Path) -> None:
        """Run `flower-supernode` on this process's arguments, with a file of its own in `home`."""
        (trusted := home / "trusted-entities.yaml").write_text(json.dumps(self.trusted_entities()))
        sys.argv += ["--trusted-entities", str(trusted)]
        flower_supernode()

    def trusted_entities(self) -> dict[str, str]:
        """The one public key by which Flower is to check apps."""
        public = self._key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        return {"owner": public.decode()}

    def vetted(self, fab: Fab) -> Fab:
        """The app with our signature if it is approved, and without any that it came with."""
        digest = hashlib.sha256(fab.content)
        verifications = {"valid_license": "checked by the node's owner"}
        if self.approves(digest.hexdigest()) and digest.hexdigest() == fab.hash_str:
            signed = self._key.sign(create_message_to_sign(digest.digest(), 0))
            signature = base64.urlsafe_b64encode(signed).decode()
            verifications["owner"] = json.dumps({"signed_at": 0, "signature": signature})
        return Fab(fab.hash_str, fab.content, verifications)

    @contextmanager
    def _connection(self, **options: Any) -> Iterator[Any]:
        if self.last_id is not None:
            _sign_off(self.last_id, options)
        with _init_connection(**options) as calls:
            id_, receive, send, get_run, get_fab, pull, push, confirm = calls
            self.on_contact(id_)

            def get_vetted(*arguments: Any) -> Fab:
                return self.vetted(get_fab(*arguments))

            def confirm_and_note(*arguments: Any) -> None:
                _tidily(confirm, *arguments)
                self._has_mail = True

            wait, pull_tidily = partial(self._next, id_, receive), partial(_tidily, pull)
            yield id_, wait, send, get_run, get_vetted, pull_tidily, push, confirm_and_note

    def _next(self, id_: int, receive: Callable[[], Any]) -> Any:
        """The next message. Flower's pause of 3 s is kept for a server without a waiting room."""
        since, asked_again = time.monotonic(), 0
        while True:
            asked, message = time.monotonic(), receive()
            if time.monotonic() - asked > 1:
                since, asked_again = time.monotonic(), 0
            self.on_contact(id_)
            if message is not None:
                return message
            pause = min(max((time.monotonic() - since) / 3, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if (asked_again := asked_again + 1) > _ASKS_WITHOUT_PAUSE:
                time.sleep(pause)

    def _answer(self, state: Any, **others: Any) -> None:
        """Have the reply made, and send it. Flower alone would look for it twice a second."""
        if self._has_mail:  # else Flower has refused the app, and has made the reply itself
            self._has_mail = False
            self.on_message(state)
        _push_messages(state=state, **others)
        with state.lock_task_store:  # Flower would search all finished tasks for each new one
            for id_ in [k for k, task in state.task_store.items() if task.finished_at]:
                del state.task_store[id_]


def _sign_off(id_: int, options: dict[str, Any]) -> None:
    """Deactivate the last start, since after a crash Flower shuts the node out for a minute."""
    signer = NodeAuthHttpInterceptor(*options["authentication_keys"])
    where = options["server_address"], False, options["root_certificates"]
    with (
        suppress(httpx.HTTPError),  # it did sign off, or the server is not there
        FleetHttpClient.from_server_address(*where, interceptors=[signer]) as server,
    ):
        server.DeactivateNode(DeactivateNodeRequest(node_id=id_))
        time.sleep(_TIME_TO_BE_MISSED)


def _tidily(call: Callable[..., Any], *arguments: Any) -> Any:
    """Raise the end of a run as an `Exception`, after which Flower drops a half-fetched message."""
    try:
        return call(*arguments)
    except RunNotRunningException:
        raise RuntimeError("the run has ended") from None
