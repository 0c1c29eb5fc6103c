"""An auditor: a rule with its memory, and the root data. A protocol has it answer requests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from strategies.audit.backend import Tensors
from strategies.audit.messages import AuditRequest
from strategies.audit.root import RootTraining
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, RefusedError
from strategies.protocol.spool import Spool
from strategies.rules import Context, Rule
from strategies.rules.memory import without_devices
from strategies.seeding import generator


class Memory(Protocol):
    """Where named tensors last from one request to the next, which may reach another process."""

    def load(self, key: str, committed: int) -> Mapping[str, Tensor]:
        """The newest state saved in a round up to `committed`; empty if there is none."""

    def save(self, key: str, round_: int, state: Mapping[str, Tensor]) -> None:
        """Keep a state as that of this round."""


@dataclass(frozen=True)
class Auditor:
    """What an auditor has.

    Attributes:
        rule: Its own copy, whose options the server has no say in.
        make_root: Makes a round's root data, from the fields of `RootTraining`.
        memory: Holds the rule's state between requests.
        seed: Of its draws. In deployment it is a secret.
        name: Keeps several auditors' draws and memories apart.
        device: Where it computes.
        spool: Without one, a round's updates stay in memory.
    """

    rule: Rule
    make_root: Callable[[GlobalModel, int, Tensors, int, str], RootTraining]
    memory: Memory
    seed: int = 0
    name: str = "auditor"
    device: torch.device | str = "cpu"
    spool: Spool | None = None

    def open(self, packet: Packet, kept: Tensors) -> tuple[AuditRequest, RootTraining, Context]:
        """Read a request, and restore the rule's memory. The context names no devices yet."""
        request, own = AuditRequest.unpack(packet), self.rule.name
        if request.rule != own:
            raise RefusedError(
                f"the server expects the rule {request.rule}; the auditor runs {own}"
            )
        state = self.memory.load(f"{self.name}-rule", packet.header["committed"])
        self.rule.load_state_dict(without_devices(state, packet.header.get("reinstated", ())))
        model, draws = request.model.to(self.device), generator(self.seed, "rule", request.round)
        root = self.make_root(model, request.round, kept, self.seed, self.name)
        return request, root, Context((), request.round, model.weights, model.layout, draws, root)

    def remember(self, round_: int) -> None:
        """Save what the rule has learnt in this round."""
        if state := self.rule.state_dict():
            self.memory.save(f"{self.name}-rule", round_, state)
