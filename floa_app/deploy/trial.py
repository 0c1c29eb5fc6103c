"""`floa deploy try`: a copy of the whole federation, on loopback."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from floa_app.deploy.party import RETRAINING_FILE, Party
from floa_app.deploy.starting import start_server, started
from floa_app.deploy.templates import DOWNLOADS
from floa_app.parties.secrecy import ACCOUNT
from floa_app.settings.reading import read_toml
from floa_app.support.errors import InputError
from floa_app.support.files import write_toml
from floa_app.support.processes import free_port, running, search_path

_NOT_COPIED = (
    "flwr",
    "run",
    "state",
    "*.log*",
    "status.json",
    "models",
    "runs",
    ACCOUNT,
    DOWNLOADS,
    RETRAINING_FILE,
)


def loopback_copy(parties: Sequence[Party], target: Path, rounds: int) -> list[Party]:
    """Copies of the parties' folders in `target`, which read their data where it lies."""
    address, copies = f"127.0.0.1:{free_port()}", []
    for party in parties:
        copy = Party(target / party.folder.name)
        shutil.copytree(party.folder, copy.folder, ignore=partial(_not_copied, party))
        source = _data_source(party, parties)
        changes = {
            "address": address,
            "port": free_port(),
            "data": str(source.folder / source.config.data) if source.config.data else "",
            "test_data": str(party.folder / party.config.test_data)
            if party.config.test_data
            else "",
            "decimal": source.config.decimal,
            "listen": 0,
            "metrics_port": 0,
        }
        copy.write_config(party.config.model_copy(update=changes))
        settings = read_toml(copy.folder / "settings.toml") | {"num-server-rounds": rounds}
        write_toml(copy.folder / "settings.toml", settings)
        copies.append(copy)
    return copies


def _not_copied(party: Party, folder: str, names: list[str]) -> set[str]:
    own = {party.folder / name for name in (party.config.data, party.config.test_data)}
    data = {name for name in names if Path(folder, name) in own}
    if Path(folder) != party.folder:
        return data
    return data | shutil.ignore_patterns(*_NOT_COPIED)(folder, names)


def _data_source(party: Party, parties: Sequence[Party]) -> Party:
    """The party itself; but a device with a budget of privacy keeps all of it for the real run."""
    if party.config.role != "device" or not party.settings.defence.privacy_epsilon:
        return party
    for auditor in (own for own in parties if own.config.role == "auditor"):
        return auditor
    raise InputError("with privacy-epsilon a trial trains on the root data, so it needs an auditor")


def try_federation(
    parties: Sequence[Party], target: Path, rounds: int, say: Callable[[str], None]
) -> None:
    """Play some rounds in `target`. The logs and the run stay there, and the keys do not."""
    if not any(party.config.role == "server" for party in parties):
        raise InputError("a trial needs the folder that holds all the parties, the server too")
    if any(_data_source(party, parties) is not party for party in parties):
        say("The devices train on the auditor's root data, so that no privacy budget is spent.")
    try:
        _play(loopback_copy(parties, target, rounds))
    finally:
        for key in list(target.rglob("*.key")):
            key.unlink()


def _play(copies: Sequence[Party]) -> None:
    server = next(party for party in copies if party.config.role == "server")
    environment = {**os.environ, "PATH": search_path()}
    with started(server) as say, ExitStack() as stack:

        def start_nodes() -> None:
            for node in (party for party in copies if party is not server):
                command = ["floa", "deploy", "start", str(node.folder)]
                stack.enter_context(running(command, environment, node.folder / "node.log"))

        start_server(server, 0, say, start_nodes)
