"""Algorithm 2's steps with the pooled correction of FedSpeed (Sun et al., 2023)."""

from dataclasses import dataclass

from torch import Tensor

from floa_app.training.trainers.floa import FLOATrainer
from strategies.rules.base import require


@dataclass
class FedSpeed(FLOATrainer):
    """FL-OA's steps, but a device sends its plain offset and the server adds all corrections."""

    alpha: float = 10.0
    retention: float = 0.9
    """What a device keeps of its correction each time it trains. FedSpeed has 1.

    A device whose update is refused has changed its correction, and the server's sum has not.
    Unless both forget, that gap grows from round to round and leads the model astray.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.retention <= 1, "retention must be between 0 and 1")
        self.corrects_drift, self.forgets = self.correction, 1 - self.retention

    def finish(self, offset: Tensor, correction: Tensor) -> Tensor:
        correction.mul_(self.retention).sub_(offset, alpha=1 / self.alpha)
        return offset
