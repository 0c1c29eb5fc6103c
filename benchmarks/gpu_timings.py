"""The audit, the noise and a round's training on an accelerator, each against a plain way."""

import copy

import torch
from torch.nn.functional import cross_entropy

from benchmarks.handmade import make_experiment, random_images
from benchmarks.slices import Slice
from benchmarks.timing import compare, seconds
from floa_app.data.examples import Data
from floa_app.data.split import SplitPlan
from floa_app.training.state import MemoryStore
from strategies.private.keystream import SEED_SIZE, Keystream
from strategies.rules import floa

RESNET18_SIZE = 11_181_642
_TRAINED = [("resnet18", "sgd"), ("resnet18", "fl-oa"), ("resnet50", "sgd"), ("cnn", "sgd")]


def advance(now: Slice) -> bool:
    """Print every timing. They keep nothing for a later slice."""
    time_audit(now.device)
    time_noise(now.device)
    data = random_images(5200, 32).to(now.device)
    for model, trainer in _TRAINED:
        time_training(data, model, trainer)
    return True


def time_noise(device: torch.device) -> None:
    """One step's noise of differential privacy, and the part of it that stays on the host."""
    draws, host = Keystream(bytes(SEED_SIZE)), torch.device("cpu")
    ours = seconds(lambda: draws.normal(RESNET18_SIZE, device))
    on_host = seconds(lambda: draws.normal(RESNET18_SIZE, host).float().to(device))
    compare("noise for 11.2 M weights", ours, "all on the host", on_host)
    compare("its secret bits", seconds(lambda: draws.words(RESNET18_SIZE, "<i8")), "all", ours)


def time_audit(device: torch.device) -> None:
    updates = torch.randn(20, RESNET18_SIZE, device=device)
    root = torch.randn(RESNET18_SIZE, device=device)
    ours, plain = (
        seconds(lambda: floa.audit(updates, root)),
        seconds(lambda: floa.plain_audit(updates, root)),
    )
    compare("audit of 20 × 11.2 M", ours, "plain PyTorch", plain)


def time_training(data: Data, model: str, trainer: str) -> None:
    """20 devices' five steps, against the usual eager loop over one module."""
    experiment = make_experiment(data, model, SplitPlan(20), trainer)
    devices, start = experiment.make_devices(MemoryStore()), experiment.initial_model
    ours = seconds(lambda: devices.train(1, start, range(20)), warm_ups=2)
    module = copy.deepcopy(experiment.learner.network.module).train()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)

    def one_by_one() -> None:
        for part in experiment.split.devices:
            module.load_state_dict(start.state_dict())
            for rows in torch.from_numpy(part[:250]).to(experiment.device).split(50):
                optimizer.zero_grad()
                cross_entropy(
                    module(data.train.inputs_at(rows)), data.train.targets[rows]
                ).backward()
                optimizer.step()
            torch.nn.utils.parameters_to_vector(module.parameters()).detach().sub_(start.weights)

    work = f"{model}, {trainer}, groups of up to {experiment.learner.group_size}"
    compare(work, ours, "eager SGD, one by one", seconds(one_by_one, repeats=3))
