"""Flower's entry point on a real server. It has no path by which attackers could see updates."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from floa_app.assembly.privacy import build_protocol
from floa_app.deploy.assembly import assemble_party
from floa_app.deploy.briefing import Briefing
from floa_app.deploy.budgets import check_budgets, shortens
from floa_app.deploy.delivery import DeployedEnding
from floa_app.deploy.draws import secret_seed_of
from floa_app.deploy.link import Link
from floa_app.deploy.live import Live
from floa_app.deploy.party import Party
from floa_app.deploy.transport import DeployedNodes
from floa_app.parties.secrecy import Real
from floa_app.runs.flower_log import failures_logged, log_display
from floa_app.runs.folder import RunFolder
from floa_app.runs.loop import Run
from floa_app.runs.resuming import resumed_settings
from floa_app.runs.rounds import Engine
from floa_app.support.errors import InputError
from floa_app.training.state import MemoryStore

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Play the run in the server's folder, from its last checkpoint if it has one."""
    party = Party(Path(str(context.run_config["party"])))
    with failures_logged(), _refusal_noted(party):
        party.require_enough_sites()
        briefing = Briefing(link := Link(party, grid, log_display().say))
        if party.is_surveyed and not party.proposal:
            briefing.propose(
                max(party.settings.defence.quorum, build_protocol(party.settings).fewest)
            )
        run, nodes = _prepared(link, briefing, context)
        if shortens(run, nodes):
            link.party = Party(party.folder)
            run, nodes = _prepared(link, briefing, context)
        check_budgets(run, nodes)
        for lines in run.stepwise(lambda: _start_engine(run, nodes)):
            nodes.note_round(lines)


def _prepared(link: Link, briefing: Briefing, context: Context) -> tuple[Run, DeployedNodes]:
    party = link.party
    settings = party.settings.changed(resume=True, resume_from=context.run_config["resume-from"])
    folder = RunFolder.planned(str(party.folder / "run"), resumes=True)
    if folder.exists():
        settings = resumed_settings(settings, folder)
    run = Run(settings, assemble_party(party, party.config), folder, log_display(), deployed=True)
    nodes = DeployedNodes(run, link, briefing)
    run.names, run.reinstated = lambda: party.roster().device_names(), lambda: nodes.reinstated
    run.ending = DeployedEnding(settings, run.experiment, folder, nodes=nodes)
    return run, nodes


@contextmanager
def _refusal_noted(party: Party) -> Iterator[None]:
    """Leave bad input for `floa deploy start` to report, since `flwr run` exits with 0."""
    try:
        yield
    except InputError as error:
        Live(party.folder).update({"refusal": str(error)})
        raise


def _start_engine(run: Run, nodes: DeployedNodes) -> Engine:
    party = nodes.link.party
    seed = secret_seed_of(party.folder, run.folder.experiment_id)
    real = Real(party.folder, run.folder.experiment_id)
    server = replace(run.experiment, seed=seed, secrecy=real).make_server()
    if run.experiment.server.by_rows:
        server.judge.rows = lambda: run.experiment.told(party.roster().device_rows())
    server.fewest_selected = max(server.quorum, server.judge.protocol.fewest)
    nodes.begin(server.judge.rule)
    server.spool = nodes.spool
    return Engine(server, nodes, MemoryStore())
