"""What docs/papers.md derives about FL-OA to the letter, and what is offered against it."""

import math

import pytest
import torch
from helpers import assert_close, at_auditor, normal, rows
from test_training import on_parabola
from torch import nn

from floa_app.assembly.experiment import assemble
from floa_app.assembly.warnings import warnings_about
from floa_app.models import MODELS
from floa_app.settings.model import validate
from floa_app.training.trainers import TRAINERS
from strategies.rules.floa import FLOA
from strategies.rules.layout import Layout

LETTER, POOLED, SGD = (TRAINERS[name] for name in ("fl-oa", "fedspeed", "sgd"))
CURVATURE = GRADIENT = 2  # of the parabola, at W = 1
SIZE = 10_000


@pytest.mark.parametrize(("rate", "alpha"), [(0.1, 0.1), (0.1, 1), (0.1, 10), (0.6, 0.6)])
def test_the_first_update_is_twice_a_geometric_sum(rate, alpha):
    r = 1 - rate / alpha - rate * CURVATURE
    found = on_parabola(LETTER(alpha, beta=0), steps=5, learning_rate=rate)
    assert found == pytest.approx([-2 * rate * GRADIENT * (1 - r**5) / (1 - r)], rel=1e-4)


@pytest.mark.parametrize("sharpness", [0.9, 1.1, 1.9, 2.1])
def test_the_papers_alpha_halves_the_curvature_that_a_round_can_take(sharpness):
    rate = sharpness / CURVATURE
    letter, plain = (
        on_parabola(trainer, steps=5, learning_rate=rate)[0]
        for trainer in (LETTER(rate, beta=0), SGD())
    )
    assert (abs(1 + letter) > 1, abs(1 + plain) > 1) == (sharpness > 1, sharpness > 2)


@pytest.mark.parametrize("alpha", [0.1, 1, 3])
def test_at_a_fixed_model_the_update_tends_to_alpha_gradients_and_the_offset_to_zero(alpha):
    letter = on_parabola(LETTER(alpha, beta=0), rounds=80, steps=5)
    pooled = on_parabola(POOLED(alpha, beta=0, retention=1), rounds=80, steps=5)
    assert (letter[-1], pooled[-1]) == pytest.approx((-alpha * GRADIENT, 0), abs=5e-3)


def opposed_and_noise():
    """A root update, and five updates against it before twenty of noise."""
    root = normal(SIZE, seed=1)
    return root, torch.cat([normal(5, SIZE, seed=2) - root, normal(20, SIZE, seed=3)])


def test_noise_gets_the_whole_step_if_every_honest_cosine_is_negative():
    root, updates = opposed_and_noise()
    verdict = FLOA()(updates, at_auditor(root)).verdict
    assert verdict.scores.max() < 4 / math.sqrt(SIZE)
    assert_close(verdict.weights[5:].sum(), 1)


def test_above_chance_refuses_that_noise_and_says_why():
    root, updates = opposed_and_noise()
    papers, found = (FLOA(above_chance=z)(updates, at_auditor(root)) for z in (0, 4))
    assert not found.verdict.scores.any() and not found.step.any()
    by_chance = ["noise" in reason for reason in found.verdict.reasons]
    assert by_chance == (papers.verdict.scores > 0).tolist()


def test_a_score_above_the_bar_stays_as_it_is():
    # Four values, so the bar is 1.4 / 2, between the cosines 0.8 and 0.6.
    updates, root = rows([4, 3, 0, 0], [3, 4, 0, 0]), torch.tensor([1.0, 0, 0, 0])
    verdict = FLOA(1.0, above_chance=1.4)(updates, at_auditor(root)).verdict
    assert_close(verdict.scores, [0.8, 0])


@pytest.mark.parametrize("kappa", [0.05, 0.3, 1])
@pytest.mark.parametrize("std", [1e-3, 1e3])
def test_the_cosine_of_noise_spreads_by_one_over_the_root_of_its_size(kappa, std):
    noise = std * normal(400, 2500, seed=4)
    scores = FLOA(kappa)(noise, at_auditor(normal(2500, seed=5))).verdict.scores
    assert float(scores[scores > 0].square().mean().sqrt()) == pytest.approx(1 / 50, rel=0.2)


def test_a_bar_that_no_cosine_can_pass_is_refused():
    layout = Layout.of({"weight": torch.zeros(16)})
    FLOA(above_chance=3.9).check_layout(layout)
    with pytest.raises(ValueError, match="below 4 for a model of 16 weights"):
        FLOA(above_chance=4).check_layout(layout)


@pytest.mark.parametrize("value", ["-1", "nan", "1000"])
def test_a_run_does_not_start_with_a_senseless_bar(floa, value):
    done = floa(f"strategy-options=above-chance={value}")
    assert "above-chance" in done.output and not (done.folder / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("given", "advised"),
    [
        ({}, ["clip-norm=1", "trainer=fedspeed"]),
        ({"clip-norm": 1, "alpha": 0.1}, ["trainer=fedspeed"]),
        ({"clip-norm": 1, "device-momentum": 0.5}, ["trainer=fedspeed"]),
        ({"strategy": "fedavg"}, ["clip-norm=1"]),
        ({"strategy": "fedavg", "learning-rate": 0.02}, []),
        ({"clip-norm": 1, "trainer": "fedspeed", "alpha": 10}, []),
        ({"model": "mlp"}, []),
    ],
)
def test_a_resnet_run_is_told_what_to_set(monkeypatch, given, advised):
    def small(input_shape, num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), num_classes))

    monkeypatch.setitem(MODELS, "resnet18", small)
    settings = validate({"strategy": "fl-oa", "model": "resnet18"} | given)
    warnings = warnings_about(settings, assemble(settings))
    assert len(warnings) == len(advised)
    assert all(f"set {advice}" in own for advice, own in zip(advised, warnings, strict=True))
