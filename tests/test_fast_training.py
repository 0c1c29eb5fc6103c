"""Each short cut in training against plain PyTorch."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from floa_app.data.examples import TensorExamples
from floa_app.models import MODELS
from floa_app.training.batches import Batch, Job
from floa_app.training.fast.small_maps import TapConv2d
from floa_app.training.learner import Learner
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from floa_app.training.state import MemoryStore
from floa_app.training.trainers import TRAINERS, Trainer
from floa_app.training.trainers.momentum import WithMomentum


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def built(name, shape):
    """With every parameter moved, since GroupNorm starts at scale 1 and shift 0."""
    with seeded(0), torch.no_grad():
        module = MODELS[name](shape, 4)
        for parameter in module.parameters():
            parameter += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return module


def watched(module):
    """A hook rules out every short cut."""
    plain = copy.deepcopy(module)
    plain.register_forward_hook(lambda *_: None)
    return plain


def gap(found, expected):
    return float((found - expected).norm() / expected.norm())


def gradient(network, inputs, targets, recipe=None):
    batch = Batch(inputs[None], targets[None], torch.full((1, len(inputs)), 1 / len(inputs)))
    return network.gradients(network.initial.weights[None], {}, batch, recipe or Recipe())[0]


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (4, 4), (3, 5), (1, 4)])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (1, 2, 0), (7, 2, 3)]
)
def test_a_convolution_by_taps_is_pytorchs(size, kernel, stride, padding):
    plain = nn.Conv2d(3, 5, kernel, stride, padding, bias=False)
    plain.weight.data = drawn(*plain.weight.shape)
    fast, maps = TapConv2d(plain, size), drawn(2, 3, *size).requires_grad_()
    expected = plain(maps)
    torch.testing.assert_close(fast(maps), expected)
    upstream = drawn(*expected.shape)
    of_maps, of_weight = torch.autograd.grad(expected, [maps, plain.weight], upstream)
    found = torch.autograd.grad(fast(maps), [maps, fast.weight], upstream)
    torch.testing.assert_close(found, (of_maps, fast.live(of_weight)))
    assert found[1].count_nonzero() == of_weight.count_nonzero() == fast.weight.numel()


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((3, 32, 32), {}),
        ((1, 28, 28), {}),
        ((2, 17, 23), {}),
        ((3, 48, 40), {}),
        ((3, 16, 16), {5: partial(nn.Conv2d, 16, 32, 3, padding=2, dilation=2, groups=2)}),
        ((3, 16, 16), {5: partial(nn.Conv2d, 16, 32, 3, 2, padding=4, bias=False)}),
        ((3, 16, 16), {3: partial(nn.GroupNorm, 4, 16, eps=0.5, affine=False)}),
    ],
)
def test_the_cnn_as_a_function_gives_the_modules_outputs_and_gradient(shape, layers):
    module, inputs, targets = built("cnn", shape), drawn(5, *shape), torch.arange(5) % 4
    with seeded(0):
        for position, make in layers.items():
            module[position] = make()
    inputs[0, :, :9] = 0  # a flat background makes ties in the pooling
    network, exact = Network(module), copy.deepcopy(module).double()
    assert network.allows_threads(inputs)
    outputs = exact(inputs.double())
    with torch.no_grad():
        assert gap(network.predict(network.initial, inputs), outputs) < 1e-5
    expected = torch.autograd.grad(cross_entropy(outputs, targets), list(exact.parameters()))
    found = network.layout.views(gradient(network, inputs, targets))
    assert max(map(gap, found.values(), expected)) < 1e-4


@pytest.mark.parametrize(
    ("position", "layer"),
    [
        (1, nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect")),
        (5, nn.Conv2d(16, 32, 3, padding=1).requires_grad_(False)),
        (3, nn.BatchNorm2d(16)),
        (4, nn.Dropout()),
        (4, nn.GELU()),
        (15, nn.PReLU()),
    ],
)
def test_a_cnn_with_another_layer_is_run_as_it_is(position, layer):
    module = built("cnn", (3, 16, 16))
    module[position] = layer
    assert not Network(module).allows_threads(drawn(1, 3, 16, 16))


def test_a_rule_can_differentiate_the_cnn_twice():
    network = Network(built("cnn", (1, 16, 16)))
    weights = network.initial.weights.clone().requires_grad_()
    outputs = network.predict(replace(network.initial, weights=weights), drawn(2, 1, 16, 16))
    (slope,) = torch.autograd.grad(outputs.square().sum(), weights, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), weights)[0][:144].any()


def noisy(inputs, targets):
    return inputs + torch.randn_like(inputs), targets


def two_rounds(module, side, trainer, **recipe):
    """The learner, and the second round's updates and one device's state."""
    examples = TensorExamples(drawn(18, 3, side, side), torch.arange(18) % 4)
    recipe = Recipe(**{"steps": 2, "batch_size": 4, "learning_rate": 1e-4} | recipe)
    learner, store = Learner(Network(module), examples, recipe, trainer), MemoryStore()
    start = learner.network.initial
    jobs = [
        Job(np.arange(6), 0, "a", noisy),
        Job(np.arange(6, 12), 1, "b", noisy, drawn(len(start.weights)) > 0),
    ]
    for round_ in (1, 2):
        updates = [trained.update for trained in learner.train(start, round_, jobs, store)]
    return learner, [*updates, *store.load("b", 2).values()]


@pytest.mark.parametrize(
    ("model", "side", "trainer", "recipe"),
    [
        ("resnet18", 32, TRAINERS["fedspeed"](), {"clip_norm": 1.0, "learning_rate": 0.01}),
        ("resnet18", 20, WithMomentum(TRAINERS["feddyn"](), 0.5), {"weight_decay": 5.0}),
        ("cnn", 16, TRAINERS["fl-oa"](), {"augment": True}),
        ("cnn", 16, TRAINERS["fedprox"](), {"epochs": 1}),
    ],
)
def test_fast_devices_in_threads_train_as_plain_ones_do(model, side, trainer, recipe, two_threads):
    module = built(model, (3, side, side))
    fast, found = two_rounds(module, side, trainer, **recipe)
    plain, expected = two_rounds(watched(module), side, trainer, **recipe)
    assert (fast.in_threads, plain.in_threads, plain.compact) == (True, False, None)
    assert (fast.compact is not None) == (model == "resnet18")
    assert len(found) == len(expected)
    assert max(map(gap, found, expected)) < 5e-3


def test_threads_change_no_bit_of_a_devices_update(two_threads):
    module = built("cnn", (3, 16, 16))
    together = two_rounds(module, 16, TRAINERS["fedspeed"]())[1]
    torch.set_num_threads(1)
    in_turn = two_rounds(module, 16, TRAINERS["fedspeed"]())[1]
    torch.set_num_threads(2)
    assert all(map(torch.equal, together, in_turn))


def test_a_users_trainer_gets_all_of_a_resnets_weights_in_their_order():
    class Echo(Trainer):
        def train(self, local):
            return local.weights * torch.arange(local.weights.shape[1])

    learner, (update, _) = two_rounds(built("resnet18", (3, 32, 32)), 32, Echo())
    start = learner.network.initial.weights
    assert torch.equal(update, start * torch.arange(len(start)))


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_bfloat16_gives_a_float32_gradient_near_the_exact_one(model):
    network = Network(built(model, (3, 16, 16)))
    inputs, targets = drawn(8, 3, 16, 16), torch.arange(8) % 4
    lower = gradient(network, inputs, targets, Recipe(precision=torch.bfloat16))
    assert lower.dtype == torch.float32
    assert 1e-4 < gap(lower, gradient(network, inputs, targets)) < 0.3
