"""A round's admitted updates, in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.protocol.packets import Packet
from strategies.rules.numerics.arithmetic import weighted_sum
from strategies.rules.updates import Updates

_VALUES_IN_A_BLOCK = 1 << 24


@dataclass(frozen=True)
class Upload:
    """One reply that passed admission."""

    update: Tensor
    square: float
    """The update's squared norm."""
    buffers: Mapping[str, Tensor]
    packet: Packet
    """The tensors as they came, under a header with nothing else that the device said."""


class Admitted(Updates):
    """The updates stay where they arrived, until a rule asks for the matrix."""

    def __init__(self, uploads: Mapping[int, Upload], refused: Mapping[int, str], size: int):
        self.devices = sorted(uploads)
        self.refused = refused
        self.bytes_received = size
        self.packets = {device: uploads[device].packet for device in self.devices}
        self.buffers = [uploads[device].buffers for device in self.devices]
        self.rows = [uploads[device].update for device in self.devices]
        self._squares = [uploads[device].square for device in self.devices]
        self._matrix: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0]) if self.rows else 0

    def matrix(self) -> Tensor:
        if self._matrix is None:
            self._matrix = self.rows[0].new_empty(self.shape)
            # Each decoded update is dropped once it is copied, so no second copy is ever held.
            for k, row in enumerate(self._matrix):
                self.rows[k] = row.copy_(self.rows[k])
        return self._matrix

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        count, size = self.shape
        width = max(1, _VALUES_IN_A_BLOCK // count)
        if self._matrix is not None or size <= width:
            yield from super().blocks()
            return
        for start in range(0, size, width):
            yield start, torch.stack([row[start : start + width] for row in self.rows])

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        return weighted_sum(coefficients, self.rows)

    def divergence(self, scales: Tensor, moved: Tensor) -> float:
        """FL-OA's Equation 16: the rescaled updates' mean squared distance from `moved`."""
        along = torch.stack([row @ moved for row in self.rows]).cpu().double()
        scales = scales.cpu()
        spread = scales.square() * along.new_tensor(self._squares) - 2 * scales * along
        return max(0.0, float(spread.mean()) + float(moved @ moved))
