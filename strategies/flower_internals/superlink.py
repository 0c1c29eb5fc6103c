"""Flower's SuperLink, with a gate before what nodes send, and a waiting room for idle ones."""

import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import uvicorn
from flwr.common import log
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strategies.flower_internals import waiting_room
from strategies.flower_internals.gate import Gate
from strategies.flower_internals.hooks import HookError, hooking, patch, require

with hooking():
    from flwr.supercore import sql_mixin
    from flwr.supercore.object_store import ObjectStoreFactory
    from flwr.supercore.routers.runtime import router as runtime_router
    from flwr.superlink import config_loader
    from flwr.superlink.routers.fleet.router import router as fleet_router
    from flwr.superlink.servicer.fleet import fleet_handlers

    _command = import_module("flwr.superlink.cli.flower_superlink")  # a function hides its name


@hooking()
def install_hooks(gate: Gate) -> None:
    """Patch the SuperLink that this process will start, or raise `HookError`."""
    routes: list[Any] = [*fleet_router.routes, *runtime_router.routes]
    endpoints = {route.path: route.endpoint for route in routes}
    gated = {"/v1/fleet/push-messages": "push_messages", "/v1/fleet/push-object": "push_object"}
    for path in {*gated, *waiting_room.PATHS} - endpoints.keys():
        raise HookError(f"the SuperLink has no route {path}")
    for path, handler in gated.items():
        patch(fleet_handlers, handler, getattr(gate, handler), endpoints[path])
    # After Flower's 5 s, a node that found the database busy would get an error, and exit.
    patient = (*sql_mixin.SQLITE_PRAGMAS, ("busy_timeout", "25000"))
    patch(sql_mixin, "SQLITE_PRAGMAS", patient, sql_mixin._set_sqlite_pragmas)
    require(stores := ObjectStoreFactory(), "store_instance")
    stores.store_instance = gate.objects
    loader = config_loader.get_objectstore_linkstate_factories
    patch(config_loader, "ObjectStoreFactory", lambda _: stores, loader)
    serve = uvicorn.run

    def serve_with_room(app: Any, **options: Any) -> None:
        serve(waiting_room.WaitingRoom(_with_whole_pieces(app)), **options)

    patch(uvicorn, "run", serve_with_room, _command._run_superlink_http_api)


def _with_whole_pieces(app: ASGIApp) -> ASGIApp:
    """Hand on a pushed piece in one part. Each of Flower's middlewares starts tasks for each."""

    async def gathering(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != "/v1/fleet/push-object":
            return await app(scope, receive, send)
        try:
            unread = [await Request(scope, receive).body()]
        except ClientDisconnect:
            return None

        async def replaying() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        return await app(scope, replaying, send)

    return gathering


def _logging_failure(store: Callable[..., None], *arguments: object) -> None:
    try:
        store(*arguments)
    except Exception as error:
        log(logging.ERROR, "A reply could not be stored: %s: %s", type(error).__name__, error)


def main() -> None:
    """Run the SuperLink. Arguments: the server's folder, and then those of `flower-superlink`."""
    storing = ThreadPoolExecutor(1)  # one reply at a time is half stored, and half fetched
    install_hooks(Gate(Path(sys.argv.pop(1)), lambda *job: storing.submit(_logging_failure, *job)))
    _command.flower_superlink()


if __name__ == "__main__":
    main()
