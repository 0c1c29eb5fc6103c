"""Where an own app's auditor keeps what it remembers: in Flower's context, or in a folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from flwr.app import ArrayRecord, Context
from torch import Tensor

FORMAT_VERSION = 1


@dataclass(frozen=True)
class InContext:
    """Lost when the node restarts. No global would do: a process plays many simulated nodes."""

    context: Context

    def load(self, key: str, committed: int) -> Mapping[str, Tensor]:
        """The last state saved. A Flower strategy never goes back to an earlier round."""
        saved = self.context.state.array_records.get(f"floa-{key}", ArrayRecord())
        return saved.to_torch_state_dict()

    def save(self, key: str, round_: int, state: Mapping[str, Tensor]) -> None:
        """Replace the last state."""
        self.context.state[f"floa-{key}"] = ArrayRecord(dict(state))


@dataclass(frozen=True)
class InFolder:
    """A file `KEY.safetensors` for each state, with its format version as metadata."""

    folder: Path

    def load(self, key: str, committed: int) -> Mapping[str, Tensor]:
        """The last state saved. A file that cannot be read raises, and is left as it is."""
        if not (path := self.folder / f"{key}.safetensors").exists():
            return {}
        try:
            with safetensors.safe_open(path, "pt") as file:
                if (found := (file.metadata() or {}).get("format-version")) != str(FORMAT_VERSION):
                    raise ValueError(
                        f"{path} has format version {found}; this release reads {FORMAT_VERSION}"
                    )
            return safetensors.torch.load(path.read_bytes())
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged; delete it to start afresh: {error}") from error

    def save(self, key: str, round_: int, state: Mapping[str, Tensor]) -> None:
        """Replace the last state, whole or not at all."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        own = {name: tensor.contiguous().clone() for name, tensor in state.items()}
        with (part := self.folder / f"{key}.part").open("wb") as file:
            file.write(safetensors.torch.save(own, {"format-version": str(FORMAT_VERSION)}))
            file.flush()
            os.fsync(file.fileno())
        part.replace(self.folder / f"{key}.safetensors")
