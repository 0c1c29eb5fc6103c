"""Algorithm 2's steps with the pooled correction of FedSpeed (Sun et al., 2023)."""

from dataclasses import dataclass

from torch import Tensor

from floa_app.training.local import LocalTraining
from floa_app.training.trainers.floa import FLOA


@dataclass
class FedSpeed(FLOA):
    """FL-OA's steps, but a device sends its plain offset and the server adds all corrections."""

    alpha: float = 10.0

    has_own_defaults = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.corrects_drift = self.correction

    def update(self, local: LocalTraining, offset: Tensor) -> Tensor:
        return offset
