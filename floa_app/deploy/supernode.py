"""A node's SuperNode process: which apps it runs, and what it notes in its log and status."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from flwr.app import Message
from flwr.common import log

from floa_app.deploy.live import Live
from floa_app.deploy.party import Party
from floa_app.deploy.trouble import Trouble, TroubleError, told_as
from floa_app.support.errors import describe
from floa_app.support.spreadsheets import one_line
from strategies.flower_internals.failures import failure
from strategies.flower_internals.hooks import HookError


class Owner:
    """Decides for a node's owner, and keeps `status.json` up to date for them."""

    def __init__(self, party: Party) -> None:
        self._party, self.live = party, Live(party.folder)

    def approves(self, digest: str) -> bool:
        """Whether `approved-apps.txt` lists this app. A refusal goes to the log and the status."""
        approved = digest in self._party.approved_apps()
        refusal = "" if approved else f"Refused the app {digest}: it is not in approved-apps.txt"
        self.live.update({"error": refusal})
        if refusal:
            print(f"ERROR: {refusal}", flush=True)
        return approved

    def note_contact(self, id_: int) -> None:
        """Note that the server has answered this node."""
        self.live.update({"node-id": id_, "contact": time.time(), "ended": ""}, at_most_every=10)

    def answer(self, request: Message, run_app: Callable[[], Message]) -> Message:
        """The app's reply, or a fixed reason for its failure, whose details stay on the node."""
        about, started, cause = request.metadata, time.monotonic(), ""
        round_ = int(about.group_id) if about.group_id.isdecimal() else None
        task = one_line(about.message_type.removeprefix("query."))[:40]
        self.live.update({"working": True, "round": round_, "task": task})
        try:
            with told_as(Trouble.APP):
                reply = run_app()
        except TroubleError as error:
            log(logging.ERROR, "Cannot %s in round %s: %s", task, round_, cause := error.details)
            reply = failure(request, str(error))
        seconds = round(time.monotonic() - started, 3)
        self.live.update({"working": False, "seconds": seconds, "error": cause})
        return reply


def _work(serve: Callable[[], None]) -> None:
    try:
        import floa_app.deploy.client_app  # noqa: F401 (it loads while the node connects)

        serve()
    except Exception as error:
        log(logging.ERROR, "The worker failed: %s", describe(error))
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    """Run the SuperNode. Arguments: the party's folder, and then those of `flower-supernode`."""
    owner = Owner(party := Party(Path(sys.argv.pop(1))))
    try:
        from strategies.flower_internals.supernode import SuperNode
        from strategies.flower_internals.worker import Worker

        worker, last_id = Worker(party.config.port, owner.answer), owner.live.facts.get("node-id")
        node = SuperNode(owner.approves, owner.note_contact, worker.work_on, last_id)
        node.install_hooks()
    except HookError as error:  # the supervisor reports it, and does not try again
        return owner.live.update({"refusal": str(error)})
    threading.Thread(target=_work, args=[worker.serve], daemon=True).start()
    return node.serve(party.folder / "flwr")


if __name__ == "__main__":
    main()
