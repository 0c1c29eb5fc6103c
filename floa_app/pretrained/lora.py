"""LoRA whose first factor stays as it was drawn (FFA-LoRA, Sun et al., 2024).

The mean of products BA is no product of means. With one A for everyone it is, so every rule's
weighted sum of updates is exactly that of the changes to the model, and uploads halve.
"""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.functional import layer_norm
from torch.nn.modules.batchnorm import _BatchNorm

from floa_app.pretrained.backbone import Backbone
from floa_app.support.errors import RunError
from floa_app.support.files import sync

_MODEL_CARD = "README.md"
"""peft's blank form, which names the cache's path."""


class Head(nn.Module):
    """`mean` and `std` are the frozen model's. The layer norm holds the scale as that changes."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], outputs: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("std", torch.tensor(std), persistent=False)
        self.linear = nn.Linear(len(mean), outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(layer_norm((features - self.mean) / self.std, self.mean.shape))


class Tuned(nn.Module):
    """Without a head it is a language model, and gives each text's loss and length."""

    def __init__(self, backbone: Backbone, rank: int, head: Head | None) -> None:
        super().__init__()
        self._backbone: Any = backbone
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=_targets(backbone.module))
        with warnings.catch_warnings(action="ignore"):  # it corrects fan_in_fan_out by itself
            self.adapted = get_peft_model(backbone.module, config)
        # For whoever loads the adapter: the base model by its own name, not the cache's path.
        config.base_model_name_or_path = backbone.source.name
        config.revision = backbone.source.revision or None
        for name, parameter in self.adapted.named_parameters():
            parameter.requires_grad_(".lora_B." in name)
        for layer in self.adapted.modules():  # frozen statistics need not travel
            layer._non_persistent_buffers_set.update(layer._buffers)
            if isinstance(layer, _BatchNorm):  # or loading would ask for its counter
                layer.track_running_stats = False
        self.head = head
        self.train()

    def train(self, mode: bool = True) -> "Tuned":
        """Dropout stays off, and BatchNorm keeps its pretrained statistics."""
        super().train(mode)
        self.adapted.eval()
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        backbone = self._backbone
        if self.head is None:
            return backbone.in_pieces(backbone.surprises, inputs)
        return self.head(backbone.in_pieces(backbone.features, inputs))

    def save_adapter(self, folder: Path) -> None:
        """In peft's own format, with what else predicting needs. A failed write changes nothing."""
        try:
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".adapter") as beside:
                self._write_adapter(Path(beside))
                files = [own for own in Path(beside).iterdir() if own.name != _MODEL_CARD]
                for file in files:
                    sync(file)
                folder.mkdir(exist_ok=True)
                for file in files:
                    file.replace(folder / file.name)
        except (OSError, safetensors.SafetensorError) as error:
            raise RunError(f"cannot write {folder}: {error}") from error

    def _write_adapter(self, folder: Path) -> None:
        self.adapted.save_pretrained(str(folder), save_embedding_layers=False)
        if self.head is not None:
            state = {**self.head.linear.state_dict(), **dict(self.head.named_buffers())}
            state = {name: own.cpu() for name, own in state.items()}
            safetensors.torch.save_file(state, folder / "head.safetensors")
            self._backbone.write_embedding(folder)


def _targets(module: nn.Module) -> list[str]:
    """The dense layers and plain convolutions, less those that only a head would use."""
    return [
        name
        for name, layer in module.named_modules()
        if not name.startswith(("lm_head", "pooler", "embed_out"))
        and (
            isinstance(layer, nn.Linear)
            or type(layer).__name__ == "Conv1D"  # GPT-2's dense layers
            or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
        )
    ]
