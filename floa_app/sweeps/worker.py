"""One cell, in a worker process."""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from floa_app.support.errors import RunError
from floa_app.support.own_code import survived
from floa_app.sweeps.cells import Cell
from floa_app.sweeps.folder import SweepFolder
from floa_app.sweeps.identity import Keys
from floa_app.sweeps.studies import perform


@dataclass(frozen=True)
class CellJob:
    cell: Cell
    study: str
    folder: SweepFolder
    directory: Path
    """The sweep's working directory, from which paths and the user's modules are found."""


class Workers(Protocol):
    @property
    def slots(self) -> int:
        """How many cells run at once."""

    def run(self, jobs: Sequence[CellJob]) -> Iterator[CellJob]:
        """Each job as it ends."""


def run_job(job: CellJob) -> None:
    """A failure is left in the cell's summary."""
    os.chdir(job.directory)
    key, settings, folder = job.cell.key, job.cell.settings, job.folder.cell(job.cell.key)
    # Another shard may be at this cell, or a worker of a sweep that was just killed.
    with FileLock(folder.path.with_name(f".{key}.lock")):
        algorithm = Keys().algorithm(settings)
        if job.folder.is_superseded(key, algorithm):
            job.folder.set_aside(key)
        if job.folder.has_result(key):
            return
        (folder.path / "summary.json").unlink(missing_ok=True)
        if not (job.study == "run" and settings.run.checkpoint_every and folder.exists()):
            shutil.rmtree(folder.path, ignore_errors=True)
        try:
            if Keys().of(settings, job.study) != key:
                raise RunError("your code or data changed while the sweep ran; start it again")
            perform(job.study, settings, folder, algorithm)
        except Exception as error:
            if not job.folder.has_result(key):
                record_failure(job, survived(error))
                return
        # They can hold a model for each device, and a finished cell never goes on.
        folder.remove_state()
        shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)


def record_failure(job: CellJob, cause: str) -> None:
    folder = job.folder.cell(job.cell.key)
    folder.write_summary(
        {**(job.folder.summary(job.cell.key) or {}), "status": "failed", "error": cause}
    )
