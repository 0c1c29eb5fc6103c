"""Everything that a run is made of. Needs only PyTorch and NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import attacks
from floa_app.data.examples import Data
from floa_app.data.split import Split
from floa_app.parties.secrecy import Real, Secrecy, Simulated, SimulatedOnOwnData
from floa_app.parties.threats import Threat, Threats
from floa_app.support.errors import blame
from floa_app.training.batches import Job
from floa_app.training.evaluation import Metrics
from floa_app.training.learner import Learner, Trained
from floa_app.training.network import seeded
from floa_app.training.state import MemoryStore
from strategies.audit.judge import Judge
from strategies.audit.protocol import Clear, RoundProtocol
from strategies.private.protocol import Private
from strategies.private.sealing import Occasion
from strategies.private.shares import Masker
from strategies.protocol.encodings import encode_upload
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, RefusedError, Reply
from strategies.round import Server
from strategies.rules import Rule
from strategies.sampling import round_size
from strategies.seeding import derive_seed, generator
from strategies.server_optimizers import Unchanged
from strategies.server_steps import DriftCorrection, ServerStep

_SAMPLE = 256


@dataclass(frozen=True)
class Experiment:
    seed: int
    data: Data
    split: Split
    learner: Learner
    make_rule: Callable[[], Rule]
    threats: Threats
    fraction_train: float = 1.0
    server_learning_rate: float = 1.0
    upload: str = "float32"
    metrics: Metrics | None = None
    positive: int = 1
    """Of two classes, the one that the figures speak of."""
    quorum: int = 1
    observe: bool = False
    auditors: int = 1
    liars: int = 0
    server_optimizer: ServerStep = field(default_factory=Unchanged)
    contributors: int = 0
    """In a private run, the fewest devices that this party lets carry a step."""
    real: Real | None = None
    accounts: Path | None = None
    """Where simulated devices book what they spend, if their noise is secret."""

    @property
    def has_secret_noise(self) -> bool:
        """Whether this simulates differential privacy on a user's own data."""
        return self.learner.budget is not None and not self.learner.budget.seeded

    @property
    def secrecy(self) -> Secrecy:
        if self.real:
            return self.real
        if self.has_secret_noise:
            return SimulatedOnOwnData(self.seed, self.accounts)
        return Simulated(self.seed)

    def on_root_data(self) -> "Experiment":
        """The same, with root examples in place of each device's, so that it spends no budget."""
        draws, root = np.random.default_rng(derive_seed(self.seed, "on root")), self.split.root
        devices = [np.resize(draws.permutation(root), len(own)) for own in self.split.devices]
        budget = self.learner.budget and replace(self.learner.budget, seeded=True)
        learner = replace(self.learner, budget=budget)
        return replace(self, split=replace(self.split, devices=devices), learner=learner)

    @property
    def roots(self) -> list[np.ndarray]:
        """Each auditor's rows."""
        return [self.split.root[k :: self.auditors] for k in range(self.auditors)]

    @property
    def names(self) -> dict[int, str]:
        if self.data.sites:
            return dict(enumerate(self.data.sites.devices))
        return {k: f"device-{k}" for k in range(len(self.split.devices))}

    @property
    def initial_model(self) -> GlobalModel:
        return self.learner.network.initial

    @property
    def device(self) -> torch.device:
        return self.initial_model.weights.device

    @cached_property
    def _input_range(self) -> tuple[float, float]:
        with seeded(0):
            inputs = self.data.sample(_SAMPLE)[0]
        return float(inputs.min()), float(inputs.max())

    def make_server(self) -> Server:
        trainer, count = self.learner.trainer, len(self.split.devices)
        decay = trainer.forgets * round_size(count, self.fraction_train) / count
        drift = [DriftCorrection(count, decay)] if trainer.corrects_drift else []
        return Server(
            Judge(self.make_rule(), self.seed, self.observe, self.protocol),
            self.fraction_train,
            quorum=self.quorum,
            learning_rate=self.server_learning_rate,
            steps=[*drift, self.server_optimizer],
        )

    @property
    def protocol(self) -> RoundProtocol:
        """How this party sends, admits or audits updates."""
        return Private(self.secrecy, self.contributors) if self.contributors else Clear(self.upload)

    def occasion(self, round_: int, model: GlobalModel) -> Occasion:
        return Occasion(self.secrecy.run, round_, model)

    def encode(self, trained: Trained, occasion: Occasion, device: int) -> Reply:
        """The one way by which an update leaves a device."""
        update = trained.update.detach().float()
        if not self.contributors:
            return encode_upload(update, trained.buffers, self.upload)
        rounding = self.secrecy.draw("rounding", occasion.round, device)
        masker = Masker(self.secrecy.public_key(), self.contributors)
        try:
            return masker.mask(update, occasion, device, rounding)
        except RefusedError as error:
            return Failure(f"it cannot mask its update: {error}")

    def attack_context(
        self, threat: Threat, model: GlobalModel, round_: int, device: int
    ) -> attacks.Context:
        def clean_update() -> Tensor:
            job = Job(self.split.devices[device], derive_seed(self.seed, "clean", round_, device))
            return self.learner.train(model, round_, [job], MemoryStore())[0].update

        def examples() -> tuple[Tensor, Tensor]:
            own = np.concatenate([self.split.devices[k] for k in threat.members or [0]])
            drawn = np.random.default_rng(derive_seed(self.seed, threat.stream)).permutation(own)
            rows = torch.from_numpy(drawn[:_SAMPLE]).to(self.device)
            with seeded(0, self.device):
                return self.data.train.inputs_at(rows), self.data.train.targets[rows]

        def outputs(weights: Tensor, inputs: Tensor) -> Tensor:
            return self.learner.network.predict(replace(model, weights=weights), inputs)

        darkest, brightest = self._input_range
        return attacks.Context(
            generator(self.seed, threat.stream, round_, device, device=self.device),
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
        )

    def check_attacks(self) -> None:
        for threat in self.threats.all:
            with blame(f"attack {threat.name}"):
                threat.attack.check(self.attack_context(threat, self.initial_model, 0, 0))
