"""A round's admitted updates, in memory or on disk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.protocol.packets import Packet
from strategies.protocol.spool import Spool
from strategies.rules.numerics.arithmetic import weighted_sum
from strategies.rules.updates import Updates

_VALUES_IN_A_BLOCK = 1 << 24


@dataclass(frozen=True)
class Upload:
    """One reply that passed admission."""

    update: Tensor
    square: float | None
    """The update's squared norm, unless it is masked."""
    buffers: Mapping[str, Tensor]
    packet: Packet
    """The tensors as they came, under a header with nothing else that the device said."""

    def kept_in(self, spool: Spool) -> "Upload":
        """The same, with its tensors in the spool. Buffers are small, and stay in memory."""
        tensors = spool.keep(self.packet.tensors)
        is_decoded = self.packet.tensors.get("update") is not self.update
        update = (spool.keep({"update": self.update}) if is_decoded else tensors)["update"]
        packet = (
            self.packet if tensors is self.packet.tensors else Packet(self.packet.header, tensors)
        )
        spool.release()
        return Upload(update, self.square, self.buffers, packet)


class Admitted(Updates):
    """A round's replies, after admission. The updates stay where they are until a rule asks.

    Args:
        uploads: Those that passed, by device.
        refused: By device, why its reply did not pass.
        device: Where the rule computes.
        spool: If it holds the updates, no more than a row or a block is in memory at a time,
            unless a rule asks for the matrix.
    """

    bytes_received = 0
    """Of all replies, the refused ones too."""

    epsilon: float | None = None
    """The most that a device says it has spent of its budget of privacy."""

    def __init__(
        self,
        uploads: Mapping[int, Upload],
        refused: Mapping[int, str],
        device: torch.device,
        spool: Spool | None,
    ) -> None:
        self.devices, self.refused = sorted(uploads), refused
        self.packets = {device: uploads[device].packet for device in self.devices}
        self.buffers = [uploads[device].buffers for device in self.devices]
        self.rows = [uploads[device].update for device in self.devices]
        self._squares = [uploads[device].square for device in self.devices]
        self._device, self._spool, self.is_on_disk = device, spool, bool(spool and spool.is_used)
        self._matrix: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0]) if self.rows else 0

    def matrix(self) -> Tensor:
        if self._matrix is None:
            self._matrix = self.row(0).new_empty(self.shape)
            # Each decoded update is dropped once it is copied, so no second copy is ever held.
            for k, row in enumerate(self._matrix):
                self.rows[k] = row.copy_(self.row(k))
        return self._matrix

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        count, size = self.shape
        width = max(1, _VALUES_IN_A_BLOCK // count)
        if self._matrix is not None or size <= width:
            yield from super().blocks()
            return
        for start in range(0, size, width):
            self._release()
            parts = [row[start : start + width].to(self._device) for row in self.rows]
            yield start, torch.stack(parts)

    def row(self, position: int) -> Tensor:
        self._release()
        return self.rows[position].to(self._device)

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        return weighted_sum(coefficients, self.row)

    def _release(self) -> None:
        if self._spool:
            self._spool.release()

    def divergence(self, scales: Tensor, moved: Tensor) -> float | None:
        """FL-OA's Equation 16: the rescaled updates' mean squared distance from `moved`."""
        if None in self._squares:
            return None
        along = torch.stack([self.row(k) @ moved for k in range(len(self))]).cpu().double()
        scales = scales.cpu()
        spread = scales.square() * along.new_tensor(self._squares) - 2 * scales * along
        return max(0.0, float(spread.mean()) + float(moved @ moved))
