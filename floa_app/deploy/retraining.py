"""`floa deploy retrain`: set the server up to train on from its current model."""

import re
from itertools import count

from floa_app.deploy.models import version_of
from floa_app.deploy.party import RETRAINING_FILE, Party
from floa_app.runs.folder import RunFolder
from floa_app.runs.model_file import UNCLEANSED
from floa_app.runs.versions import Versions
from floa_app.settings.reading import read_toml
from floa_app.support.errors import InputError
from floa_app.support.files import write_toml


def prepare(server: Party, rounds: int | None) -> str:
    """Move the finished run to `runs/`, and return what the next start does, for the log.

    A retraining that was stopped is left as it is, so the same command goes on with it.
    """
    if server.config.role != "server":
        raise InputError(f"{server.folder} is not the server's folder")
    run, versions = RunFolder(server.folder / "run"), Versions(server.folder)
    if (
        run.exists()
        and run.summary().get("status") != "finished"
        and "failure" not in run.summary()
    ):
        if (server.folder / RETRAINING_FILE).exists() and not rounds:
            return "The last retraining has not finished, and goes on."
        raise InputError(f"the run in {run.path} has not finished; finish it, or move it away")
    if run.exists() and not versions.current and run.size("model.safetensors"):
        version_of(run, versions)  # a run of format version 1 made none
    if not (number := versions.current):
        raise InputError("there is no model to train on from; `floa deploy start` trains the first")
    if run.exists():
        places = (server.folder / "runs" / str(own) for own in count(1))
        (place := next(own for own in places if not own.exists())).parent.mkdir(exist_ok=True)
        run.path.rename(place)
    name = UNCLEANSED if versions.folder(number).size(UNCLEANSED) else "model.safetensors"
    start = {"initial-model": f"models/{number}/{name}", "root-start": 0}
    write_toml(server.folder / RETRAINING_FILE, start)
    if rounds:
        shorten(Party(server.folder), rounds)
    return f"Training on from version {number}."


def shorten(server: Party, rounds: int) -> None:
    """Give the retraining so many rounds, over which the server's rate then falls."""
    path, options = (
        server.folder / RETRAINING_FILE,
        server.settings.training.server_optimizer_options,
    )
    options = re.sub(r"\brounds=\d+", f"rounds={rounds}", options)
    write_toml(
        path, read_toml(path) | {"num-server-rounds": rounds, "server-optimizer-options": options}
    )
