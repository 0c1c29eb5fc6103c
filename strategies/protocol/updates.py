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
        """Buffers are small, and stay in memory."""
        tensors = spool.keep(self.packet.tensors)
        is_decoded = self.packet.tensors.get("update") is not self.update
        update = (spool.keep({"update": self.update}) if is_decoded else tensors)["update"]
        packet = (
            self.packet if tensors is self.packet.tensors else Packet(self.packet.header, tensors)
        )
        spool.release()
        return Upload(update, self.square, self.buffers, packet)


class Admitted(Updates):
    """The updates stay where they arrived, until a rule asks for the matrix."""

    epsilon: float | None = None
    """The most that a device says it has spent of its budget of privacy."""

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
            yield start, self._block(start, start + width)

    def row(self, position: int) -> Tensor:
        return self.rows[position]

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        return weighted_sum(coefficients, self.row)

    def _block(self, start: int, stop: int) -> Tensor:
        return torch.stack([row[start:stop] for row in self.rows])

    def divergence(self, scales: Tensor, moved: Tensor) -> float | None:
        """FL-OA's Equation 16: the rescaled updates' mean squared distance from `moved`."""
        if None in self._squares:
            return None
        along = torch.stack([self.row(k) @ moved for k in range(len(self))]).cpu().double()
        scales = scales.cpu()
        spread = scales.square() * along.new_tensor(self._squares) - 2 * scales * along
        return max(0.0, float(spread.mean()) + float(moved @ moved))


class AdmittedOnDisk(Admitted):
    """No more than a row or a block is in memory at a time, unless a rule asks for the matrix."""

    is_on_disk = True

    def __init__(
        self,
        uploads: Mapping[int, Upload],
        refused: Mapping[int, str],
        size: int,
        spool: Spool,
        device: torch.device,
    ):
        super().__init__(uploads, refused, size)
        self._spool, self._device = spool, device

    def row(self, position: int) -> Tensor:
        self._spool.release()
        return self.rows[position].to(self._device)

    def _block(self, start: int, stop: int) -> Tensor:
        self._spool.release()
        return torch.stack([row[start:stop].to(self._device) for row in self.rows])
