"""Where each layer lies in a flat vector of parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The names and shapes of a model's trainable tensors, in the vector's order."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        """The layout of these tensors, in their order."""
        return cls(tuple(tensors), tuple(tuple(tensor.shape) for tensor in tensors.values()))

    @cached_property
    def sizes(self) -> Sequence[int]:
        """Each tensor's number of values."""
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        """The length of the flat vector, d."""
        return sum(self.sizes)

    @cached_property
    def layers(self) -> Sequence[slice]:
        """The tensors of one module, such as a weight and its bias, make one layer."""
        ends = zip(self.names, accumulate(self.sizes), strict=True)
        modules = groupby(ends, key=lambda pair: pair[0].rpartition(".")[0])
        return [slice(*span) for span in pairwise([0, *(list(own)[-1][1] for _, own in modules)])]

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The named tensors as one new `(d,)` float32 vector."""
        return torch.cat([tensors[name].detach().reshape(-1).float() for name in self.names])

    def output_layer(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Views of `(n, d)` rows: the last matrix as `(n, outputs, inputs)`, and its bias if any.

        Without a matrix, each value counts as an output.
        """
        tensors = list(self.views(rows).values())
        last = max((k for k, tensor in enumerate(tensors) if tensor.ndim > 2), default=None)
        if last is None:
            return rows[:, :, None], None
        weights, after = tensors[last].flatten(2), tensors[last + 1 : last + 2]
        return weights, next((own for own in after if own.shape == weights.shape[:2]), None)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each layer of a `(..., d)` tensor, sharing its memory."""
        pieces = flat.split(list(self.sizes), dim=-1)
        return {
            name: piece.view((*flat.shape[:-1], *shape))
            for name, shape, piece in zip(self.names, self.shapes, pieces, strict=True)
        }
