"""The recipe of a private run: as many rounds and directions as the sites' guards allow."""

import math
from dataclasses import dataclass

import numpy as np

from floa_app.assembly.defence import rule_maker
from floa_app.assembly.privacy import columns_of
from floa_app.data.examples import Data
from floa_app.parties.attackers import Threats
from floa_app.settings.model import Settings
from strategies.private.exposure import unknowns_to_hide, values_in
from strategies.rules.base import directions_asked
from strategies.rules.cone import ConeAudit

_FEWEST_ROUNDS = 60
_USED = 0.8  # of a site's allowance. The rest is for its validation rows, and for repeated rounds
_FEW_GROUPS = "groups=2"


@dataclass(frozen=True)
class Hiding:
    """What a private run without noise may open about the sites of this data."""

    settings: Settings
    data: Data

    def options(self, rounds: int) -> str:
        """For the cone audit in a regression, fewer directions if that saves some of `rounds`."""
        own = self.settings.defence.strategy_options
        rule = rule_maker(self.settings, Threats([]))()
        can_spare = not (own or self.data.classes) and isinstance(rule, ConeAudit)
        return _FEW_GROUPS if can_spare and min(self._allowed_rounds()) < rounds else own

    def rounds(self, most: int) -> int:
        """As many as the smallest site allows. One that allows too few to learn is left out."""
        allowed = [own for own in self._allowed_rounds() if own >= _USED * _FEWEST_ROUNDS]
        return min(most, min(allowed, default=_FEWEST_ROUNDS))

    def hidden_size(self, rounds: int) -> int:
        """The fewest hidden units with which the model hides so many rounds."""
        inputs = math.prod(self.data.description()["input-shape"])
        return math.ceil(unknowns_to_hide(rounds * self._a_round) / _USED / (inputs + 2))

    @property
    def _a_round(self) -> int:
        rule = rule_maker(self.settings, Threats([]))()
        return directions_asked(rule, len(self.data.classes)) + 1

    def _allowed_rounds(self) -> list[int]:
        data, columns, needed = self.data, columns_of(self.data), unknowns_to_hide(self._a_round)
        sizes = [(len(data.train.targets) - data.root_examples) // self.settings.run.num_devices]
        if data.sites:
            sizes = np.bincount(data.sites.of_train[data.sites.of_train >= 0]).tolist()
        return [int(_USED * values_in(rows, columns) / needed) for rows in sizes]
