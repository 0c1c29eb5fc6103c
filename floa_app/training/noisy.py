"""DP-SGD (Abadi et al., 2016) under any trainer: each example's gradient clipped, then noise.

One example may move the sum of the gradients by the clip at most. So nothing that is drawn for an
example, be it a crop or a mask of dropout, depends on which others are in the batch.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from floa_app.data.examples import Examples, TensorExamples
from floa_app.training.batches import Batch, Job, draw_batches, flip_and_crop
from floa_app.training.fast.dense import example_lengths, is_dense
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from strategies.private.keystream import Keystream
from strategies.protocol.packets import digest
from strategies.seeding import derive_seed


@dataclass
class NoisyGradients:
    """One party's round. A job without noise, as the auditor's, is only clipped."""

    network: Network
    recipe: Recipe
    job: Job
    clip: float
    per_batch: int
    """How many gradients of one batch the trainer takes. They share the batch's budget."""
    at_once: int

    def __post_init__(self) -> None:
        self._draws = Keystream(self.job.noise.seed) if self.job.noise else None
        self._batch: Batch | None = None
        self._step = self._taken = 0

    def batches(self, examples: Examples) -> Iterator[Batch]:
        for batch in self._draw(examples):
            self._batch, self._taken = batch, 0
            yield batch
            self._step += 1

    def __call__(self, weights: Tensor, buffers: Mapping[str, Tensor], batch: Batch) -> Tensor:
        self._taken += 1
        if batch is not self._batch or self._taken > self.per_batch:
            raise ValueError(
                f"privacy-epsilon covers {self.per_batch} gradients of the current batch, and the "
                "trainer takes others; set its gradients_per_batch"
            )
        gradient = self._clipped(weights, buffers, batch)
        if self._draws and self.job.noise:
            spread = self.job.noise.spending.multiplier * self.clip / self.recipe.batch_size
            normal = self._draws.normal(weights.shape[1], weights.device)
            gradient += normal.mul_(spread * self.per_batch**0.5).to(gradient)
        return gradient

    def _draw(self, examples: Examples) -> Iterator[Batch]:
        job, recipe = self.job, self.recipe
        if not (self._draws and job.noise):
            yield from draw_batches(examples, [job], recipe)
            return
        for _ in range(job.noise.spending.steps):
            rows = job.rows[self._draws.uniform(len(job.rows)) < job.noise.spending.rate]
            inputs, targets = self._read(examples, rows if len(rows) else job.rows[:1])
            if job.poison is not None:
                inputs, targets = job.poison(inputs, targets)
            # Dividing by the sample's own size would give that away.
            share = bool(len(rows)) / recipe.batch_size
            shares = torch.full((1, len(targets)), share, device=targets.device)
            yield Batch(inputs[None], targets[None], shares)

    def _read(self, examples: Examples, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The inputs and targets of these rows, each transformed and augmented on its own."""
        chosen = torch.from_numpy(rows).to(examples.targets.device)
        targets = examples.targets[chosen]
        if isinstance(examples, TensorExamples):
            inputs = examples.inputs_at(chosen)
        else:  # a user's Dataset may draw
            inputs = torch.cat([self._read_alone(examples, row) for row in chosen.split(1)])
        if self.recipe.augment:
            seeds = (self._seed_for("augment", own) for own in inputs)
            moves = np.stack([np.random.default_rng(seed).random(3) for seed in seeds])
            inputs = flip_and_crop(inputs, torch.from_numpy(moves))
        return inputs, targets

    def _read_alone(self, examples: Examples, row: Tensor) -> Tensor:
        with seeded(self._seed_for("transform", row), row.device):
            return examples.inputs_at(row)

    def _seed_for(self, purpose: str, example: Tensor) -> int:
        """A seed for one example in this step, as secret as the noise."""
        key = self.job.noise.seed.hex() if self.job.noise else self.job.seed
        return derive_seed(key, self._step, purpose, digest({"example": example}, {}))

    def _clipped(self, weights: Tensor, buffers: Mapping[str, Tensor], batch: Batch) -> Tensor:
        network, recipe = self.network, self.recipe
        if recipe.loss is None and recipe.precision == torch.float32 and is_dense(network.module):
            views = network.layout.views(weights[0])
            lengths = example_lengths(network.module, views, batch.inputs[0], batch.targets[0])
            if lengths.isfinite().all():
                shares = batch.shares * (self.clip / lengths).clamp(max=1)
                return network.gradients(weights, {}, replace(batch, shares=shares), recipe)
        total = torch.zeros_like(weights)
        parts = (own[0].split(self.at_once) for own in (batch.inputs, batch.targets, batch.shares))
        for inputs, targets, shares in zip(*parts, strict=True):
            # Each example is a device of its own, with buffers that no other sees.
            alone = Batch(inputs[:, None], targets[:, None], torch.ones_like(shares)[:, None])
            own = {name: buffer.clone() for name, buffer in buffers.items()}
            # A model that draws, as dropout does, gets its examples one at a time.
            with seeded(self._seed_for(f"gradient {self._taken}", inputs[0]), weights.device):
                each = network.gradients(weights.expand(len(shares), -1), own, alone, recipe)
            each = each.nan_to_num_(0, 0, 0)
            total += shares * (self.clip / each.norm(dim=1)).clamp(max=1) @ each
        return total
