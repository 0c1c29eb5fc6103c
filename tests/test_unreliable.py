"""Faults, DeepSA and the convergence bound."""

import json
import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from helpers import assert_close, distance_detector
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import attacks
from floa_app.cli.main import app
from floa_app.studies.bound.estimation import estimate
from floa_app.studies.bound.theorem import Constants, Theorem
from strategies.rules import Context, Layout, build
from strategies.rules.detector import DEPTH, SAMPLED

FAULTS = ["attack-fraction=1", "fraction-train=1", "unreliable-probability=0.1,0.2,0.3,0.4"]


@pytest.mark.parametrize(("case", "scale", "noise"), [(1, -1, 0.1), (2, 0.8, 0.5), (3, 0.5, 0.3)])
def test_a_fault_corrupts_the_whole_model(case, scale, noise):
    weights = torch.full((40_000,), 3.0)
    context = attacks.Context(torch.Generator().manual_seed(0), weights)
    model = weights + attacks.ATTACKS[f"unreliable-{case}"]().corrupt(torch.ones(40_000), context)
    assert (float(model.mean()), float(model.std())) == pytest.approx((4 * scale, noise), abs=0.01)


def test_equal_groups_fail_with_their_own_probability(floa):
    run = floa(
        "attack=unreliable-2",
        "strategy=oracle",
        "num-server-rounds=40",
        *FAULTS,
        "unreliable-probability=0,0.25,0.75,1",
    )
    faults = Counter(line["device"] // 5 for line in run.lines("audit") if line["attacker"])
    assert [faults[group] / 200 for group in range(4)] == pytest.approx([0, 0.25, 0.75, 1], abs=0.1)


def test_faults_run_beside_an_attack(floa):
    run = floa(
        "fault=unreliable-2", "attack-fraction=0.2", "fraction-train=1", "num-server-rounds=10"
    )
    rounds = Counter(line["device"] for line in run.lines("audit") if line["attacker"])
    assert list(rounds.values()).count(10) == 4
    assert len(rounds) > 10


@pytest.mark.parametrize("value", ["1.5", "0,1", "often", "0.1,,0.2"])
def test_a_bad_probability_is_refused(floa, value):
    run = floa("attack=unreliable-1", f"unreliable-probability={value}")
    assert run.code == 2
    assert "unreliable-probability" in run.output


LAYOUT = Layout(("w",), ((5000,),))
UPDATES = torch.tensor([[0.1], [0.3], [9.0], [0.2]]).expand(4, 5000)


def test_algorithm_1_and_its_literal_forms():
    context = Context(weights=torch.ones(5000))

    def step(second=-1.0, **options):
        return build("deepsa", detector=distance_detector(LAYOUT, 1, second), **options)(
            UPDATES, context
        ).step[0]

    assert_close(step(), 0.2)
    assert_close(step(renormalise=False), (1.1 + 1.3 + 1.2) / 4 - 1)
    assert step(second=1) == 0
    assert_close(step(second=1, combine="xor"), 9)  # the upload that both flag is the one passed


def test_history_is_bounded_and_holds_no_faulty_upload():
    rule = build("deepsa", detector=distance_detector(LAYOUT, 1))
    for _ in range(9):
        rule(UPDATES, Context(weights=torch.ones(5000)))
    assert {key: tuple(t.shape) for key, t in rule.state_dict().items()} == {
        f"uploads/{k}": (DEPTH, SAMPLED) for k in (0, 1, 3)
    }


def test_a_detector_is_trained_cached_saved_and_checked(floa, tmp_path):
    settings = ["strategy=deepsa", "num-server-rounds=12", "seed=3", *FAULTS, "fraction-train=0.5"]
    runs = [floa(*settings, f"attack=unreliable-{case}") for case in (1, 2, 3)]
    assert ["Training a detector" in run.output for run in runs] == [True, False, False]
    for run in runs:
        assert run.summary["detection-rate"] == 1
        assert run.summary["false-alarm-rate"] <= 0.01

    saved = f"detector={runs[0].folder}/detector.safetensors"
    assert torch.equal(floa(*settings, "attack=unreliable-1", saved).weights, runs[0].weights)
    for wrong, cause in (
        ("hidden-size=32", "does not fit"),
        (f"detector={runs[0].folder}/model.safetensors", "not a detector"),
    ):
        refused = floa(*settings, saved, wrong)
        assert refused.code == 2
        assert cause in refused.output


CONSTANTS = Constants(smoothness=2, lipschitz=0.1, divergence=0.5, largest_norm=1, omega=4, gap=1)
THEOREM = Theorem(
    CONSTANTS,
    learning_rate=0.1,
    total_steps=100,
    devices=16,
    probability=0.2,
    scale=0.5,
    noise=math.pi,
)


def test_theorem_1_by_hand():
    # φ(2) = 0.25 (1.44 − 1) − 0.1 = 0.01. The faults add 0.2/16 · (0.5 · 16 + 2 · 4) = 0.2.
    assert THEOREM.bound(2) == pytest.approx(1 / (100 * (4 * 0.1 * 0.9 - 0.1 * 0.21 / 2)))
    assert THEOREM.bound(100) == THEOREM.bound(10**6) == math.inf


theorems = given(
    st.builds(
        lambda beta, delta, p: replace(
            THEOREM, constants=replace(CONSTANTS, smoothness=beta, divergence=delta), probability=p
        ),
        st.floats(0.1, 2),
        st.floats(0.01, 0.5),
        st.floats(0.01, 0.5),
    )
)


@theorems
def test_proposition_1_without_faults_more_local_steps_are_worse(theorem):
    clean = replace(theorem, probability=0)
    bounds = [clean.bound(steps) for steps in range(1, 15)]
    assert all(a < b for a, b in pairwise(bounds))
    assert clean.best_steps() == 1


@theorems
def test_proposition_2_faults_hurt_and_devices_help(theorem):
    more_faults, more_devices = (
        replace(theorem, probability=2 * theorem.probability),
        replace(theorem, devices=64),
    )
    assert more_devices.bound(3) < theorem.bound(3) < more_faults.bound(3)
    assert more_faults.best_steps() >= theorem.best_steps()


@theorems
def test_proposition_3_the_bound_is_convex_in_the_local_steps(theorem):
    bounds = torch.tensor([theorem.bound(1 + k / 4) for k in range(60)], dtype=torch.float64)
    assert (bounds.diff(n=2) > 0).all()


def test_constants_of_a_quadratic():
    centres = torch.tensor([[1.0, 0.0], [-1.0, 0.0]])

    class Quadratic:
        """Two devices with losses 1.5‖w − centre‖², so w* = 0."""

        def __call__(self, weights):
            return 1.5 * (weights - centres).square().sum(dim=1).mean()

        def gradients(self, weights):
            return 3 * (weights - centres)

    found = estimate(Quadratic(), [torch.tensor([4.0, 0.0]), torch.tensor([2.0, 0.0])])
    assert list(vars(found.constants).values()) == pytest.approx([3, 15, 3, 4, 1 / 16, 6], rel=1e-4)
    assert found.convex


@pytest.mark.parametrize(("model", "convex"), [("mlp", False), ("mine:linear", True)])
def test_floa_bound_says_which_conditions_fail(floa, tmp_path, model, convex):
    result = CliRunner().invoke(
        app, ["bound", "output-dir=b", f"model={model}", "num-server-rounds=4", "num-devices=5"]
    )
    saved = json.loads((tmp_path / "b/bound.json").read_text())
    assert f"Recommended local-steps: {saved['recommended-local-steps']}" in result.output
    assert ("not convex" in result.output) != convex
    assert {1, 20} < {row["local-steps"] for row in saved["rows"]} <= {1, 2, 4, 5, 10, 20}
    assert (tmp_path / "b/bound.png").exists()
    assert CliRunner().invoke(app, ["bound", "attack=alie"]).exit_code == 2
