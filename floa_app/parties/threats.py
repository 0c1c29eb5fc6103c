"""Who misbehaves, how and when. Only attacks, metrics and the oracle may ask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from attacks import Attack
from strategies.seeding import derive_seed


@dataclass(frozen=True)
class Threat:
    name: str
    attack: Attack
    chances: Mapping[int, float]
    """Each member's chance of striking in a round that the schedule allows."""
    seed: int = 0
    start: int = 1
    every: int = 1
    stream: str = "attack"
    """Keeps the draws of two threats apart."""

    @cached_property
    def members(self) -> list[int]:
        return sorted(self.chances)

    def strikes(self, round_: int, device: int) -> bool:
        if device not in self.chances or round_ < self.start or (round_ - self.start) % self.every:
            return False
        draw = derive_seed(self.seed, self.stream, "strikes", round_, device) / 2**63
        return draw < self.chances[device]


@dataclass(frozen=True)
class Threats:
    all: Sequence[Threat]

    def striking(self, round_: int, device: int) -> list[Threat]:
        return [threat for threat in self.all if threat.strikes(round_, device)]

    def misbehaves(self, round_: int, device: int) -> bool:
        return bool(self.striking(round_, device))
