"""The model that a run saved, with how its inputs are made."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from floa_app.assembly.classes import positive_position
from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.problem import Problem, problem_for
from floa_app.assembly.tasks import load_task
from floa_app.data.examples import Examples
from floa_app.data.names import positions_of
from floa_app.data.schema import Schema, stand_in_data
from floa_app.finishing.finish import Finish
from floa_app.runs.finish_file import read_finish
from floa_app.runs.folder import FORMAT_VERSION, RunFolder
from floa_app.runs.versions import folder_of
from floa_app.settings.given import Given
from floa_app.settings.lists import joined
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError
from floa_app.support.tensor_files import read_tensors
from floa_app.training.evaluation import Evaluator
from floa_app.training.network import Network
from floa_app.training.recipe import Recipe
from floa_app.training.scores import Threshold


def problem_of(folder: RunFolder, settings: Settings, file: Path) -> Problem:
    """The model in one of the folder's files, built without any data."""
    parties = (own for own in folder.path.absolute().parents[:2] if (own / "party.toml").exists())
    if settings.run.include and (party := next(parties, None)):  # whose folder may have moved
        settings = settings.changed(include=str(party / "code"))
    make_own_code_importable(settings.run.include)
    settings, about = (
        settings.changed(initial_model=str(file)),
        read_tensors(file, FORMAT_VERSION)[1],
    )
    return problem_for(settings, stand_in_data(about), torch.device("cpu"), load_task(settings))


@dataclass(frozen=True)
class SavedModel:
    """`sites` are the names of those that trained it."""

    network: Network
    about: Schema
    settings: Settings
    finish: Finish = field(default_factory=Finish)
    sites: Sequence[str] = ()

    @classmethod
    def open(cls, path: Path, **code: Given) -> "SavedModel":
        """The model in a run's folder, or the current one of a deployment's server or site.

        `code` is the `model` or the `task`, if that was an object in Python.
        """
        file = (folder := folder_of(path)).saved_model()
        about, settings = read_tensors(file, FORMAT_VERSION)[1], folder.settings().changed(**code)
        facts = folder.read_json("run.json") if folder.exists() else {}
        network, sites = problem_of(folder, settings, file).network, facts.get("device-names", ())
        model = cls(network, about, settings, read_finish(folder), sites)
        return model.at_site(facts["site"]) if "site" in facts else model

    def at_site(self, site: str) -> "SavedModel":
        """With that site's model for all rows, whichever site they name."""
        if not self.sites:
            raise InputError("this run had no sites, so it has only one model")
        name = self.sites[positions_of(joined([site]), self.sites, "site")[0]]
        finish = replace(self.finish, sites={})
        if not (own := self.finish.sites.get(name)):
            return replace(self, finish=finish)
        module = copy.deepcopy(self.network.module)
        module.load_state_dict(self.network.state_dict(own.over(self.network.initial)))
        finish = replace(finish, calibration=own.calibration)
        return replace(self, network=Network(module), finish=finish)

    def deciding_at(self, threshold: float) -> "SavedModel":
        """With this threshold on the positive class's probability."""
        if len(self.about["classes"]) != 2:
            raise InputError("a threshold needs a model of two classes")
        if not 0 <= threshold <= 1:
            raise InputError(f"the threshold is {threshold}, and must be from 0 to 1")
        positive = positive_position(self.settings.data, stand_in_data(self.about))
        return replace(self, finish=replace(self.finish, threshold=Threshold(positive, threshold)))

    def used_with(self, site: str | None, threshold: float | None) -> "SavedModel":
        """`at_site` and `deciding_at`, for those that are given."""
        model = self if site is None else self.at_site(site)
        return model if threshold is None else model.deciding_at(threshold)

    def outputs(self, examples: Examples, rows: Mapping[str, Tensor] | None = None) -> Tensor:
        """The calibrated outputs. `rows` has the positions of each site's examples, by its name.

        They are computed as in the run's own evaluation, so that they round the same way.
        """
        every = Evaluator(self.network, Recipe(), examples, torch.arange(len(examples.targets)), 0)
        shared = self.network.initial
        return self.finish.outputs(shared, every.outputs(shared), rows or {}, every.outputs_at)
