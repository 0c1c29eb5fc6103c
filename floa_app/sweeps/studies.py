"""What a cell does: an ordinary run, or one of the papers' two other kinds of experiment."""

import time
from typing import Any

from floa_app.runs.display import Display
from floa_app.runs.folder import RunFolder
from floa_app.settings.model import Settings
from floa_app.simulation.starting import prepare, run_locally
from floa_app.studies.bound.study import study as bound_study
from floa_app.studies.bound.study import theorem_settings
from floa_app.studies.importance import importance_settings, importance_study


def adapted(study: str, settings: Settings) -> Settings:
    """The settings that the study really uses."""
    adapt = {"bound": theorem_settings, "importance": importance_settings}.get(study)
    return adapt(settings) if adapt else settings


def perform(study: str, settings: Settings, folder: RunFolder, algorithm: str) -> None:
    """Leaves `summary.json` in `folder`, and the `algorithm`'s hash in its `run.json`."""
    settings = adapted(study, settings).changed(output_dir=str(folder.path))
    if study == "run":
        run = prepare(settings.changed(resume=True), Display())
        run.facts["algorithm"] = algorithm
        run_locally(run)
        return
    started = time.monotonic()
    found = _bound(settings) if study == "bound" else importance_study(settings)
    folder.note({"algorithm": algorithm})
    folder.write_summary({"status": "finished", "seconds": time.monotonic() - started, **found})


def _bound(settings: Settings) -> dict[str, Any]:
    found = bound_study(settings, lambda _: None)
    measured = [row for row in found["rows"] if row["measured"] is not None]
    best = min(measured, key=lambda row: row["measured"])["local-steps"] if measured else None
    return {
        "best-local-steps": best,
        "recommended-local-steps": found["recommended-local-steps"],
        "bound": found,
    }
