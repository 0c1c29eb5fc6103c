"""Flower's entry point for the task server of a simulation."""

from contextlib import suppress

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from floa_app.runs.flower_log import failures_logged, log_display
from floa_app.runs.folder import RunFolder
from floa_app.runs.loop import Run
from floa_app.runs.summary import summarise
from floa_app.settings.model import from_run_config
from floa_app.simulation.flower_engine import FlowerEngine
from floa_app.simulation.starting import prepare, run_locally
from floa_app.simulation.workspace import Workspace
from floa_app.support.errors import InputError

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    with failures_logged():
        run = _prepare(grid, context)
        if run.settings.run.engine == "local":
            run_locally(run)
        else:
            run.complete(lambda: _start_engine(run, grid))


def _prepare(grid: Grid, context: Context) -> Run:
    try:
        return prepare(from_run_config(context.run_config, grid.run.override_config), log_display())
    except InputError as error:
        with suppress(InputError, OSError):  # never into an earlier run's folder
            folder = RunFolder.planned(str(context.run_config.get("output-dir", "")), "failed")
            folder.write_summary(summarise([], 0, str(error)))
            log_display().say(f"Run folder: {folder.path}")
        raise


def _start_engine(run: Run, grid: Grid) -> FlowerEngine:
    workspace = Workspace(run.folder.state)
    workspace.publish(run.settings, run.experiment)
    return FlowerEngine(run.experiment, grid, workspace, run.settings.run.round_timeout)
