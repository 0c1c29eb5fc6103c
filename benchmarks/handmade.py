"""Experiments put together without the settings, and their rounds without a run's folder."""

from collections.abc import Iterator

import torch

from floa_app.data.examples import Data, TensorExamples
from floa_app.data.split import SplitPlan
from floa_app.models import MODELS
from floa_app.parties.attackers import Threats
from floa_app.parties.experiment import Experiment
from floa_app.runs.rounds import rounds
from floa_app.simulation.local_engine import local_engine
from floa_app.training.learner import Learner
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from floa_app.training.state import MemoryStore
from floa_app.training.trainers import TRAINERS
from strategies import rules
from strategies.results import RoundResult


def random_images(count: int, side: int) -> Data:
    """Ten classes, each a pattern under noise."""
    draws = torch.Generator().manual_seed(0)
    targets = torch.arange(count) % 10
    inputs = torch.randn(10, 3, side, side, generator=draws)[targets]
    examples = TensorExamples(inputs + torch.randn(inputs.shape, generator=draws), targets)
    return Data(examples, examples, tuple("0123456789"))


def make_experiment(data: Data, model: str, plan: SplitPlan, trainer: str = "sgd") -> Experiment:
    """Plain averaging, with no attack."""
    with seeded(0):
        module = MODELS[model](data.sample(1)[0].shape[1:], data.num_outputs)
    network = Network(module.to(data.train.targets.device))
    learner = Learner(network, data.train, Recipe(), TRAINERS[trainer]())
    split = plan.split(data.train.targets, 0)
    return Experiment(0, data, split, learner, lambda: rules.build("fedavg"), Threats([]))


def play(experiment: Experiment, count: int) -> Iterator[tuple[int, RoundResult]]:
    return rounds(local_engine(experiment, MemoryStore()), experiment.initial_model, count)
