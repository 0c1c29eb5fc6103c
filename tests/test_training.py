"""Algorithm 2, the other trainers, and training in groups."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_close, normal
from torch import nn
from torch.nn.functional import cross_entropy

from floa_app.data.examples import TensorExamples
from floa_app.models import MODELS
from floa_app.parties.disk_store import DiskStore
from floa_app.parties.experiment import Experiment, ServerPlan
from floa_app.training.batches import Job, draw_batches, flip_and_crop
from floa_app.training.learner import Learner
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from floa_app.training.state import MemoryStore
from floa_app.training.trainers import TRAINERS
from floa_app.training.trainers.momentum import WithMomentum
from strategies.rules import Rule
from strategies.server_steps import About, DriftCorrection, apply_steps

FLOA, SGD = TRAINERS["fl-oa"], TRAINERS["sgd"]


def on_parabola(trainer, rounds=1, **recipe):
    """The updates of one weight, from W = 1, on the loss w², whose gradient is 2w."""
    module = nn.Linear(1, 1, bias=False)
    nn.init.ones_(module.weight)
    examples = TensorExamples(torch.ones(1, 1), torch.zeros(1))
    learner = Learner(Network(module), examples, Recipe(**{"steps": 2, **recipe}), trainer)
    store, job = MemoryStore(), Job(np.array([0]), 0, "device")
    start = learner.network.initial
    return [float(learner.train(start, r, [job], store)[0].update) for r in range(1, rounds + 1)]


def test_algorithm_2_by_hand():
    # η = 0.1 and β = 0.5 make the mixed gradient (2w + 2.4w) / 2 = 2.2w. With α = 0.5:
    # round 1: w = 0.78, then 0.78 − 0.1(1.716 − 0.44) = 0.6524; ĝ = 0.6952; u = −0.3476 − 0.3476.
    # round 2: w = 0.84952, then 0.7622416; ĝ = 1.1707168; u = −0.2377584 − 0.5853584.
    assert on_parabola(FLOA(alpha=0.5, beta=0.5), 2) == pytest.approx(
        [-0.6952, -0.8231168], rel=1e-5
    )


def test_the_ascent_step_and_the_correction_switch_off():
    # Without the ascent step: w = 0.8, then 0.8 − 0.1(1.6 − 0.4) = 0.68.
    assert on_parabola(FLOA(0.5, 0.5, ascent=False)) == pytest.approx([-0.64])
    assert on_parabola(FLOA(0.5, 0.5, correction=False), 2) == pytest.approx([-0.3476] * 2)


def test_fedprox_feddyn_and_momentum_by_hand():
    assert on_parabola(SGD()) == pytest.approx([-0.36])
    assert on_parabola(TRAINERS["fedprox"](mu=2)) == pytest.approx([-0.32])
    # h = 0.64 after round 1, so w = 0.864, then 0.864 − 0.1(1.728 − 0.64 − 0.272) = 0.7824.
    assert on_parabola(TRAINERS["feddyn"](mu=2), 2) == pytest.approx([-0.32, -0.2176], rel=1e-5)
    assert on_parabola(WithMomentum(SGD(), 0.75), 2) == pytest.approx([-0.09, -0.1575])


@pytest.mark.parametrize(
    ("retention", "rounds"), [(1.0, [[0, 1], [1, 2], [0, 2], [0, 1]]), (0.5, [[0, 1, 2]] * 4)]
)
def test_fedspeed_is_the_mean_offset_less_alpha_times_the_mean_correction_of_all(retention, rounds):
    """Three devices with the losses (w − c)²/2."""
    alpha, beta, rate, centres = 2.0, 0.25, 0.1, np.array([1.0, -2.0, 4.0])
    examples = TensorExamples(torch.ones(3, 1), torch.tensor(centres, dtype=torch.float32))
    module = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(module.weight)
    recipe = Recipe(2, learning_rate=rate, loss=lambda out, y: (out[:, 0] - y).square().mean() / 2)
    learner = Learner(
        Network(module), examples, recipe, TRAINERS["fedspeed"](alpha, beta, retention=retention)
    )
    split = SimpleNamespace(devices=centres)
    experiment = Experiment(0, None, split, learner, Rule, None, ServerPlan(len(rounds[0]) / 3))
    model, store, state = learner.network.initial, MemoryStore(), {}
    expected, corrections = 0.0, np.zeros(3)
    for round_, selected in enumerate(rounds, 1):
        w = np.full(len(selected), expected)
        for _ in range(2):
            slope = (w - centres[selected]) * (1 + beta * rate)
            w -= rate * (slope - corrections[selected] + (w - expected) / alpha)
        corrections[selected] = retention * corrections[selected] - (w - expected) / alpha
        expected = w.mean() - alpha * corrections.mean()

        jobs = [Job(np.array([k]), 0, f"device-{k}") for k in selected]
        mean = sum(t.update for t in learner.train(model, round_, jobs, store)) / len(jobs)
        step, state = apply_steps(
            experiment.make_server().steps, mean, About(model, len(jobs)), state
        )
        model = replace(model, weights=model.weights + step)
        assert_close(model.weights, [expected])


def test_feddyn_server_follows_the_paper():
    mu, devices, h, state = 0.1, 10, 0.0, {}
    for updates in ([1.0, 3.0], [-1.0, 0.5, 2.0]):
        h -= mu * sum(updates) / devices
        expected = np.mean(updates) - h / mu
        mean = torch.tensor(updates).mean()
        step, state = apply_steps(
            [DriftCorrection(devices)], mean, About(None, len(updates)), state
        )
        assert_close(step, expected)


def test_decay_clipping_and_weight_decay_by_hand():
    assert on_parabola(SGD(), 3, steps=1, learning_rate_decay=0.5) == pytest.approx(
        [-0.2, -0.1, -0.05]
    )
    assert on_parabola(SGD(), steps=1, clip_norm=0.5, weight_decay=0.25) == pytest.approx([-0.075])


def classification(count=120):
    return TensorExamples(normal(count, 3, 8, 8), torch.arange(count) % 4)


def learner_for(model, trainer, **recipe):
    with seeded(0):
        module = MODELS[model]((3, 8, 8), 4) if isinstance(model, str) else model()
    return Learner(
        Network(module), classification(), Recipe(**{"batch_size": 16, **recipe}), trainer
    )


def test_theorem_2():
    """Step e weighs (η/α)(1 − η/α)^(E−1−e): the paper prints an exponent that is one too high."""
    eta, alpha, beta, steps = 0.05, 0.3, 0.4, 4
    learner = learner_for("mlp", FLOA(alpha, beta), steps=steps, learning_rate=eta)
    start, store, seen = learner.network.initial, MemoryStore(), []
    before = 0.1 * normal(start.layout.size, seed=3)
    store.save("k", 0, {"correction": before})
    gradients = learner.network.gradients
    learner.network.gradients = lambda *a, **k: seen.append(gradients(*a, **k)) or seen[-1].clone()
    learner.group_size = 1

    update = learner.train(start, 1, [Job(np.arange(60), 1, "k")], store)[0].update

    mixed = torch.cat(
        [(1 - beta) * a + beta * b for a, b in zip(seen[::2], seen[1::2], strict=True)]
    )
    shares = torch.tensor(
        [eta / alpha * (1 - eta / alpha) ** (steps - 1 - e) for e in range(steps)]
    )
    total = 1 - (1 - eta / alpha) ** steps
    offset = alpha * total * before - alpha * shares @ mixed  # Equation 14
    after = (1 - total) * before + shares @ mixed  # Equation 15
    assert_close(store.load("k", 1)["correction"], after, 1e-4)
    assert_close(update, offset - alpha * after, 1e-4)


def with_batch_norm():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(72, 4))


@pytest.mark.parametrize("model", ["mlp", "cnn", with_batch_norm])
@pytest.mark.parametrize("optimizer", [None, torch.optim.RMSprop])
def test_sgd_matches_an_ordinary_pytorch_loop(model, optimizer):
    learner = learner_for(model, SGD(), epochs=2, learning_rate=0.001, optimizer=optimizer)
    job, start = Job(np.arange(40), 7), learner.network.initial
    module = copy.deepcopy(learner.network.module)
    stepper = (optimizer or torch.optim.SGD)(module.parameters(), lr=0.001)
    for batch in draw_batches(learner.examples, [job], learner.recipe):
        stepper.zero_grad()
        cross_entropy(module(batch.inputs[0]), batch.targets[0]).backward()
        stepper.step()
    (trained,) = learner.train(start, 1, [job], MemoryStore())
    assert_close(trained.update, start.layout.flatten(module.state_dict()) - start.weights, 1e-3)
    for name, buffer in module.named_buffers():
        assert_close(trained.buffers[name], buffer, 1e-3)


def test_the_ascent_step_does_not_count_for_batch_norm():
    learner = learner_for(with_batch_norm, FLOA(), steps=3)
    (trained,) = learner.train(learner.network.initial, 1, [Job(np.arange(40), 7)], MemoryStore())
    assert trained.buffers["1.num_batches_tracked"] == 3


@pytest.mark.parametrize("model", ["mlp", "cnn"])
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    "recipe",
    [
        {"steps": 2, "augment": True, "clip_norm": 1.0},
        {"epochs": 1},
        {"steps": 2, "loss": cross_entropy},
    ],
)
def test_together_equals_one_by_one(model, trainer, recipe):
    parts = np.split(np.arange(120), [3, 20, 50, 80])
    jobs = [Job(part, k, f"d{k}") for k, part in enumerate(parts)]
    results = []
    for size in (1, 8):
        learner, store = (
            learner_for(model, TRAINERS[trainer](), learning_rate=0.01, **recipe),
            MemoryStore(),
        )
        learner.group_size = size
        assert (max(map(len, learner.groups(jobs))) > 1) == (size > 1)
        for round_ in (1, 2):
            trained = learner.train(learner.network.initial, round_, jobs, store)
        results.append(torch.stack([one.update for one in trained]))
    assert_close(results[1], results[0], 1e-3)


def test_only_models_whose_result_is_unchanged_train_together():
    def with_dropout():
        return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(192, 4))

    assert learner_for("mlp", SGD()).group_size >= 20
    assert learner_for(with_dropout, SGD()).group_size == 1
    assert learner_for(with_batch_norm, SGD()).group_size == 1
    assert learner_for("mlp", SGD(), optimizer=torch.optim.Adam).group_size == 1


def test_an_epoch_uses_each_example_once():
    examples = TensorExamples(torch.arange(50.0)[:, None], torch.zeros(50))
    batches = list(
        draw_batches(examples, [Job(np.arange(5, 42), 0)], Recipe(epochs=1, batch_size=10))
    )
    assert [batch.inputs.shape[1] for batch in batches] == [10, 10, 10, 7]
    assert sorted(torch.cat([batch.inputs.flatten() for batch in batches]).tolist()) == list(
        range(5, 42)
    )


def test_flip_and_crop_matches_slicing():
    images = normal(2, 3, 16, 16)
    moved = flip_and_crop(images, torch.tensor([[0.0, 0.99, 0.9], [0.5, 0.5, 0.1]]))
    assert torch.equal(moved[0], nn.functional.pad(images[0], (2,) * 4)[:, 0:16, 4:20])
    assert torch.equal(moved[1], images[1].flip(-1))


@pytest.mark.parametrize("kind", ["memory", "disk"])
def test_a_repeated_round_starts_from_committed_state(kind, tmp_path):
    store = MemoryStore() if kind == "memory" else DiskStore(tmp_path)
    for round_ in (2, 5, 7):
        store.save("device-1", round_, {"x": torch.tensor(round_)})
    store.save("device-11", 6, {"x": torch.tensor(0)})
    store.prune(6)
    assert [store.load("device-1", committed)["x"] for committed in (6, 7)] == [5, 7]
    assert store.load("device-1", 4) == store.load("device-2", 9) == {}


@pytest.mark.parametrize(("name", "size"), [("resnet18", 11_181_642), ("resnet50", 23_528_522)])
def test_resnets_are_torchvisions_with_group_norm(name, size):
    # torchvision documents 11,689,512 and 25,557,032 parameters with 1,000 classes.
    with torch.device("meta"):
        module = MODELS[name]((3, 32, 32), 10)
    assert sum(p.numel() for p in module.parameters()) == size
    assert {m.num_groups for m in module.modules() if isinstance(m, nn.GroupNorm)} == {2}
    assert not list(module.buffers())


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 64, 64)])
def test_the_cnn_has_about_100_000_parameters(shape):
    module = MODELS["cnn"](shape, 10)
    assert 90_000 < sum(p.numel() for p in module.parameters()) < 110_000
    assert module(torch.zeros(2, *shape)).shape == (2, 10)
