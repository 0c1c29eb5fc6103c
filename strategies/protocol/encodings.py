"""How an update travels: 4, 2 or about 1 byte for each parameter."""

import math
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from strategies.protocol.packets import PROTOCOL_VERSION, Packet, prefixed

Expected = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and type of each tensor, by name."""


class Encoding(Protocol):
    """A way to send a `(d,)` update."""

    def encode(self, update: Tensor) -> dict[str, Tensor]:
        """The tensors that travel, by name."""

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The float32 update, from tensors of the expected form."""

    def expected(self, size: int) -> Expected:
        """That form, for an update of so many values."""


class Float32:
    """Sent as it is."""

    def encode(self, update: Tensor) -> dict[str, Tensor]:
        return {"update": update}

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["update"]

    def expected(self, size: int) -> Expected:
        return {"update": ((size,), torch.float32)}


class BFloat16:
    """Sent as int16, since Flower's arrays are NumPy's, which has no bfloat16."""

    def encode(self, update: Tensor) -> dict[str, Tensor]:
        return {"update": update.bfloat16().view(torch.int16)}

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["update"].view(torch.bfloat16).float()

    def expected(self, size: int) -> Expected:
        return {"update": ((size,), torch.int16)}


class Int8:
    """Whole multiples of one step for each block, so that a large layer cannot blur a small one."""

    BLOCK = 256

    def encode(self, update: Tensor) -> dict[str, Tensor]:
        blocks = self._blocks(update)
        steps = blocks.abs().amax(dim=1) / 127
        levels = (blocks / steps[:, None]).nan_to_num_(0).round_().clamp_(-127, 127)
        return {"update": levels.flatten()[: len(update)].to(torch.int8), "steps": steps}

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        levels = tensors["update"]
        return self._blocks(levels).float().mul_(tensors["steps"][:, None]).flatten()[: len(levels)]

    def expected(self, size: int) -> Expected:
        blocks = math.ceil(size / self.BLOCK)
        return {"update": ((size,), torch.int8), "steps": ((blocks,), torch.float32)}

    def _blocks(self, values: Tensor) -> Tensor:
        return pad(values, (0, -len(values) % self.BLOCK)).view(-1, self.BLOCK)


ENCODINGS: dict[str, Encoding] = {"float32": Float32(), "bfloat16": BFloat16(), "int8": Int8()}


def encode_upload(update: Tensor, buffers: Mapping[str, Tensor], encoding: str) -> Packet:
    """A device's reply: its update, and its buffers' values as they are."""
    return Packet(
        {"version": PROTOCOL_VERSION, "holds": "update", "encoding": encoding},
        ENCODINGS[encoding].encode(update) | prefixed("buffer", buffers),
    )
