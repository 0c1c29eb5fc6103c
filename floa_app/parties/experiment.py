"""Everything that a run is made of, and the parties that it makes. Needs only PyTorch and NumPy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from floa_app.cleansing.cleanser import Cleanser
from floa_app.data.examples import Data
from floa_app.data.schema import column_widths, shown_classes
from floa_app.data.split import Split
from floa_app.parties.attackers import Attackers, Threats
from floa_app.parties.device import Devices
from floa_app.parties.root_backend import LearnerBackend
from floa_app.parties.root_start import trained_on_root
from floa_app.parties.secrecy import Secrecy, Simulated, SimulatedOnOwnData
from floa_app.support.memory import memory_of
from floa_app.training.budget import coarse_count
from floa_app.training.evaluation import Metrics
from floa_app.training.learner import Learner
from floa_app.training.network import seeded
from floa_app.training.state import MemoryStore, StateStore
from strategies.audit.auditor import Auditor
from strategies.audit.judge import Judge
from strategies.audit.protocol import Clear, RoundProtocol
from strategies.audit.root import Root
from strategies.private.exposure import Guard
from strategies.private.keys import Keyring
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, RefusedError
from strategies.protocol.spool import Spool
from strategies.round import Server
from strategies.rules import Rule
from strategies.rules.root_data import Names
from strategies.sampling import round_size
from strategies.seeding import derive_seed
from strategies.server_optimizers import Unchanged
from strategies.server_steps import DriftCorrection, ServerStep

ERRAND, START, CLEANSE = "errand", "start", "cleanse"
"""The key of a request to the auditor that is no audit, and what it may ask for."""


@dataclass(frozen=True)
class ServerPlan:
    """The task server's settings. Each is explained in docs/settings.md."""

    fraction_train: float = 1.0
    learning_rate: float = 1.0
    optimizer: ServerStep = field(default_factory=Unchanged)
    quorum: int = 1
    observe: bool = False
    by_rows: bool = False


@dataclass(frozen=True)
class Experiment:
    """A run's parts. It plays no party itself, and gives each only what that party may know.

    Attributes:
        seed: Of every draw that is no secret.
        data: The examples.
        split: Which of them each party holds.
        learner: The model, and how devices and auditors train it.
        make_rule: Makes the rule afresh, without memory.
        threats: Who misbehaves.
        server: The server's settings.
        make_protocol: Makes the protocol, clear or private, from a party's keys.
        secrecy: Where this process gets its keys, noise and accounts.
        metrics: A task's own.
        positive: Of two classes, the one that the figures speak of.
        auditors: How many share the root data.
        liars: How many of them side with the attackers.
        guard: In a private run without noise, what bounds the numbers opened about a device.
        root_start: For how many rounds the auditor trains the first model.
        cleanser: With `cleanse`, how the first auditor distils the finished model.
    """

    seed: int
    data: Data
    split: Split
    learner: Learner
    make_rule: Callable[[], Rule]
    threats: Threats
    server: ServerPlan = field(default_factory=ServerPlan)
    make_protocol: Callable[[Keyring], RoundProtocol] = lambda keys: Clear()
    secrecy: Secrecy = field(default_factory=Simulated)
    metrics: Metrics | None = None
    positive: int = 1
    auditors: int = 1
    liars: int = 0
    guard: Guard | None = None
    root_start: int = 0
    cleanser: Cleanser | None = None

    @property
    def has_secret_noise(self) -> bool:
        """Whether this simulates differential privacy on a user's own data."""
        return self.learner.budget is not None and not self.learner.budget.seeded

    def with_accounts(self, folder: Path | None) -> "Experiment":
        """The same. If its noise is secret, simulated devices book what they spend in `folder`."""
        secrecy = SimulatedOnOwnData(self.seed, folder) if self.has_secret_noise else self.secrecy
        return replace(self, secrecy=secrecy)

    def on_root_data(self) -> "Experiment":
        """The same, with root examples in place of each device's, so that it spends no budget."""
        draws, root = np.random.default_rng(derive_seed(self.seed, "on root")), self.split.root
        devices = [np.resize(draws.permutation(root), len(own)) for own in self.split.devices]
        budget = self.learner.budget and replace(self.learner.budget, seeded=True)
        split, learner = replace(self.split, devices=devices), replace(self.learner, budget=budget)
        return replace(self, split=split, learner=learner, secrecy=Simulated(self.seed))

    @property
    def roots(self) -> list[np.ndarray]:
        """Each auditor's rows."""
        return [self.split.root[k :: self.auditors] for k in range(self.auditors)]

    @property
    def names(self) -> dict[int, str]:
        """Each device's name, by its id."""
        if self.data.sites:
            return dict(enumerate(self.data.sites.devices))
        return {k: f"device-{k}" for k in range(len(self.split.devices))}

    @cached_property
    def words(self) -> Names:
        """The user's names of the classes and of a table's columns."""
        known = {"classes": self.data.classes, "preprocessing": self.data.preprocessing}
        return Names(shown_classes(known), column_widths(self.data.preprocessing))

    def rows(self) -> dict[int, int]:
        """What a simulated server is told of each device's number of rows, by its id."""
        return self.told({k: max(1, len(own)) for k, own in enumerate(self.split.devices)})

    def told(self, rows: Mapping[int, int]) -> dict[int, int]:
        """These counts as the weights use them: under differential privacy, powers of √2.

        Exact ones would show in the weights whether one example is there. Rounded, they are as
        coarse as the sampling rate that a device's noise shows anyway.
        """
        if self.learner.budget is None:
            return dict(rows)
        return {k: coarse_count(own) for k, own in rows.items()}

    @property
    def initial_model(self) -> GlobalModel:
        """The global model before the first round."""
        return self.learner.network.initial

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.initial_model.weights.device

    @property
    def protocol(self) -> RoundProtocol:
        """How this process sends, admits or audits updates."""
        return self.make_protocol(self.secrecy)

    @cached_property
    def attackers(self) -> Attackers:
        """The misbehaving devices, with what they know."""
        return Attackers(self.threats, self.learner, self.data, self.split.devices, self.seed)

    def guard_of(self, device: int) -> Guard | None:
        """That device's guard, if the run has any."""
        return self.guard and self.guard.of_device(len(self.split.devices[device]), self.secrecy)

    def make_server(self) -> Server:
        """The task server, which gets no examples."""
        plan, trainer, count = self.server, self.learner.trainer, len(self.split.devices)
        decay = trainer.forgets * round_size(count, plan.fraction_train) / count
        drift = [DriftCorrection(count, decay)] if trainer.corrects_drift else []
        rows = self.rows().copy if plan.by_rows else None
        return Server(
            Judge(self.make_rule(), self.seed, plan.observe, self.protocol, rows),
            plan.fraction_train,
            quorum=plan.quorum,
            learning_rate=plan.learning_rate,
            steps=[*drift, plan.optimizer],
        )

    def make_devices(self, store: StateStore) -> Devices:
        """The devices, which get neither the rule nor the root data's rows."""
        own = self.learner, self.split.devices, self.seed, store
        return Devices(*own, self.protocol, self.secrecy, self.attackers, self.guard)

    def audit(
        self, store: StateStore, request: Packet, number: int = 0, spool: Spool | None = None
    ) -> Packet:
        """The answer of the auditor with that number, which gets no device's rows, nor threats."""
        name = f"auditor-{number}" if number else "auditor"
        if request.header.get(ERRAND) == START:
            return self._first_model(number).pack()
        if request.header.get(ERRAND) == CLEANSE:
            return Packet() if number else self.cleansed(GlobalModel.unpack(request)).pack()
        backend = LearnerBackend(self.learner, self.roots[number], self.words, store, name)
        rule, root = self.make_rule(), partial(Root, backend=backend)
        auditor = Auditor(rule, root, store, self.seed, name, self.device, spool)
        return self.protocol.answer(auditor, request)

    def cleansed(self, model: GlobalModel) -> GlobalModel:
        """The student that the first auditor teaches this model's answers."""
        if self.cleanser is None:
            raise RefusedError("its settings do not have cleanse=true")
        seed = derive_seed(self.seed, "cleanse")
        return self.cleanser.student(model.to(self.device), lambda: self.root_examples()[0], seed)

    def root_examples(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The first auditor's inputs and targets."""
        rows = torch.from_numpy(self.roots[0]).to(self.device)
        with seeded(0, self.device):
            return self.data.train.inputs_at(rows), self.data.train.targets[rows]

    def _first_model(self, number: int) -> GlobalModel:
        """It starts from the auditor's own copy, so that asking again shows nothing new."""
        learner = replace(self.learner, budget=None)
        backend = LearnerBackend(learner, self.roots[number], self.words, MemoryStore(), "start")
        return trained_on_root(
            backend, self.protocol, self.initial_model, self.root_start, self.seed
        )

    def make_store(self, folder: Path) -> StateStore:
        """For the parties' state: up to an eighth of the memory that trains, the rest on disk."""
        # Here, so that an experiment in memory needs PyTorch alone, and not safetensors.
        from floa_app.parties.disk_store import BufferedStore, DiskStore

        return BufferedStore(DiskStore(folder), memory_of(self.device) // 8)
