"""FL-OA less one of its corrections, for the sweeps that ask why it learns slowly to the letter."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from floa_app.training.trainers.floa import FLOATrainer
from strategies.audit.root import Root
from strategies.rules import Context, Verdict
from strategies.rules.floa import FLOA, audit


@dataclass
class PlainOffset(FLOATrainer):
    """The correction steers the local steps, but line 10 does not add it to the update."""

    def finish(self, offset: Tensor, correction: Tensor) -> Tensor:
        correction.sub_(offset, alpha=1 / self.alpha)
        return offset


class ForgetfulAuditor(FLOA):
    """The auditor starts each round with a correction of 0. The devices keep theirs."""

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        root = context.require_root()
        assert isinstance(root, Root)
        every_row = np.arange(len(root.backend.labels))
        return audit(updates, root.train_on([(every_row, None)])["updates"][0], self.kappa)
