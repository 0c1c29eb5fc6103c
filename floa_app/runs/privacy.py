"""A run's budget of differential privacy: whether it lasts, and what it does not cover."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from floa_app.assembly.privacy import require_own_root
from floa_app.parties.accounts import Account, AccountFile, SeededAccount, rounds_left
from floa_app.parties.disk_store import DiskStore
from floa_app.parties.experiment import Experiment
from floa_app.runs.folder import RunFolder
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError
from strategies.round import Server
from strategies.rules import CannotAggregateError

ACCOUNTS = "privacy-accounts"


@dataclass
class RunPrivacy:
    """The budget of a run that is about to go on after round `after`, which is 0 for a new one."""

    settings: Settings
    experiment: Experiment
    folder: RunFolder
    after: int
    deployed: bool
    spent_before: float = 0.0
    """The highest ε that real devices told of before this start."""

    def checked_experiment(self) -> Experiment:
        """The experiment with the run's accounts. Refuses a simulation that its budget cannot hold.

        Nothing is written. Real devices keep their own accounts, so their server has to ask them.
        """
        if self.deployed or (budget := self.experiment.learner.budget) is None:
            return self.experiment
        experiment = self.experiment.with_accounts(self._accounts)
        if not self.folder.exists():
            require_own_root(self.settings)
            return experiment
        store, to_play = DiskStore(self.folder.parties), self.to_play
        left = {}
        for device, rows in enumerate(experiment.split.devices):
            account = experiment.secrecy.account(store, device, self.after + 1)
            if experiment.has_secret_noise and not account.read():
                account = self._seeded_account(store, device)
            left[device] = rounds_left(account, budget, experiment.learner.cost(len(rows)), to_play)
        self.require_budget(left, "start a new run, with all its rounds in num-server-rounds")
        return experiment

    @property
    def to_play(self) -> int:
        """How many rounds are left."""
        return self.settings.run.num_server_rounds - self.after

    def require_budget(self, left: Mapping[int, int], advice: str) -> None:
        """Refuse to start if most rounds would be skipped. `left` has each device's paid rounds.

        A run that only recovers from a stop is judged by all its rounds. Otherwise one that was
        stopped in its last round, which it has paid for, could never finish.
        """
        last, server, played = self.settings.run.num_server_rounds, self.experiment.make_server(), 0
        server.fewest_selected = server.quorum if self.deployed else 1
        remaining = Counter(left)
        for round_ in range(self.after + 1, last + 1):
            paying = [k for k in server.select(list(left), round_) if remaining[k] > 0]
            remaining.subtract(paying)
            played += self._can_step(server, len(paying))
        recovers = (
            self.folder.exists()
            and not self.settings.run.resume_from
            and last <= self.folder.settings().run.num_server_rounds
        )
        if 2 * (self.to_play - played) > (last if recovers else self.to_play):
            raise InputError(
                f"the devices' privacy budget is spent: privacy-epsilon = "
                f"{self.settings.defence.privacy_epsilon:g} lasts for {played} of the "
                f"{self.to_play} rounds that are to be played; {advice}"
            )

    def carry_over_accounts(self) -> None:
        """Book what a stored run on own data has spent with seeded noise, before any rewind."""
        if self.deployed or not self.experiment.has_secret_noise:
            return
        store = DiskStore(self.folder.parties)
        secrecy = self.experiment.with_accounts(self._accounts).secrecy
        for device in range(len(self.experiment.split.devices)):
            account = secrecy.account(store, device, self.after + 1)
            if not account.read() and (spent := self._seeded_account(store, device).read()):
                self.folder.note({"seeded-noise": True})
                account.write(spent)

    def spent(self, logged: float | None) -> float | None:
        """The most that a device has spent. `logged` lacks the rounds that were abandoned."""
        if (budget := self.experiment.learner.budget) is None:
            return None
        accounts = (AccountFile(path).read() for path in self._accounts.glob("device-*.json"))
        most = max([logged or 0, self.spent_before, *map(budget.epsilon_of, accounts)])
        return min(most, budget.epsilon) or None  # no honest device reports more

    def outside_epsilon(self) -> list[str]:
        """What the run gives away about the data beside the updates, for which ε accounts."""
        experiment, data = self.experiment, self.experiment.data
        if not (self.deployed or experiment.has_secret_noise):
            return ["everything: a benchmark's noise comes from seed, which is no secret"]
        simulated = not self.deployed
        named = {
            "the fitted preprocessing (means, deviations, quantiles, columns and categories)": True,
            "the survey of the sites, which a simulation makes without noise": bool(data.survey),
            "the names of the classes": bool(data.classes),
            "the names of the sites": self.deployed or bool(data.sites),
            "how many examples each device has, and whether its training fails": True,
            "a person as a whole: the budget is for one row, and group-column gives one several": (
                bool(self.settings.data.group_column) or data.row_groups is not None
            ),
            "all figures on test and validation data": True,
            "the root data": self.deployed or bool(data.root_examples),
            "the root data, which is borrowed from the devices": (
                simulated and not data.root_examples
            ),
            "the data behind initial-model": bool(self.settings.training.initial_model),
            "what simulated attackers send": simulated and bool(experiment.threats.all),
            "the earlier rounds, whose noise came from seed": (
                self.folder.read_json("run.json").get("seeded-noise", False)
            ),
            "other runs on the same data": simulated,
        }
        return [name for name, applies in named.items() if applies]

    @property
    def _accounts(self) -> Path:
        return self.folder.path / ACCOUNTS

    def _seeded_account(self, store: DiskStore, device: int) -> Account:
        """As it stood after the last round that was stored."""
        return SeededAccount(store, device, sys.maxsize)

    def _can_step(self, server: Server, updates: int) -> bool:
        try:
            server.require_quorum(updates)
            server.judge.check_count(updates)
        except CannotAggregateError:
            return False
        return True
