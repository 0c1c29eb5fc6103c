"""Prepare a simulated run, and start it on the local engine."""

import time

from floa_app.assembly.classes import with_positive_class
from floa_app.assembly.defence import with_trainer_defaults
from floa_app.assembly.experiment import resolved
from floa_app.runs.display import Display
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.loop import Run
from floa_app.runs.resuming import facts_about, reopened, resumed_settings
from floa_app.runs.rounds import Engine
from floa_app.settings.model import Settings
from floa_app.simulation.detectors import with_detector
from floa_app.simulation.local_engine import local_engine


def prepare(settings: Settings, display: Display) -> Run:
    """A run that is ready to start or to resume. Nothing is written into its folder yet."""
    started = time.monotonic()
    resumes = settings.run.resume or bool(settings.run.resume_from)
    folder = RunFolder.planned(
        settings.run.output_dir, f"{settings.defence.strategy} {settings.threat.attack}", resumes
    )
    if folder.exists():
        settings, experiment = reopened(folder, resumed_settings(settings, folder))
    else:
        settings, experiment = resolved(with_detector(settings, display))
    settings = with_trainer_defaults(settings, experiment.make_rule())
    settings = with_positive_class(settings, experiment.data)
    facts = facts_about(experiment.data)
    return Run(settings, experiment, folder, display, facts=facts, started=started)


def run_locally(run: Run) -> Line:
    """Complete the run in this process, and return its summary."""
    return run.complete(lambda: engine_of(run))


def engine_of(run: Run) -> Engine:
    """The local engine, with the parties' state in the run's folder."""
    return local_engine(run.experiment, run.experiment.make_store(run.folder.parties))
