"""`model.safetensors`: its content, and the hash by which the audit log names it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from floa_app.data.schema import Schema
from floa_app.parties.experiment import Experiment
from floa_app.runs.finish_file import FINISH
from floa_app.runs.folder import FORMAT_VERSION, RunFolder
from floa_app.support.files import replacing
from floa_app.support.tensor_files import serialised
from strategies.protocol.global_model import GlobalModel

_ABOUT_A_MODEL = (FINISH, "errors.json", "comparison.json", "trigger.png")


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

    def save(self, model: GlobalModel) -> None:
        """Replace the saved model in one rename, and remove what described the one before."""
        with replacing(self.folder.path / "model.safetensors", durable=True) as file:
            file.write_bytes(self._content(model))
        for name in _ABOUT_A_MODEL:
            (self.folder.path / name).unlink(missing_ok=True)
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
