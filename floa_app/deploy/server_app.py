"""Flower's entry point on a real server. It has no path by which attackers could see updates."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from floa_app.deploy.assembly import assemble_party
from floa_app.deploy.draws import secret_seed_of
from floa_app.deploy.live import Live
from floa_app.deploy.party import Party
from floa_app.deploy.transport import DeployedNodes
from floa_app.parties.secrecy import Real
from floa_app.runs.exposure import left_out
from floa_app.runs.flower_log import failures_logged, log_display
from floa_app.runs.folder import RunFolder
from floa_app.runs.loop import Run
from floa_app.runs.resuming import resumed_settings
from floa_app.runs.rounds import Engine
from floa_app.support.errors import InputError
from floa_app.training.state import MemoryStore

_NO_NEW_BUDGET = (
    "earlier runs count too, and each device sizes its noise by its own num-server-rounds; "
    "lower the server's, or agree on a higher privacy-epsilon"
)

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Play the run in the server's folder, from its last checkpoint if it has one."""
    party = Party(Path(str(context.run_config["party"])))
    with failures_logged(), _refusal_noted(party):
        party.require_enough_sites()
        settings = party.settings.changed(
            resume=True, resume_from=context.run_config["resume-from"]
        )
        folder = RunFolder.planned(str(party.folder / "run"), resumes=True)
        if folder.exists():
            settings = resumed_settings(settings, folder)
        run = Run(
            settings, assemble_party(party, party.config), folder, log_display(), deployed=True
        )
        run.names = lambda: party.roster().device_names()
        nodes = DeployedNodes(run, party, grid, run.experiment.make_server().judge.has_auditor)
        if settings.defence.privacy_epsilon:
            left, run.privacy.spent_before = nodes.budgets(run.privacy.to_play)
            run.privacy.require_budget(left, _NO_NEW_BUDGET)
        elif run.experiment.guard and run.privacy.to_play:
            run.cautions += _left_out(run, party, nodes)
        run.complete(lambda: _start_engine(run, party, nodes))


def _left_out(run: Run, party: Party, nodes: DeployedNodes) -> list[str]:
    """Ask the devices' guards. Those that would stop in the first half of the rounds are named."""
    guard, names = run.experiment.guard, party.roster().device_names()
    assert guard is not None
    needed = math.ceil(guard.rounds * run.privacy.to_play / run.settings.run.num_server_rounds / 2)
    left, _ = nodes.budgets(needed)
    found = {
        names[device]: f"no more than {max(0, own)} rounds may be opened"
        for device, own in left.items()
        if own < needed
    }
    return left_out(found, len(left), run.experiment.protocol.fewest)


@contextmanager
def _refusal_noted(party: Party) -> Iterator[None]:
    """Leave bad input for `floa deploy start` to report, since `flwr run` exits with 0."""
    try:
        yield
    except InputError as error:
        Live(party.folder).update({"refusal": str(error)})
        raise


def _start_engine(run: Run, party: Party, nodes: DeployedNodes) -> Engine:
    seed = secret_seed_of(party.folder, run.folder.experiment_id)
    real = Real(party.folder, run.folder.experiment_id)
    server = replace(run.experiment, seed=seed, secrecy=real).make_server()
    if run.experiment.server.by_rows:
        server.judge.rows = lambda: run.experiment.told(party.roster().device_rows())
    server.fewest_selected = max(server.quorum, server.judge.protocol.fewest)
    nodes.begin()
    server.spool = nodes.spool
    return Engine(server, nodes, MemoryStore())
