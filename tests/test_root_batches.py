"""The root data's loss in batches, against one pass of plain PyTorch over all the examples."""

import weakref

import pytest
import torch
from helpers import assert_close, normal
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from strategies.audit import batching
from strategies.audit.module_backend import ModuleBackend, RootRecipe
from strategies.audit.root import Root
from strategies.protocol.global_model import GlobalModel

INPUTS, LABELS = normal(50, 3), torch.tensor([0] * 40 + [1] * 10)
WIDTH = 100
# In float32: the first layer keeps its input, and Tanh and the last layer each keep Tanh's output.
BYTES_OF_AN_EXAMPLE = 4 * (3 + 2 * WIDTH)


@pytest.fixture(autouse=True)
def room_for_twelve(monkeypatch):
    monkeypatch.setattr(batching, "_BATCH_BYTES", 12 * BYTES_OF_AN_EXAMPLE)


def wide(kind=nn.Sequential):
    torch.manual_seed(0)
    return kind(nn.Linear(3, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))


def root_of(module, loss=cross_entropy):
    backend = ModuleBackend(module, TensorDataset(INPUTS, LABELS), RootRecipe(loss, steps=1))
    return Root(GlobalModel.of(module.state_dict()), 1, {}, 0, "auditor", backend)


def gradient_at(root, **options):
    weights = root.model.weights.clone().requires_grad_()
    return torch.autograd.grad(root.loss(weights, **options), weights)[0]


def plain_gradient(module, loss):
    return torch.cat([own.flatten() for own in torch.autograd.grad(loss, [*module.parameters()])])


def of_the_whole_batch(outputs, targets):
    return (outputs[:, 0] * (1 + targets)).std()


@pytest.mark.parametrize("loss", [cross_entropy, of_the_whole_batch])
def test_the_gradient_is_that_of_one_pass(loss):
    module = wide()
    expected = plain_gradient(module, loss(module(INPUTS), LABELS))
    assert_close(gradient_at(root_of(module, loss)), expected)


def test_classes_are_balanced_over_all_batches_and_not_within_each():
    module = wide()
    losses = cross_entropy(module(INPUTS), LABELS, reduction="none")
    expected = plain_gradient(module, losses[:40].mean() / 2 + losses[40:].mean() / 2)
    assert_close(gradient_at(root_of(module), balanced=True), expected)


def test_only_one_batchs_activations_are_held_at_a_time():
    root, seen, held = root_of(wide()), [], []
    gradient_at(root)  # which finds the size of a batch

    def note(layer, inputs, output):
        seen.append(weakref.ref(output.untyped_storage()))
        held.append(sum(own().nbytes() for own in seen if own() is not None) // (4 * WIDTH))

    root.backend.module[1].register_forward_hook(note)
    gradient_at(root)
    # Forward through all five batches, and again through all but the last.
    assert held == [2, 12, 12, 12, 12, 12, 12, 12, 2]


def test_a_loss_that_is_not_differentiated_takes_one_pass():
    root, sizes = root_of(wide()), []
    root.backend.module.register_forward_hook(lambda _, given, found: sizes.append(len(found)))
    root.loss(root.model.weights)
    assert sizes == [50]


class Pair(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs), inputs


class Slope(nn.Sequential):
    def forward(self, inputs):
        with torch.enable_grad():
            inputs = inputs.detach().requires_grad_()
            total = super().forward(inputs).sum()
            return torch.autograd.grad(total, inputs, create_graph=True)[0] + 0 * total


@pytest.mark.parametrize(
    ("kind", "loss"),
    [(Pair, lambda found, wanted: cross_entropy(found[0], wanted)), (Slope, cross_entropy)],
)
def test_a_model_that_cannot_be_taken_in_batches_is_taken_whole(kind, loss):
    module = wide(kind)
    expected = plain_gradient(module, loss(module(INPUTS), LABELS))
    assert_close(gradient_at(root_of(module, loss)), expected)
