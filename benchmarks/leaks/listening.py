"""Play a private run, and keep what its parties see."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from floa_app.api.keywords import Translator
from floa_app.assembly.experiment import assemble
from floa_app.parties.experiment import Experiment
from floa_app.settings.model import validate
from floa_app.simulation.local_engine import InProcess
from floa_app.training.state import MemoryStore
from strategies.private import directions
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, Reply
from strategies.round import play_round


@dataclass(frozen=True)
class Heard(InProcess):
    """A transport that keeps, for each round, what went over it."""

    weights: list[Tensor] = field(default_factory=list)
    directions: list[Tensor] = field(default_factory=list)
    """In whole numbers, as the server got them."""
    updates: list[Tensor] = field(default_factory=list)
    """Each device's, in the clear. An attack takes from these only what its party learns."""
    shares: list[Tensor] = field(default_factory=list)
    """Each update's factor in the step."""

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterable[tuple[int, Reply]]:
        replies = list(super().collect(round_, model, selected))
        clear = (own for _, own in self.experiment.protocol.revealed(round_, model, replies))
        self.weights.append(model.weights)
        self.updates.append(
            torch.stack([o.tensors["update"] for o in clear if isinstance(o, Packet)])
        )
        return replies

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        replies = super().audit(request)
        for reply in replies.values():
            if isinstance(reply, Packet) and "directions" in reply.tensors:
                self.directions.append(reply.tensors["directions"].float())
        return replies


def private_experiment(**settings: Any) -> Experiment:
    """The cone audit without attackers, on settings as `floa_app.run` takes them."""
    usual = {"strategy": "fl-oa-cone", "private": True, "attack": "none", "adapt": False}
    return assemble(validate(Translator().values(usual | settings)))


def listen(experiment: Experiment, rounds: int, noise: float | None = None) -> Heard:
    """Play the rounds with every guard off.

    With `noise`, the directions come from the root examples themselves, and get only that much.
    """
    heard = Heard(experiment := replace(experiment, guard=None), MemoryStore())
    server, model = experiment.make_server(), experiment.initial_model
    hide = directions.hide_examples if noise is None else lambda *_: noise
    with patch.object(directions, "hide_examples", hide):
        for round_ in range(1, rounds + 1):
            result = play_round(server, heard, round_, model)
            heard.shares.append(torch.tensor([r.weight * (r.scale or 0) for r in result.records]))
            model = result.model
            heard.store.prune(round_)
    return heard


def errors(guesses: Iterable[Tensor], examples: Tensor) -> Tensor:
    """For each example, the distance to the nearest guess, over the example's length."""
    nearest = [
        torch.cdist(examples, own).nan_to_num(torch.inf).amin(dim=1) for own in guesses if len(own)
    ]
    return torch.stack(nearest).amin(dim=0) / examples.norm(dim=1)
