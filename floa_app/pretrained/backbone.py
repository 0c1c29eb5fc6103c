"""What every pretrained model gives, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from floa_app.support.errors import InputError
from floa_app.support.memory import require_memory
from strategies.protocol.packets import digest

if TYPE_CHECKING:  # the hub's client is an extra
    from floa_app.pretrained.hub import Source

_COPIES_WHILE_LOADING = 2
_EXAMPLES_AT_ONCE = 32


class Backbone(ABC):
    takes: Literal["text", "image"]
    module: nn.Module
    source: "Source"
    files: dict[str, str]
    """The digest of each file, beside the weights, that shapes what the module computes."""
    missing: Sequence[str]
    """The weights in use that the checkpoint lacks, and that were drawn at random."""

    @abstractmethod
    def prepare(self, raw: Tensor) -> Tensor:
        """From a text's bytes, or from pixels of 0 to 255, to what `features` takes."""

    @abstractmethod
    def features(self, prepared: Tensor) -> Tensor:
        """A vector for each example."""

    def warnings(self, raw: Tensor) -> Sequence[str]:
        return ()

    def write_embedding(self, folder: Path) -> None:
        """Write what a program needs, beside the module, to compute the same `features`."""
        return

    def in_pieces(self, compute: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """`compute(inputs)`, which treats each example alone, in less time and memory."""
        pieces = self._alike(inputs)
        if not torch.is_grad_enabled():  # a backward pass would keep them all anyway
            pieces = [rows for piece in pieces for rows in piece.split(_EXAMPLES_AT_ONCE)]
        found = torch.cat([compute(inputs[rows]) for rows in pieces])
        return found[torch.cat(pieces).argsort()]

    def _alike(self, inputs: Tensor) -> list[Tensor]:
        """The rows, in groups that are best computed together."""
        return [torch.arange(len(inputs))]

    @cached_property
    def digest(self) -> str:
        return digest(self.module.state_dict(), {})

    def identity(self) -> dict[str, Any]:
        """What a run stores, to load the same model again and to tell it from any other."""
        if self.missing:
            raise InputError(
                f"its checkpoint lacks {len(self.missing):,} of the model's tensors, such as "
                f"{self.missing[0]}, which would be random; it does not fit its config.json"
            )
        return {"digest": self.digest, "files": self.files, "revision": self.source.revision}

    def require_identity(self, stored: Mapping[str, Any]) -> None:
        """Without `files`, the weights alone count."""
        if self.digest != stored["digest"]:
            raise InputError(
                "it has other weights here than it was trained with: their digest is "
                f"{self.digest[:16]}, and not {stored['digest'][:16]}"
            )
        files = stored.get("files", self.files)
        if changed := sorted({name for name, _ in files.items() ^ self.files.items()}):
            raise InputError(
                f"it has another {' and '.join(changed)} here than it was trained with"
            )


def require_room(outline: nn.Module) -> None:
    """`outline` is on the meta device, so this comes before the download."""
    count = sum(parameter.numel() for parameter in outline.parameters())
    needed = 4 * count * _COPIES_WHILE_LOADING
    require_memory(needed, f"its {count:,} parameters", "choose a smaller model")
