"""Flower's SuperLink, with a gate before what nodes send, and a waiting room for idle ones."""

import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from flwr.common import log
from flwr.supercore import sql_mixin
from flwr.superlink.cli import flower_superlink
from flwr.superlink.servicer.fleet import fleet_handlers

from floa_app.deploy.gate import Gate
from floa_app.deploy.waiting_room import WaitingRoom
from floa_app.support.errors import describe


def _logging_failure(store: Callable[..., None], *arguments: object) -> None:
    try:
        store(*arguments)
    except Exception as error:
        log(logging.ERROR, "A reply could not be stored: %s", describe(error))


def main() -> None:
    """Arguments: the server's folder, and then those of `flower-superlink`."""
    storing = ThreadPoolExecutor(1)  # one reply at a time is half stored, and half fetched
    gate = Gate(Path(sys.argv.pop(1)), lambda *work: storing.submit(_logging_failure, *work))
    vars(fleet_handlers).update(push_messages=gate.push_messages, push_object=gate.push_object)
    # After Flower's 5 s, a node that found the database busy would get an error, and exit.
    vars(sql_mixin)["SQLITE_PRAGMAS"] = (*sql_mixin.SQLITE_PRAGMAS, ("busy_timeout", "25000"))
    serve = uvicorn.run
    vars(uvicorn)["run"] = lambda app, **options: serve(WaitingRoom(app), **options)
    flower_superlink()


if __name__ == "__main__":
    main()
