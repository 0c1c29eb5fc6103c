"""A worked example for each rule and step."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_close, at_auditor, normal, rows

from strategies.rules import CannotAggregateError, Context, Layout, build
from strategies.rules.fldetector import hessian_times, upper_cluster
from strategies.rules.numerics.geometry import close_products, squared_distances
from strategies.rules.numerics.kernels import gram
from strategies.rules.smartfl import onto_simplex

LINE = rows(0, 1, 3, 7, 100)


@pytest.mark.parametrize(
    ("name", "options", "updates", "step"),
    [
        ("fedavg", {}, LINE, [22.2]),
        ("oracle", {"misbehaves": lambda round_, device: device == 4}, LINE, [2.75]),
        ("median", {}, LINE, [3]),
        ("median", {}, rows([1, 8], [2, 4], [6, 0], [9, 1]), [4, 2.5]),
        ("trimmed-mean", {"f": 1}, LINE, [11 / 3]),
        # Sums over the two nearest: 10, 5, 13, 52, 18058.
        ("krum", {"f": 1}, LINE, [1]),
        ("multi-krum", {"f": 1}, LINE, [11 / 4]),
        ("multi-krum", {"f": 1, "m": 2}, LINE, [0.5]),
        # Krum picks 3, 7, 1, 12 and 40 in turn; of those, 3, 7 and 12 are nearest to their median.
        ("bulyan", {"f": 1}, rows(0, 1, 3, 7, 12, 40, 100), [22 / 3]),
        # The Fermat point, from which each side is seen under 120°.
        ("geometric-median", {}, rows([-1, 0], [1, 0], [0, 5]), [0, 3**-0.5]),
        ("geometric-median", {}, rows(2, 2, 2, 50, 1e30), [2]),
        # The median is 3, and 100 lies farthest from it.
        ("meamed", {"f": 1}, LINE, [11 / 4]),
        *((name, {"f": 2}, LINE, [4 / 3]) for name in ("mda", "smea")),
        ("monna", {"f": 2, "pivot": 3}, LINE, [11 / 3]),
        # One pass weighs 0, 0, 0, 0 and 5 by 15/16 and 0, and then nothing varies.
        ("caf", {"f": 1}, rows(0, 0, 0, 0, 5), [0]),
        ("norm-clipping", {}, LINE, [2]),
        ("norm-clipping", {"bound": 1}, rows([3, 4], [0, 0.5]), [0.3, 0.65]),
        # v = (0 + 1 + 2 + 2 + 2) / 5 = 1.4, then v += (−1.4 − 0.4 + 1.6 + 2 + 2) / 5.
        ("centered-clipping", {"tau": 2, "iterations": 2}, LINE, [2.16]),
        ("dnc", {"f": 1}, rows([1, 1], [1, -1], [-1, 0], [20, 0]), [1 / 3, 0]),
        # All five norms set the bound, 3, though the last two are refused.
        ("flame", {"noise": 0}, rows([1, 0], [2, 0], [3, 0], [0, 100], [0, -100]), [2, 0]),
        ("foolsgold", {}, rows([1, 0, 0], [0, 1, 0], [0, 0, 5], [0, 0, 7]), [0.5, 0.5, 0]),
        # Mixtures of the four nearest: 11/4 four times, and 111/4.
        ("nnm+fedavg", {"f": 1}, LINE, [7.75]),
        # ⌊2 · 1 · 4 / 5⌋ = 1 update is clipped, to 7.
        ("arc+fedavg", {"f": 1}, LINE, [3.6]),
        ("bucketing+median", {"bucket_size": 5}, LINE, [22.2]),
    ],
)
def test_step(name, options, updates, step):
    assert_close(build(name, **options)(updates).step, step)


def test_coordinatewise_verdicts_are_shares_of_the_values_used():
    assert_close(build("median")(rows([1, 5], [2, 9], [3, 0])).verdict.weights, [0.5, 0.5, 0])


def test_a_composed_verdict_accounts_for_the_step():
    updates = normal(9, 20) * torch.arange(1, 10)[:, None]
    outcome = build("arc+bucketing+multi-krum", f=1)(updates)
    assert_close(outcome.verdict.combine(updates), outcome.step)


def test_buckets_are_disjoint_pairs():
    step = build("bucketing+krum")(torch.eye(8)).step
    assert sorted(step.tolist()) == [0] * 6 + [0.5] * 2


def test_distances_between_close_updates_keep_their_digits():
    updates = 1e4 + 1e-3 * normal(6, 500)
    updates[5] = 1e12
    expected = (updates.double()[:, None] - updates.double()).square().sum(dim=2)
    torch.testing.assert_close(squared_distances(updates), expected, rtol=1e-7, atol=0)


@pytest.mark.parametrize(
    ("name", "fewest"),
    [
        ("trimmed-mean", 5),
        ("krum", 7),
        ("multi-krum", 7),
        ("bulyan", 11),
        ("dnc", 3),
        ("bucketing+krum", 13),
    ],
)
def test_preconditions(name, fewest):
    build(name, f=2)(normal(fewest, 3))
    with pytest.raises(CannotAggregateError, match="needs n"):
        build(name, f=2)(normal(fewest - 1, 3))


def test_a_misspelt_rule_gets_a_suggestion():
    with pytest.raises(ValueError, match="did you mean 'median'"):
        build("medain")


def test_foolsgold_pardons_and_remembers():
    # Cosines: the first with each sybil 0.6. Pardoned, 0.36: its novelty is 0.64 of the last's.
    updates = rows([3, 4, 0], [1, 0, 0], [1, 0, 0], [0, 0, 1])
    rule = build("foolsgold", confidence=0.5)
    assert_close(rule(updates).verdict.scores, [0.5 * (math.log(0.64 / 0.36) + 0.5), 0, 0, 1])
    assert rule(1e-3 * torch.eye(4)[:, :3]).verdict.scores[1:3].tolist() == [0, 0]


def test_flame_noise_is_lambda_times_the_median_norm():
    updates = torch.full((3, 10_000), 0.02)
    assert float((build("flame", noise=0.1)(updates).step - 0.02).std()) == pytest.approx(
        0.2, rel=0.03
    )


def test_signguard():
    updates = torch.ones(8, 100)
    updates[5], updates[6], updates[7] = 2, 4, -1
    outcome = build("signguard")(updates)
    assert_close(outcome.step, torch.ones(100))
    assert outcome.verdict.scores.tolist() == [1] * 6 + [0, 0]
    assert "norm" in outcome.verdict.reasons[6]
    assert "signs" in outcome.verdict.reasons[7]


def test_lasa_refuses_layer_by_layer():
    updates = rows(*[[2, 2, 0.1, 1]] * 4, [-2, -2, 0.1, 1])
    outcome = build("lasa")(updates, Context(layout=Layout(("a", "b"), ((2,), (2,)))))
    assert_close(outcome.step, [2, 2, 0, 1])
    assert_close(outcome.verdict.weights, [0.225] * 4 + [0.1])


def test_alignins():
    # Cosines 1, 1, 1, −1 have median 1 and deviation 0.87. The survivors' median norm is 2.
    outcome = build("alignins")(
        rows([1, 0], [2, 0], [6, 0], [-1, 0]), Context(weights=torch.tensor([1.0, 0]))
    )
    assert_close(outcome.step, [5 / 3, 0])
    # Equal cosines, but the last one's largest coordinate goes against the majority's sign.
    outcome = build("alignins")(
        rows(*[[1, 2]] * 3, [1, -2]), Context(weights=torch.tensor([1.0, 0]))
    )
    assert outcome.verdict.reasons[3] == "its agreement in sign is unusual"


def test_flgym_forgives_over_its_window():
    rule, honest = build("flgym", window=4), torch.ones(6, 3)
    bad = torch.cat([honest[:5], -honest[:1]])
    assert [float(rule(u).verdict.scores[5]) for u in (bad, bad, *[honest] * 4)] == [
        0,
        0,
        0.5,
        0.5,
        0.75,
        1,
    ]


def test_the_compact_hessian_equals_the_bfgs_recursion():
    moves, vectors = normal(3, 6).double(), normal(2, 6, seed=1).double()
    changes = moves * torch.arange(1, 7)
    matrix = torch.eye(6).double() * (changes[-1] @ moves[-1]) / (moves[-1] @ moves[-1])
    for s, y in zip(moves, changes, strict=True):
        matrix = (
            matrix
            - torch.outer(matrix @ s, matrix @ s) / (s @ matrix @ s)
            + torch.outer(y, y) / (y @ s)
        )
    assert_close(hessian_times(moves, changes, vectors), vectors @ matrix)


def test_the_gap_statistic_splits_only_what_is_split():
    draws = torch.Generator().manual_seed(0)
    assert not upper_cluster(5 + normal(30).double(), draws).any()
    assert upper_cluster(torch.tensor([1, 1.1, 0.9, 1, 5, 5.1]).double(), draws).tolist() == [
        0,
        0,
        0,
        0,
        1,
        1,
    ]


def test_fldetector_finds_devices_that_are_inconsistent():
    rule, weights, goals = build("fldetector", window=3), torch.zeros(30), 3 + normal(10, 30)
    for round_ in range(8):
        updates = 0.1 * (goals - weights)
        updates[:3] = normal(3, 30, seed=round_)
        outcome = rule(updates, Context(weights=weights))
        weights = weights + outcome.step
    assert outcome.verdict.scores.tolist() == [0] * 3 + [1] * 7


GOAL = torch.tensor([2.0, 0.0])


def test_fltrust():
    # Cosines 1, 0.6 and −1; rescaled to length 2: (2, 0) and (1.2, 1.6).
    outcome = build("fltrust")(rows([9, 0], [3, 4], [-1, 0]), at_auditor(GOAL))
    assert_close(outcome.step, [(2 + 0.6 * 1.2) / 1.6, 0.6])


def test_fl_auditor_audits_a_sample_and_remembers():
    rule, updates, context = build("fl-auditor"), torch.ones(4, 2), at_auditor(GOAL)
    assert sorted(rule(updates, context).verdict.scores.tolist()) == pytest.approx(
        [0, 0, 0.5**0.5, 0.5**0.5]
    )
    assert [rule(updates, context) for _ in range(12)][-1].verdict.scores.all()


def test_zeno():
    # Losses 1, 1.21 and 9. With ρ = 1 the lengths add 9, 0.81 and 1.
    updates = rows([3, 0], [0.9, 0], [-1, 0])
    assert_close(build("zeno", f=2, rho=0)(updates, at_auditor(GOAL)).step, [3, 0])
    assert_close(build("zeno", f=2, rho=1)(updates, at_auditor(GOAL)).step, [0.9, 0])


def test_root_only():
    assert_close(build("root-only")(normal(3, 2), at_auditor(GOAL)).step, GOAL)


def test_smartfl_finds_the_best_convex_combination():
    assert_close(onto_simplex(torch.tensor([0.9, 0.5, -3.0])), [0.7, 0.3, 0])
    outcome = build("smartfl", steps=300)(rows([2, 1], [2, -3], [-9, 0]), at_auditor(GOAL))
    assert_close(outcome.verdict.weights, [0.75, 0.25, 0], 0.03)


def test_boba():
    # The classes span the line y = 1. One update lies far along it, and one above its middle.
    classes = rows([0, 1], [4, 1])
    updates = rows([0, 1], [1, 1], [3, 1], [4, 1], [40, 1], [2, 3])
    outcome = build("boba", f=1)(updates, at_auditor(GOAL, classes))
    assert outcome.verdict.scores.tolist() == [1, 1, 1, 1, 0, 1]
    assert_close(outcome.step, [2, 1])


def test_a_rule_for_the_auditor_says_what_it_lacks():
    with pytest.raises(ValueError, match="needs root data"):
        build("fl-oa")(LINE)


@pytest.mark.parametrize(("count", "size"), [(1, 140_000), (7, 20_001), (22, 9000)])
def test_the_compiled_gram_matrix(count, size):
    updates = normal(count, size) * torch.logspace(-30, 30, count)[:, None]
    torch.testing.assert_close(
        gram(updates), updates.double() @ updates.double().T, rtol=1e-9, atol=0
    )


@pytest.mark.parametrize("has_copies", [False, True])
def test_close_products_keep_every_close_pair(has_copies):
    updates = normal(30, 6000)
    if has_copies:  # row 9 differs from row 8 only in the columns that are looked at first
        updates[5], updates[7] = 1e-20 * updates[4], updates[6] + 0.13 * updates[7]
        updates[9], updates[10] = updates[8], 0
        updates[9, ::17] += 0.55
    whole = updates.double() @ updates.double().T
    lengths = whole.diagonal().sqrt()
    needed = whole > 0.99 * lengths[:, None] * lengths
    assert needed.triu(1).sum() == 3 * has_copies
    needed[:3], needed[:, :3] = True, True
    found = close_products(updates, 3, 0.99)
    torch.testing.assert_close(found, whole * (needed | (found != 0)), rtol=1e-9, atol=0)
    assert found[20, 21] == 0


def test_secprobe_drops_a_model_that_half_the_others_beat():
    verdict = build("secprobe")(
        rows([2, 0], [2, 1], [2, 2], [2, 3], [2, 4]), at_auditor(GOAL)
    ).verdict
    assert verdict.scores.tolist() == [1, 1, 0, 0, 0]


def test_pearson():
    weights, updates = normal(50, seed=1) + 3, normal(4, 50) + 1
    updates[3] = -2 * weights
    expected = np.abs(np.corrcoef(weights, weights + updates)[0, 1:])
    assert_close(build("pearson")(updates, Context(weights=weights)).verdict.scores, expected)
