"""Flower's SuperNode with a resident worker, running only the apps that its owner has approved.

Flower runs an app only if a trusted entity has signed it, but accepts signatures from its hub
alone. Here the one trusted entity is a key made at start, which signs approved apps as they
arrive. If a new Flower bypassed the hook, nothing would be signed, and so nothing would run.
"""

import base64
import hashlib
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.common import log
from flwr.proto.fleet_pb2 import DeactivateNodeRequest
from flwr.supercore.fab import Fab
from flwr.supercore.primitives.asymmetric_ed25519 import create_message_to_sign
from flwr.supercore.run import RunNotRunningException
from flwr.supernode import start_client_internal
from flwr.supernode.cli import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from floa_app.deploy.keys import public_text
from floa_app.deploy.live import Live
from floa_app.deploy.party import Party
from floa_app.deploy.worker import Worker
from floa_app.support.errors import describe

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 3.0
_TIME_TO_BE_MISSED = 2.0  # the server asks for replies at least once a second


def vetted(fab: Fab, party: Party, key: Ed25519PrivateKey) -> Fab:
    digest = hashlib.sha256(fab.content)
    verifications = {"valid_license": "checked by the node's owner"}
    if digest.hexdigest() == fab.hash_str and fab.hash_str in party.approved_apps():
        signature = base64.urlsafe_b64encode(key.sign(create_message_to_sign(digest.digest(), 0)))
        verifications["owner"] = json.dumps({"signed_at": 0, "signature": signature.decode()})
    else:
        print(f"ERROR: {_refusal(digest.hexdigest())}", flush=True)
    return Fab(fab.hash_str, fab.content, verifications)


def _refusal(digest: str) -> str:
    return f"Refused the app {digest}: it is not in approved-apps.txt"


class _Connection:
    """Stands between the SuperNode and its connection to the SuperLink."""

    def __init__(self, party: Party, key: Ed25519PrivateKey) -> None:
        self._party, self._key, self._live = party, key, Live(party.folder)
        self._connect = start_client_internal._init_connection
        self.worker = Worker(f"127.0.0.1:{party.config.port}", self._live)

    @contextmanager
    def opened(self, **options: Any) -> Iterator[Any]:
        self._sign_off_last_start(options)
        with self._connect(**options) as (
            id_,
            receive,
            send,
            get_run,
            get_fab,
            pull,
            push,
            confirm,
        ):
            self._live.update({"node-id": id_, "contact": time.time(), "ended": ""})

            def fetch_app(*arguments: Any) -> Fab:
                fab = vetted(get_fab(*arguments), self._party, self._key)
                self._live.update(
                    {"error": _refusal(fab.hash_str) * ("owner" not in fab.verifications)}
                )
                return fab

            def confirm_and_work(*arguments: Any) -> None:
                _tidily(confirm, *arguments)
                self.worker.mail.release()

            yield (
                id_,
                lambda: self._next(receive),
                send,
                get_run,
                fetch_app,
                partial(_tidily, pull),
                push,
                confirm_and_work,
            )

    def _next(self, receive: Callable[[], Any]) -> Any:
        """Flower would pause for 3 s. That is needed only if the server has no waiting room."""
        since = time.monotonic()
        while True:
            asked, message = time.monotonic(), receive()
            since = time.monotonic() if time.monotonic() - asked > 1 else since
            self._live.update({"contact": time.time()}, at_most_every=10)
            if message is not None:
                return message
            time.sleep(min(max((time.monotonic() - since) / 3, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def _sign_off_last_start(self, options: dict[str, Any]) -> None:
        """After a crash Flower would shut the node out for a minute, and the round would wait."""
        if (id_ := self._live.facts.get("node-id")) is None:
            return
        signer = NodeAuthHttpInterceptor(*options["authentication_keys"])
        where = options["server_address"], False, options["root_certificates"]
        with (
            suppress(httpx.HTTPError),  # it did sign off, or the server is not there
            FleetHttpClient.from_server_address(*where, interceptors=[signer]) as server,
        ):
            server.DeactivateNode(DeactivateNodeRequest(node_id=id_))
            time.sleep(_TIME_TO_BE_MISSED)


def _tidily(call: Callable[..., Any], *arguments: Any) -> Any:
    """Flower clears away a half-fetched message after an `Exception`, which this is not."""
    try:
        return call(*arguments)
    except RunNotRunningException:
        raise RuntimeError("the run has ended") from None


def _forgetting_tasks(push: Callable[..., None]) -> Callable[..., None]:
    """Flower keeps every finished task, and searches them all for each new one."""

    def push_and_forget(state: Any, **others: Any) -> None:
        push(state=state, **others)
        with state.lock_task_store:
            for id_ in [k for k, task in state.task_store.items() if task.finished_at]:
                del state.task_store[id_]

    return push_and_forget


def _work(worker: Worker) -> None:
    try:
        import floa_app.deploy.client_app  # noqa: F401 (PyTorch loads while the node connects)

        worker.serve()
    except Exception as error:
        log(logging.ERROR, "The worker failed: %s", describe(error))
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    """Arguments: the party's folder, and then those of `flower-supernode`."""
    party, key = Party(Path(sys.argv.pop(1))), Ed25519PrivateKey.generate()
    connection = _Connection(party, key)
    vars(start_client_internal).update(
        _init_connection=connection.opened,
        _push_messages=_forgetting_tasks(start_client_internal._push_messages),
    )
    trusted = party.folder / "flwr" / "trusted-entities.yaml"
    trusted.write_text(json.dumps({"owner": public_text(key)}), encoding="utf-8")
    sys.argv += ["--trusted-entities", str(trusted)]
    threading.Thread(target=_work, args=[connection.worker], daemon=True).start()
    flower_supernode()


if __name__ == "__main__":
    main()
