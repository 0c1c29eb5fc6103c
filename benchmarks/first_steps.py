"""What α does to the local steps of Algorithm 2 on ResNet-18, in the presets' first round.

    python -m benchmarks.first_steps --data-dir CIFAR10

For each α it prints the cosine of each step's gradient with the first step's, and a device's loss
on 300 of its own examples before and after its update. Both are means over three devices.
"""

import argparse
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy

from benchmarks.reference import Config
from floa_app.assembly.experiment import assemble
from floa_app.parties.experiment import Experiment
from floa_app.settings.model import validate
from floa_app.training.batches import Batch, Job
from floa_app.training.local import LocalTraining
from floa_app.training.state import MemoryStore
from floa_app.training.trainers.floa import FLOATrainer

SETTING: Config = {
    "dataset": "cifar10",
    "model": "resnet18",
    "num-devices": 50,
    "partition": "dirichlet",
    "concentration": 0.6,
    "clip-norm": 1,
    "attack": "none",
}


def follow(experiment: Experiment, alpha: float, device: int) -> list[float]:
    """One device's cosines, and then its two losses."""
    learner = replace(experiment.learner, trainer=FLOATrainer(alpha))
    model, rows = experiment.initial_model, experiment.split.devices[device]
    gradients: list[Tensor] = []
    compute = LocalTraining.gradient

    def noted(local: LocalTraining, weights: Tensor, batch: Batch) -> Tensor:
        gradient = compute(local, weights, batch)
        gradients.append(gradient.clone())
        return gradient

    with patch.object(LocalTraining, "gradient", noted):
        (trained,) = learner.train(model, 1, [Job(rows, device, "device")], MemoryStore())
    steps = gradients[:: learner.trainer.gradients_per_batch]
    sample, train = torch.from_numpy(rows).long(), experiment.data.train
    sample = sample[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:300]]
    inputs, targets = train.inputs_at(sample), train.targets[sample]
    models = model, replace(model, weights=model.weights + trained.update)
    return [float(cosine_similarity(own, steps[0])) for own in steps] + [
        float(cross_entropy(learner.network.predict(own, inputs), targets)) for own in models
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="")
    experiment = assemble(validate(SETTING | {"data-dir": parser.parse_args().data_dir}))
    for alpha in (0.1, 1, 10):
        *cosines, before, after = np.mean([follow(experiment, alpha, k) for k in range(3)], axis=0)
        print(f"α = {alpha}: cosines {np.round(cosines, 2)}, loss {before:.2f} to {after:.2f}")
