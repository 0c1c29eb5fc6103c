"""A deployment's own ServerApp, ClientApps and gate, on Flower's real grid in one process."""

from pathlib import Path

from conftest import Finished
from flwr.app import Context, RecordDict
from link import running

from floa_app.deploy import client_app, keys, server_app
from floa_app.deploy.party import Party
from strategies.flower_internals.gate import Gate


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def configure(folder, **changes):
    party = Party(Path(folder))
    party.write_config(party.config.model_copy(update=changes))


def play(make_link, folder, around=lambda name, behave: behave, resume_from=0):
    """Start every party, as after a crash of them all. `around` may change what a node does."""
    folder = Path(folder).absolute()
    link = make_link(Gate(folder / "server"))
    for path in sorted(folder.glob("*/node.key")):
        party = Party(path.parent)
        config = {"party": str(party.folder), **party.config.model_dump(by_alias=True)}
        behave = running(client_app.app, Context(0, 0, config, RecordDict(), {}))
        public = keys.as_flower_stores_it(keys.public_text(keys.read_key(path)))
        link.connect(around(party.folder.name, behave), public)
    run_config = {"party": str(folder / "server"), "resume-from": resume_from}
    server_app.app(link.grid, Context(0, 0, {}, RecordDict(), run_config))
    return Finished(0, "", folder / "server/run")


def refusals(run, round_):
    return {
        line["device"]: line["reason"]
        for line in run.lines("audit")
        if line["round"] == round_ and line["score"] is None
    }
