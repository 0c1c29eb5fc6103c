"""The model that a run saved, with how its inputs are made."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.problem import problem_for
from floa_app.assembly.tasks import load_task
from floa_app.data.examples import Examples
from floa_app.data.schema import Schema, stand_in_data
from floa_app.runs.folder import FORMAT_VERSION, RunFolder
from floa_app.settings.given import Given
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError
from floa_app.support.tensor_files import read_tensors
from floa_app.training.evaluation import Evaluator
from floa_app.training.network import Network
from floa_app.training.recipe import Recipe


@dataclass(frozen=True)
class SavedModel:
    network: Network
    about: Schema
    settings: Settings

    @classmethod
    def open(cls, path: Path, **code: Given) -> "SavedModel":
        """The model in a run's folder, or in that of a deployment's server.

        `code` is the `model` or the `task`, if that was an object in Python.
        """
        folder = RunFolder(path / "run" if (path / "party.toml").exists() else path)
        if not folder.exists() and not (folder.path / "model.safetensors").exists():
            raise InputError(f"{path} is not the folder of a run, or of a server that has run")
        about = read_tensors(file := folder.saved_model(), FORMAT_VERSION)[1]
        settings = folder.settings().changed(initial_model=str(file), **code)
        if settings.run.include and (own := folder.path.absolute().parent / "code").is_dir():
            is_server = (own.parent / "party.toml").exists()  # whose folder may have moved
            settings = settings.changed(include=str(own)) if is_server else settings
        make_own_code_importable(settings.run.include)
        task = load_task(settings)
        problem = problem_for(settings, stand_in_data(about), torch.device("cpu"), task)
        return cls(problem.network, about, settings)

    def outputs(self, examples: Examples) -> Tensor:
        """Computed as in the run's own evaluation, so that they round the same way."""
        rows = torch.arange(len(examples.targets))
        return Evaluator(self.network, Recipe(), examples, rows, 0).outputs(self.network.initial)
