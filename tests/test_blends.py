"""The made-up examples from which a private auditor's directions come."""

import numpy as np
import pytest
import torch
from helpers import normal
from torch import nn
from torch.utils.data import TensorDataset

from strategies.audit.module_backend import ModuleBackend, RootRecipe
from strategies.audit.root import Root
from strategies.private.blends import Blends, can_blend
from strategies.private.directions import NOISE, hide_examples
from strategies.protocol.global_model import GlobalModel

SECRET = bytes(32)


def holding(inputs, targets, outputs=3, **recipe):
    module = nn.Linear(inputs.shape[1], outputs)
    return ModuleBackend(module, TensorDataset(inputs, targets), RootRecipe(**recipe))


@pytest.mark.parametrize("size", [1, 2, 5, 30])
def test_no_blend_and_no_mean_of_a_class_is_near_an_example(size):
    inputs, labels = normal(200, 40, seed=size), torch.tensor([0] * size + [1] * (200 - size))
    blends = Blends.of(holding(inputs, labels), SECRET)
    guesses = torch.cat([blends.inputs, blends.inputs[:size].mean(dim=0, keepdim=True)])
    assert (torch.cdist(inputs, guesses).amin(dim=1) / inputs.norm(dim=1)).min() > 0.5


def test_large_classes_keep_their_means_and_about_their_spread():
    labels = torch.arange(900) % 3
    inputs = normal(900, 8, seed=0) + 2 * torch.eye(3, 8)[labels]
    blends = Blends.of(holding(inputs, labels), SECRET)
    for label in range(3):
        own, real = blends.inputs[blends.targets == label], inputs[labels == label]
        assert own.mean(dim=0).tolist() == pytest.approx(real.mean(dim=0).tolist(), abs=0.1)
        assert own.std(dim=0).tolist() == pytest.approx([1.05] * 8, abs=0.2)


def test_a_regressions_blends_keep_its_slopes():
    inputs, slopes = normal(600, 4, seed=0), torch.tensor([[2.0], [-1], [0], [0.5]])
    blends = Blends.of(holding(inputs, inputs @ slopes, 1, loss=nn.functional.mse_loss), SECRET)
    fitted = torch.linalg.lstsq(blends.inputs, blends.targets).solution
    assert fitted.flatten().tolist() == pytest.approx(slopes.flatten().tolist(), abs=0.25)


def test_blends_follow_from_the_secret_and_a_large_root_has_one_for_each_class():
    labels = torch.tensor([2] + [0, 1] * 1500)
    backend = holding(normal(3001, 4, seed=0), labels)
    first, again, other = (Blends.of(backend, own) for own in (SECRET, SECRET, b"x" * 32))
    assert torch.equal(first.inputs, again.inputs) and not torch.equal(first.inputs, other.inputs)
    assert len(first.inputs) == 1024 and torch.equal(first.targets[first.positions], labels)


def test_all_that_the_server_sees_is_trained_on_the_same_blends_in_every_round_and_run():
    """A linear model's update is a sum of its inputs, and so lies in their span."""
    inputs = normal(12, 50, seed=0)
    backend = holding(inputs, torch.arange(12) % 2, outputs=2)
    model, shown = GlobalModel.of(backend.module.state_dict()), []
    for round_ in range(1, 9):
        root = Root(model, round_, {}, round_, "auditor", backend)
        assert hide_examples(root, SECRET) == 0
        own = root.rehearse(20, 2)
        shown += [root.update(), *root.references(20).updates]
        shown += [*own.references.updates, *own.mislabelled]

    def rank(*parts):
        return np.linalg.matrix_rank(torch.cat(parts).numpy(), rtol=1e-4)

    rows, pretended = torch.stack(shown)[:, :50], own.updates[:, :50]
    assert (rank(rows), rank(rows, inputs), rank(pretended, inputs)) == (12, 24, 12)


def test_tokens_and_targets_of_an_own_kind_get_noise_instead():
    words = TensorDataset(torch.randint(9, (8, 3)), torch.arange(8) % 2)
    backend = ModuleBackend(nn.EmbeddingBag(9, 2), words, RootRecipe())
    root = Root(GlobalModel.of(backend.module.state_dict()), 1, {}, 0, "auditor", backend)
    assert (hide_examples(root, SECRET), root.disguise) == (NOISE, None)
    assert not can_blend(holding(normal(8, 3, seed=0), torch.randint(2, (8, 3))))
