"""Who misbehaves, how and when, and what they know. Only attacks, metrics and the oracle ask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import attacks
from floa_app.data.examples import Data
from floa_app.data.schema import column_widths
from floa_app.support.errors import blame
from floa_app.training.batches import Job
from floa_app.training.learner import Learner
from floa_app.training.network import seeded
from floa_app.training.state import MemoryStore
from strategies.protocol.global_model import GlobalModel
from strategies.seeding import derive_seed, generator

_SAMPLE = 256


@dataclass(frozen=True)
class Threat:
    """An attack or a fault, with the devices that have it and the rounds in which they strike."""

    name: str
    attack: attacks.Attack
    chances: Mapping[int, float]
    """Each member's chance of striking in a round that the schedule allows."""
    seed: int = 0
    start: int = 1
    every: int = 1
    stream: str = "attack"
    """Keeps the draws of two threats apart."""

    @cached_property
    def members(self) -> list[int]:
        """The devices that have it, sorted."""
        return sorted(self.chances)

    def strikes(self, round_: int, device: int) -> bool:
        """Whether the device does it in this round."""
        if device not in self.chances or round_ < self.start or (round_ - self.start) % self.every:
            return False
        draw = derive_seed(self.seed, self.stream, "strikes", round_, device) / 2**63
        return draw < self.chances[device]

    def makes_training_moot(self, round_: int, device: int) -> bool:
        """Whether nothing that the device learns, now or later, can show in what it sends."""
        always = round_ >= self.start and self.every == 1 and self.chances.get(device) == 1
        return always and self.attack.ignores_update


@dataclass(frozen=True)
class Threats:
    """A run's attack and its fault, if it has them."""

    all: Sequence[Threat]

    def striking(self, round_: int, device: int) -> list[Threat]:
        """Those that this device carries out in this round."""
        return [threat for threat in self.all if threat.strikes(round_, device)]

    def misbehaves(self, round_: int, device: int) -> bool:
        """Whether this device attacks or is faulty in this round."""
        return bool(self.striking(round_, device))


@dataclass(frozen=True)
class Attackers:
    """The threats, and what their devices have: the task and their own `rows`, but no root data."""

    threats: Threats
    learner: Learner
    data: Data
    rows: Sequence[np.ndarray]
    seed: int

    @cached_property
    def _input_range(self) -> tuple[float, float]:
        with seeded(0):
            inputs = self.data.sample(_SAMPLE)[0]
        return float(inputs.min()), float(inputs.max())

    @cached_property
    def _columns(self) -> list[int]:
        return list(column_widths(self.data.preprocessing).values())

    def context(
        self, threat: Threat, model: GlobalModel, round_: int, device: int
    ) -> attacks.Context:
        """What one attacker knows in a round. Colluders together are device −1."""
        place = model.weights.device

        def clean_update() -> Tensor:
            job = Job(self.rows[device], derive_seed(self.seed, "clean", round_, device))
            return self.learner.train(model, round_, [job], MemoryStore())[0].update

        def examples() -> tuple[Tensor, Tensor]:
            own = np.concatenate([self.rows[k] for k in threat.members or [0]])
            drawn = np.random.default_rng(derive_seed(self.seed, threat.stream)).permutation(own)
            rows = torch.from_numpy(drawn[:_SAMPLE]).to(place)
            with seeded(0, place):
                return self.data.train.inputs_at(rows), self.data.train.targets[rows]

        def outputs(weights: Tensor, inputs: Tensor) -> Tensor:
            return self.learner.network.predict(replace(model, weights=weights), inputs)

        darkest, brightest = self._input_range
        return attacks.Context(
            generator(self.seed, threat.stream, round_, device, device=place),
            model.weights,
            round_,
            device,
            threat.members,
            len(self.data.classes),
            brightest,
            clean_update,
            darkest=darkest,
            examples=examples,
            outputs=outputs,
            layers=model.layout.layers,
            with_word=self.data.with_word,
            objective=self.data.objective,
            columns=self._columns,
        )

    def check(self) -> None:
        """Raise `InputError`, before training starts, if an attack does not fit the task."""
        for threat in self.threats.all:
            with blame(f"attack {threat.name}"):
                threat.attack.check(self.context(threat, self.learner.network.initial, 0, 0))
