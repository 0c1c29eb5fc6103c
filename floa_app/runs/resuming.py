"""What a run that goes on must have in common with the one in its folder."""

import hashlib
from contextlib import suppress

import numpy as np

from floa_app.assembly.experiment import assemble
from floa_app.data.examples import Data
from floa_app.data.names import positions_of
from floa_app.data.schema import Schema
from floa_app.parties.experiment import Experiment
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.migration import migrated
from floa_app.settings.fields import Trait
from floa_app.settings.given import Given
from floa_app.settings.lists import joined
from floa_app.settings.model import Settings, keys_of, validate
from floa_app.support.errors import InputError

_SHOWN = 5


def resumed_settings(settings: Settings, folder: RunFolder) -> Settings:
    """The run's saved settings, with those that were given again checked against them."""
    saved, given = folder.settings().as_config(), settings.as_config(settings.given)
    if saved["detector"]:
        given["detector"] = saved["detector"] = str(folder.path / "detector.safetensors")
    objects = {key: own for key, own in settings.values().items() if isinstance(own, Given)}
    # Data in memory is compared once it has been read, which can name what changed.
    free = keys_of(Trait.MAY_CHANGE) | {key for key in objects if objects[key].copy and saved[key]}
    for key, value in given.items():
        if key not in free and not _is_same(key, value, saved[key]):
            raise InputError(f"cannot resume with {key} = {value!r}: the run has {saved[key]!r}")
    return validate(saved | {key: given[key] for key in free & given.keys()} | objects)


def _is_same(key: str, given: object, saved: object) -> bool:
    """The saved positive class has the data's spelling, and an unset one was chosen."""
    if key == "positive-class":
        with suppress(InputError):
            return not given or bool(positions_of(joined([given]), [str(saved)], key))
    return given == saved


def reopened(folder: RunFolder, settings: Settings) -> tuple[Settings, Experiment]:
    """The experiment of the simulated run in `folder`, on its data as that run read it."""
    settings, schema = migrated(folder, settings)
    experiment = assemble(settings, stored=schema)
    _require_same_data(experiment.data, schema, folder)
    return settings, experiment


def facts_about(data: Data) -> Line:
    """What `run.json` notes of a simulation's data, so that a change to it shows on resuming."""
    facts: Line = {"examples": [len(data.train.targets), len(data.test.targets)]}
    # A task may compute its numbers, and another CPU would round them in another way.
    if not data.train.targets.is_floating_point() or data.preprocessing.get("kind") == "table":
        labels = (part.targets.cpu().numpy().tobytes() for part in (data.train, data.test))
        facts["labels-hash"] = hashlib.sha256(b"".join(labels)).hexdigest()
    return facts | ({"device-names": list(data.sites.devices)} if data.sites else {})


def _require_same_data(data: Data, schema: Schema, folder: RunFolder) -> None:
    """Refuse other data than the run's. It would be split anew, and trained examples be tested."""
    if change := _change(data, schema, folder.read_json("run.json")):
        raise InputError(
            f"the data has changed since the run in {folder.path}: {change}. Put it back, "
            "or start a new run on it, with this one's model as initial-model if you like"
        )


def _change(data: Data, schema: Schema, noted: Line) -> str:
    now, about = facts_about(data), data.description()
    before = now | noted
    if (sites := now.get("device-names", [])) != before.get("device-names", []):
        earlier = set(before["device-names"])
        changes = [f"{name!r} is gone" for name in sorted(earlier - set(sites))[:_SHOWN]]
        changes += [f"{name!r} is new" for name in sorted(set(sites) - earlier)[:_SHOWN]]
        return f"of the sites, {' and '.join(changes)}"
    if now["examples"] != before["examples"]:
        counts = (*before["examples"], *now["examples"])
        return "it had {:,} training and {:,} test examples, and has {:,} and {:,}".format(*counts)
    if now.get("labels-hash") != before.get("labels-hash"):
        return "the labels, or the order of the examples, are not the same"
    if "backbone" in about["preprocessing"].keys() - schema["preprocessing"].keys():
        return ""  # the description is of the data before the pretrained model
    for key in ("input-shape", "target-shape"):
        if about[key] != schema[key]:
            return f"its {key} was {schema[key]}, and is {about[key]}"
    old, new = schema["preprocessing"], about["preprocessing"]
    for key in ("mean", "std") if old.get("kind") == "image" else ():
        if not np.allclose(old[key], new[key], rtol=1e-4):
            return f"the pixels' {key} was {old[key]}, and is {new[key]}"
    return ""
