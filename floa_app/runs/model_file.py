"""`model.safetensors`: its content, and the hash by which the audit log names it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from floa_app.data.schema import Schema
from floa_app.parties.experiment import Experiment
from floa_app.runs.finish_file import FINISH
from floa_app.runs.folder import FORMAT_VERSION, RunFolder
from floa_app.support.files import replacing
from floa_app.support.tensor_files import read_tensors, serialised
from strategies.protocol.global_model import GlobalModel

UNCLEANSED, SIGNATURES = "uncleansed.safetensors", "signatures.json"
_ABOUT_A_MODEL = (FINISH, UNCLEANSED, SIGNATURES, "errors.json", "comparison.json", "trigger.png")


@dataclass
class ModelFile:
    experiment: Experiment
    folder: RunFolder

    @property
    def exists(self) -> bool:
        return bool(self.folder.size("model.safetensors"))

    def hash(self, model: GlobalModel) -> str:
        """The SHA-256 of the file that `save` writes for this model."""
        return hashlib.sha256(self._content(model)).hexdigest()

    def load(self, path: Path) -> GlobalModel:
        """The model in a file that `save` wrote."""
        state = read_tensors(path, FORMAT_VERSION)[0]
        return self.experiment.initial_model.with_state(state).to(self.experiment.device)

    def save(self, model: GlobalModel, teacher: GlobalModel | None = None) -> None:
        """Replace the saved model in one rename, and remove what described the one before.

        A cleansed model's `teacher` is kept beside it, for further training.
        """
        with replacing(self.folder.path / "model.safetensors", durable=True) as file:
            file.write_bytes(self._content(model))
        for name in _ABOUT_A_MODEL:
            (self.folder.path / name).unlink(missing_ok=True)
        if teacher:
            with replacing(self.folder.path / UNCLEANSED, durable=True) as file:
                file.write_bytes(self._content(teacher))
        if self._description["preprocessing"].get("backbone", {}).get("lora-rank"):
            network = self.experiment.learner.network
            module: Any = network.module
            module.load_state_dict(network.state_dict(model))
            module.save_adapter(self.folder.path / "adapter")

    def _content(self, model: GlobalModel) -> bytes:
        state = self.experiment.learner.network.state_dict(model)
        return serialised(state, FORMAT_VERSION, **self._description)

    @cached_property
    def _description(self) -> Schema:
        return self.experiment.data.description()
