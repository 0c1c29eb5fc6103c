"""The app's auditor: a rule with its memory, and training on the root data."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from floa_app.parties.root import Root
from floa_app.training.learner import Learner
from floa_app.training.state import StateStore
from strategies.audit.auditor import answer_audit
from strategies.protocol.packets import Packet
from strategies.rules import Rule


@dataclass(frozen=True)
class Auditor:
    rule: Rule
    learner: Learner
    rows: np.ndarray
    num_classes: int
    store: StateStore
    seed: int
    name: str = "auditor"

    def answer(self, request: Packet) -> Packet:
        self.rule.load_state_dict(self.store.load(f"{self.name}-rule", request.header["committed"]))
        root = partial(
            Root, self.learner, self.rows, self.num_classes, self.store, self.seed, name=self.name
        )
        device = self.learner.network.initial.weights.device
        answer = answer_audit(request, self.rule, root, self.seed, device)
        if state := self.rule.state_dict():
            self.store.save(f"{self.name}-rule", request.header["round"], state)
        return answer
