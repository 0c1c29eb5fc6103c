"""How a text model's token states become one vector for the text."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from floa_app.settings.checking import canonical_key
from floa_app.support.errors import InputError

Pooling = Literal["mean", "cls", "last", "max", "mean-sqrt", "weighted-mean"]
Activation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]


class _Stored(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=canonical_key, populate_by_name=True
    )


class Dense(_Stored):
    """A frozen dense layer, and the name of its activation in `torch.nn`."""

    kind: Literal["dense"] = "dense"
    folder: str
    activation: Activation

    @property
    def file(self) -> str:
        return f"{self.folder}/model.safetensors"


class Normalize(_Stored):
    """Scaling to a length of 1."""

    kind: Literal["normalize"] = "normalize"


class Embedding(_Stored):
    """All that comes before and after the transformer. By default, the mean over the tokens."""

    prefix: str = ""
    lower_case: bool = False
    pools_prefix: bool = True
    """Whether the prefix's tokens count in the pooling. The transformer sees them either way."""
    pooling: tuple[Pooling, ...] = Field(default=("mean",), min_length=1)
    """The vectors of several poolings are concatenated."""
    layers: tuple[Dense | Normalize, ...] = ()

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    @property
    def dense_layers(self) -> list[Dense]:
        return [layer for layer in self.layers if isinstance(layer, Dense)]

    def written(self, text: str) -> str:
        """What the tokenizer gets for this text."""
        text = self.prefix + text
        return text.lower() if self.lower_case else text

    def vectors(self, states: Tensor, counted: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        """A vector for each text, from the `states` of the tokens that are `counted`.

        `weights` has each dense layer's, as `FOLDER.weight` and `FOLDER.bias`.
        """
        vectors = torch.cat([_pooled(states, counted, own) for own in self.pooling], dim=1)
        for layer in self.layers:
            if isinstance(layer, Dense):
                names = f"{layer.folder}.weight", f"{layer.folder}.bias"
                weight, bias = (weights[name].to(vectors.device) for name in names)
                vectors = getattr(nn, layer.activation)()(linear(vectors, weight, bias))
            else:
                vectors = normalize(vectors)
        return vectors


class EmbeddingOptions(BaseModel):
    """What the user set in `model-options`. None leaves it as the model was published."""

    pooling: Pooling | None = None
    prefix: str | None = None

    @field_validator("prefix")
    @classmethod
    def _as_meant(cls, prefix: str) -> str:
        """A space follows it, since only quotes would keep one that was typed."""
        if prefix.strip().lower() in ("", "none"):
            return ""
        return prefix if prefix[-1].isspace() else f"{prefix} "

    def require_same_as(self, stored: Embedding) -> None:
        """Refuse an option that would give a trained head other vectors than it knows."""
        if self.prefix not in (None, stored.prefix):
            raise InputError(f"it was trained with the prefix {stored.prefix!r}; leave prefix out")
        if self.pooling and (stored.pooling != (self.pooling,) or stored.layers):
            steps = ", ".join([*stored.pooling, *(layer.kind for layer in stored.layers)])
            raise InputError(f"it was trained with the pooling {steps}; leave pooling out")


def _pooled(states: Tensor, counted: Tensor, pooling: Pooling) -> Tensor:
    """Each text's counted tokens are one run, and any padding comes after them."""
    if pooling == "max":
        return states.masked_fill(~counted[..., None], -torch.inf).amax(dim=1)
    if pooling == "cls":
        shares = counted & (counted.cumsum(dim=1) == 1)
    elif pooling == "last":
        shares = counted & (counted.cumsum(dim=1) == counted.sum(dim=1, keepdim=True))
    elif pooling == "weighted-mean":
        shares = counted * torch.arange(1, counted.shape[1] + 1, device=counted.device)
    else:
        shares = counted
    total = shares.sum(dim=1, keepdim=True)
    divisor = total.sqrt() if pooling == "mean-sqrt" else total
    return (states * shares[..., None]).sum(dim=1) / divisor
