"""Flower's SuperLink, with a gate before what nodes send."""

import sys
from pathlib import Path

from flwr.superlink.cli import flower_superlink
from flwr.superlink.servicer.fleet import fleet_handlers

from floa_app.deploy.gate import Gate


def main() -> None:
    """Arguments: the server's folder, and then those of `flower-superlink`."""
    gate = Gate(Path(sys.argv.pop(1)))
    vars(fleet_handlers).update(push_messages=gate.push_messages, push_object=gate.push_object)
    flower_superlink()


if __name__ == "__main__":
    main()
