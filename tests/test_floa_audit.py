"""Algorithm 3, and the fast kernels against the plain version."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_close, normal, rows
from hypothesis import given
from hypothesis import strategies as st

from strategies.rules import floa
from strategies.rules.numerics import kernels
from strategies.rules.numerics.kernels import audit as compiled_audit
from strategies.rules.numerics.kernels.network import selection_network


@pytest.fixture(params=["compiled", "tensor"])
def path(request, monkeypatch):
    monkeypatch.setattr(kernels, "COMPILE_FROM", 0 if request.param == "compiled" else math.inf)


@pytest.mark.parametrize("audit", [floa.audit, floa.plain_audit])
def test_worked_example(audit, path):
    # Medians of the magnitudes: 2, 1, 1, 2. Importances:
    #   5, 1, -1, 2 -> keeps 0 and 3;   0.5, 5, 1, 2 -> keeps 1 and 3;   2, 1, 3, 0.5 -> 0 and 2.
    updates = rows([4, 1, 0, -2], [1, -3, 1, 2], [-2, 1, 2, 1])
    verdict = audit(updates, torch.tensor([2.0, -2.0, 1.0, 0.0]), 0.5)
    assert_close(verdict.scores, [8 / (3 * 20**0.5), 6 / (3 * 13**0.5), 0])
    assert_close(verdict.scales, [3 / 21**0.5, 3 / 15**0.5, 3 / 10**0.5])
    assert [bool(reason) for reason in verdict.reasons] == [False, False, True]


def test_importance_is_relative_to_the_other_devices(path):
    # The first update's 1 is a hundred times the median, so it outranks its 5.
    verdict = floa.audit(rows([5, 1], [5, 0.01], [5, 0.01]), torch.tensor([0.0, 1.0]), 0.5)
    assert_close(verdict.scores, [1, 0, 0])


def test_an_even_count_takes_the_mean_of_the_middle_two(path):
    # Medians 2 and 2.5 rank the first coordinate (3.5 against 3.2). The lower ones would not.
    verdict = floa.audit(rows([3, 3], [1, 2]), torch.tensor([1.0, 0.0]), 0.5)
    assert verdict.scores[0] == 1
    verdict = floa.audit(rows([3, 4], [1, 3.9]), torch.tensor([0.0, 1.0]), 0.5)
    assert verdict.scores[0] == 1  # 3.5 against 4.01; with the lower median, 5 against 4.03


def test_ties_go_to_the_lower_index(path):
    verdict = floa.audit(rows([1, 1, 1, 1]), torch.tensor([1.0, 1.0, -1.0, -1.0]), 0.5)
    assert_close(verdict.scores, [2 / (2**0.5 * 2)])


@pytest.mark.parametrize(
    ("size", "kappa", "kept"), [(100, 0.07, 7), (10, 0.3, 3), (10, 0.31, 4), (3, 1e-9, 1)]
)
def test_mask_size(size, kappa, kept):
    assert floa.mask_size(size, kappa) == kept


CASES = {
    "normal": lambda u: u,
    "ties": lambda u: u.round(),
    "signs": lambda u: u.sign(),
    "dead columns": lambda u: u * (normal(u.shape[1], seed=5) > 0.4),
    "sparse": lambda u: u * (u > 1.5),
    "a zero update": lambda u: torch.cat([0 * u[:1], u[1:]]),
    "identical": lambda u: u[:1].expand_as(u),
    "huge": lambda u: u * 1e37,
    "huge among zeros": lambda u: u * (u > 0.2) * 1e35,
    "tiny": lambda u: u * 1e-41,
    "layers of many scales": lambda u: u * torch.logspace(-12, 6, u.shape[1]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("count", "size", "kappa"),
    [(1, 999, 0.3), (2, 1, 0.3), (5, 35_001, 0.3), (8, 17_000, 0.02), (7, 4097, 1.0)],
)
def test_fast_paths_agree_with_the_plain_version(path, case, count, size, kappa):
    root = normal(size, seed=1)
    updates = CASES[case]((normal(count, size) + root) / 2)
    before = updates.clone()
    found, expected = floa.audit(updates, root, kappa), floa.plain_audit(updates, root, kappa)
    assert_close(found.scores, expected.scores, 1e-10)
    assert_close(found.scales, expected.scales, 1e-10)
    assert torch.equal(updates, before)


@pytest.mark.parametrize(
    "bracket", [(1e6, 2e6), (-9, -8), (-np.inf, np.inf), (0, 0), (0, 1), (-1, 0)]
)
def test_any_bracket_gives_the_exact_result(monkeypatch, bracket):
    updates, root = (normal(6, 40_000) + 0.3).round(), normal(40_000, seed=1) + 1
    bounds = tuple(np.full(6, edge, np.float32) for edge in bracket)
    monkeypatch.setattr(compiled_audit, "_brackets", lambda *_: bounds)
    assert_close(floa.audit(updates, root).scores, floa.plain_audit(updates, root).scores, 1e-10)


def test_threads_do_not_change_a_bit():
    updates, root = normal(4, 70_000) + 1, normal(70_000, seed=1) + 1
    alone = floa.audit(updates, root).scores
    torch.set_num_threads(3)
    try:
        assert torch.equal(floa.audit(updates, root).scores, alone)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("count", [*range(1, 34), 100, 201])
def test_networks_select_the_middle_ranks(count):
    values = np.random.default_rng(count).random((count, 500))
    expected, middle = np.sort(values, axis=0), slice((count - 1) // 2, count // 2 + 1)
    for a, b in selection_network(count, (count - 1) // 2, count // 2):
        values[[a, b]] = np.sort(values[[a, b]], axis=0)
    assert np.array_equal(values[middle], expected[middle])


shapes = given(st.integers(1, 9), st.integers(1, 60), st.integers(0, 10_000))


@shapes
def test_the_order_of_devices_does_not_matter(count, size, seed):
    updates, root = normal(count, size, seed=seed), normal(size, seed=seed + 1)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    assert_close(floa.audit(updates[order], root).scores, floa.audit(updates, root).scores[order])


@shapes
def test_the_step_is_never_longer_than_the_root_update(count, size, seed):
    updates = normal(count, size, seed=seed) * torch.logspace(-40, 30, count)[:, None]
    root = normal(size, seed=seed + 1)
    assert floa.audit(updates, root).combine(updates).norm() <= root.norm() * (1 + 1e-5)


@shapes
def test_without_trust_the_step_is_zero(count, size, seed):
    root = normal(size, seed=seed)
    opposed = -root * (normal(count, size, seed=seed + 1).abs() + 0.1)
    assert not floa.audit(opposed, root).combine(opposed).any()
    assert not floa.audit(opposed, 0 * root).combine(opposed).any()


@pytest.mark.parametrize(
    ("updates", "root", "kappa", "cause"),
    [
        (rows([1, 2]), torch.ones(3), 0.3, "shape"),
        (rows([1, 2]), torch.ones(2), 0, "kappa"),
        (rows([1, math.nan]), torch.ones(2), 0.3, "NaN"),
        (torch.full((3, 5000), math.nan), torch.ones(5000), 0.3, "NaN"),
        (rows([1, 2]), torch.tensor([1, math.inf]), 0.3, "root update"),
        (torch.ones(0, 2), torch.ones(2), 0.3, "empty"),
    ],
)
def test_bad_arguments_name_their_cause(path, updates, root, kappa, cause):
    with pytest.raises(ValueError, match=cause):
        floa.audit(updates, root, kappa)
