"""The server's side of FedDyn (Acar et al., 2021)."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class DriftCorrection:
    """Adds to each step the sum of all updates so far, over the number of devices.

    That is the paper's −h/α, with the rule's step in place of the devices' mean update.
    """

    num_devices: int
    total: Tensor | None = None

    def correct(self, step: Tensor, participants: int) -> Tensor:
        share = step * (participants / self.num_devices)
        self.total = share if self.total is None else self.total.to(step) + share
        return step + self.total
