"""Experiments put together without the settings, for machines that have only PyTorch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from attacks import ATTACKS
from floa_app.data.examples import Data, TensorExamples
from floa_app.data.split import SplitPlan
from floa_app.models import MODELS
from floa_app.parties.attackers import Threat, Threats
from floa_app.parties.experiment import Experiment, ServerPlan
from floa_app.runs.rounds import rounds
from floa_app.simulation.detector_training import train_detector
from floa_app.simulation.local_engine import local_engine
from floa_app.training.learner import Learner
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from floa_app.training.state import MemoryStore
from floa_app.training.trainers import TRAINERS, Trainer
from strategies import rules
from strategies.audit.protocol import Clear
from strategies.results import RoundResult


def random_images(count: int, side: int) -> Data:
    """Ten classes, each a pattern under noise."""
    draws = torch.Generator().manual_seed(0)
    targets = torch.arange(count) % 10
    inputs = torch.randn(10, 3, side, side, generator=draws)[targets]
    examples = TensorExamples(inputs + torch.randn(inputs.shape, generator=draws), targets)
    return Data(examples, examples, tuple("0123456789"))


def make_experiment(
    data: Data,
    model: str,
    plan: SplitPlan,
    strategy: str = "fedavg",
    attack: str = "none",
    trainer: Trainer | None = None,
    recipe: Recipe | None = None,
    fraction_train: float = 1.0,
    upload: str = "float32",
) -> Experiment:
    """Unless the attack is "none", every second device attacks."""
    with seeded(0):
        module = MODELS[model](data.sample(1)[0].shape[1:], data.num_outputs)
    network = Network(module.to(data.train.targets.device))
    trainer = trainer or TRAINERS[rules.RULES[strategy].trainer]()
    attackers = dict.fromkeys(range(0, plan.num_devices, 2), 1.0)
    threats = Threats([] if attack == "none" else [Threat(attack, ATTACKS[attack](), attackers)])
    options: dict[str, Any] = {"misbehaves": threats.misbehaves} if strategy == "oracle" else {}
    experiment = Experiment(
        seed=0,
        data=data,
        split=plan.split(data.train.targets, 0),
        learner=Learner(network, data.train, recipe or Recipe(), trainer),
        make_rule=lambda: rules.build(strategy, f=1, **options),
        threats=threats,
        server=ServerPlan(fraction_train),
        make_protocol=lambda keys: Clear(upload),
    )
    if strategy == "deepsa":
        options["detector"] = train_detector(replace(experiment, seed=1), 5, MemoryStore())
    return experiment


def play(experiment: Experiment, count: int) -> Iterator[tuple[int, RoundResult]]:
    return rounds(local_engine(experiment, MemoryStore()), experiment.initial_model, count)
