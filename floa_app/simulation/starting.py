"""Prepare a simulated run, and start it on the local engine."""

import time

from floa_app.assembly.experiment import assemble
from floa_app.parties.stores import store_for
from floa_app.runs.display import Display
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.loop import Run
from floa_app.runs.resuming import resumed_settings
from floa_app.settings.model import Settings
from floa_app.simulation.detectors import with_detector
from floa_app.simulation.local_engine import local_engine


def prepare(settings: Settings, display: Display) -> Run:
    started = time.monotonic()
    resumes = settings.resume or bool(settings.resume_from)
    folder = RunFolder.planned(
        settings.output_dir, f"{settings.strategy} {settings.attack}", resumes
    )
    if folder.exists():
        settings = resumed_settings(settings, folder)
    settings = with_detector(settings, display)
    return Run(settings, assemble(settings), folder, display, started=started)


def run_locally(run: Run) -> Line:
    experiment = run.experiment
    return run.complete(lambda: local_engine(experiment, store_for(experiment, run.folder.parties)))
