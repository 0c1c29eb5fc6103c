"""The cone audit, step by step and at work."""

import pytest
import torch
from helpers import assert_close, at_auditor, normal, rows
from scipy.optimize import nnls

from strategies.rules import Layout, build
from strategies.rules.cone.view import cone_shares

CLASSES = rows([1, 0, 0, 0], [0, 1, 0, 0])
GOAL = torch.tensor([0.5, 0.5, 0.0, 0.0])


def judge(rule, *updates, classes=CLASSES, examples=None, **context):
    return rule(rows(*updates), at_auditor(GOAL, classes, examples, **context)).verdict


def test_shares_are_those_of_least_squares_in_the_full_space():
    references, updates = (
        torch.nn.functional.normalize(normal(n, 12, seed=n).double()) for n in (5, 30)
    )
    expected = [(1 - nnls(references.T, update)[1] ** 2) ** 0.5 for update in updates]
    assert_close(cone_shares(references @ references.T, updates @ references.T), expected, 1e-3)


def test_worked_example():
    # Shares: 1, 1, 1, 0.6 and 0. The bar is 0.7 of the best.
    verdict = judge(
        build("fl-oa-cone", fit_steps=0),
        [1, 0, 0, 0],
        [0, 5, 0, 0],
        [0.3, 0.4, 0, 0],
        [3, 0, 4, 0],
        [-1, -1, 0, 0],
    )
    assert_close(verdict.weights, [1 / 3] * 3 + [0, 0])
    assert_close(verdict.scales, [1, 0.2, 1, 0.2, 0.5**0.5])
    assert all("unlike training" in reason for reason in verdict.reasons[3:])


def test_a_reversed_update_inside_the_bar_is_caught_by_its_mirror():
    # (3, −4) has share 0.6, and its negative 0.8.
    updates = [1, 1, 0, 0], [3, -4, 0, 0]
    assert "reversed" in judge(build("fl-oa-cone", bar=0.5), *updates).reasons[1]
    assert judge(build("fl-oa-cone", bar=0.5, mirror=False), *updates).scores[1] > 0


def test_a_record_counts_against_a_device_but_does_not_excuse_it():
    good, other, noise = [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]
    rule = build("fl-oa-cone")
    judge(rule, good, other, noise)
    verdict = judge(rule, good, noise, other)
    assert verdict.scores.tolist()[1:] == [0, 0]
    assert "so far" in verdict.reasons[2]
    assert "so far" not in verdict.reasons[1]


def test_copies_share_one_vote_and_the_fit_balances_the_classes():
    first, second = [1, 0, 0, 0], [0, 1, 0, 0]
    assert_close(
        judge(build("fl-oa-cone", fit_steps=0), first, first, first, second).weights,
        [1 / 6] * 3 + [0.5],
    )
    lopsided = [1, 0, 0.3, 0], [1, 0, -0.3, 0], [1, 0, 0, 0.3], second
    assert float(judge(build("fl-oa-cone", fit_steps=60), *lopsided).weights[3]) == pytest.approx(
        0.5, abs=0.05
    )


def test_noise_from_everyone_is_refused():
    context = at_auditor(normal(10_000, seed=1), normal(3, 10_000, seed=2))
    assert not build("fl-oa-cone")(normal(20, 10_000), context).step.any()


def test_with_a_class_missing_the_output_layer_tells_the_direction():
    classes, update = rows([1, 0, 0, 0], [-1, 0, 0, 0]), torch.tensor([1.0, 0.4, -0.2, -0.2])
    layout = Layout(("hidden", "w", "b"), ((1,), (1,), (2,)))
    verdict = judge(
        build("fl-oa-cone"),
        update.tolist(),
        (-update).tolist(),
        classes=classes,
        examples=[30, 0],
        layout=layout,
    )
    assert verdict.weights.tolist() == [1, 0]


@pytest.mark.parametrize(
    "settings",
    [
        "attack=sign-flip",
        "attack=label-flip",
        "attack=alie attack-fraction=0.7",
        "attack=optimised",
        "attack=sign-flip root=two-class",
        "attack=sign-flip strategy-options=groups=4",
    ],
)
def test_it_stays_near_the_oracle_on_skewed_digits(floa, settings):
    common = ["num-server-rounds=40", "partition=dirichlet", "concentration=0.3", *settings.split()]
    run = floa(*common, "strategy=fl-oa-cone")
    oracle = floa(*common, "strategy=oracle", "strategy-options=", "attack=sign-flip")
    assert run.summary["accuracy"] > oracle.summary["accuracy"] - 5
    assert all(line["reason"] for line in run.lines("audit") if line["score"] == 0)


def test_a_bar_of_none_is_the_default(floa):
    runs = [floa("strategy=fl-oa-cone", f"strategy-options={o}") for o in ("", "bar=none")]
    assert torch.equal(runs[0].weights, runs[1].weights)


def test_a_regression(floa):
    assert (
        floa("task=mine:line", "strategy=fl-oa-cone", "num-server-rounds=20").summary["r2"] > 0.95
    )


@pytest.mark.parametrize("name", ["boba", "smartfl", "root-only", "zeno", "secprobe", "nnm+boba"])
def test_the_rivals_train_at_the_auditor(floa, name):
    summary = floa(
        f"strategy={name}", "num-server-rounds=25", "attack-fraction=0.2", "task=mine:blobs"
    ).summary
    assert summary["accuracy"] > 85
    assert summary["auditor-bytes-per-round"] > 0
