"""What a run folder of format version 1 lacks, worked out from what it has."""

from contextlib import suppress

import torch
from torch.utils.data import Dataset

from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.problem import load_problem
from floa_app.data.schema import Schema, shown_classes
from floa_app.runs.folder import FORMAT_VERSION, RunFolder
from floa_app.settings.model import Settings
from floa_app.settings.reading import read_toml
from floa_app.support.errors import InputError
from floa_app.support.tensor_files import read_tensors


def migrated(folder: RunFolder, settings: Settings) -> tuple[Settings, Schema]:
    """A simulated run's `settings` and the description of its data, as today's runs store them.

    Nothing is written. In version 1 only a saved model has the description, so that of a run that
    never finished is fitted again, by the rules of its release. Its figures spoke of the second
    of two classes, and go on doing so.
    """
    is_stored = folder.size("schema.json")
    schema = folder.read_json("schema.json") if is_stored else _released_schema(folder, settings)
    if len(classes := shown_classes(schema)) == 2 and not settings.data.positive_class:
        settings = settings.changed(positive_class=classes[1])
    return settings, schema


def _released_schema(folder: RunFolder, settings: Settings) -> Schema:
    from floa_app.data.tables.migration import released_schema  # pandas is slow to import

    table_version = read_toml(folder.path / "settings.toml").get("table-version", 1)
    if folder.size("model.safetensors"):
        saved = read_tensors(folder.saved_model(), FORMAT_VERSION)[1]
        return released_schema(settings, table_version, saved)
    if settings.training.task or isinstance(getattr(settings.data.dataset, "value", None), Dataset):
        make_own_code_importable(settings.run.include)
        return load_problem(settings, torch.device("cpu")).data.description()
    return released_schema(settings, table_version)


def algorithm_of(cell: RunFolder) -> str | None:
    """The hash of the algorithm that a sweep's cell ran, or None if today's is as good.

    Version 1 noted no hash. The release's tests show which of its results today's code repeats,
    so list here any that it no longer does.
    """
    with suppress(InputError):  # a cell that has not begun, or that is no run
        if noted := cell.read_json("run.json").get("algorithm"):
            return str(noted)
        stored = read_toml(cell.path / "settings.toml")
        changed = (
            "fl-oa-cone" in stored["strategy"] and "table-version" not in stored,  # a fixed bar
            stored.get("private"),  # which rounded small weights to 0
            stored["model"].startswith("hf:") and "max-tokens" not in stored["model-options"],
        )
        if cell.version == 1 and any(changed):
            return "changed since version 1"
    return None


def note_algorithm(cell: RunFolder, algorithm: str) -> None:
    """Give a result of version 1 that still holds today's hash, so that later changes show."""
    if cell.size("summary.json") and algorithm_of(cell) is None:
        with suppress(InputError):
            cell.note({"algorithm": algorithm})
