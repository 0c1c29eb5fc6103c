"""Agreement with ByzFL, Flower and scikit-learn wherever the definitions are the same."""

import byzfl
import numpy as np
import pytest
import torch
from flwr.server.strategy import aggregate as flower
from helpers import assert_close, normal
from scipy.optimize import minimize
from sklearn.cluster import HDBSCAN

import attacks
from strategies.rules import build
from strategies.rules.flame import majority_cluster
from strategies.rules.numerics import kernels

pytestmark = pytest.mark.parametrize(("count", "f"), [(7, 1), (12, 2), (20, 4)])


@pytest.fixture
def updates(count):
    return normal(count, 70, seed=count) * torch.linspace(0.5, 3, count)[:, None] + 1


@pytest.mark.parametrize("compiled", [False, True])
def test_byzfl_rules(updates, count, f, compiled, monkeypatch):
    monkeypatch.setattr(kernels, "COMPILE_FROM", 0 if compiled else 10**9)
    pairs = [
        (build("fedavg"), byzfl.Average()),
        (build("trimmed-mean", f=f), byzfl.TrMean(f)),
        (build("median"), byzfl.Median()),
        # ByzFL counts n − f − 1 neighbours, one more than the paper.
        (build("krum", f=f), byzfl.Krum(f + 1)),
        (build("multi-krum", f=f, m=count - f - 1), byzfl.MultiKrum(f + 1)),
        (build("geometric-median"), byzfl.GeometricMedian(nu=1e-9, T=500)),
        (build("centered-clipping", tau=9, iterations=2), byzfl.CenteredClipping(L=2, tau=9.0)),
        (build("mda", f=f), byzfl.MDA(f)),
        (build("monna", f=f, pivot=2), byzfl.MoNNA(f, 2)),
        (build("meamed", f=f), byzfl.Meamed(f)),
        (build("norm-clipping", bound=12), lambda u: byzfl.Clipping(12.0)(u).mean(axis=0)),
        (build("nnm+median", f=f), lambda u: byzfl.Median()(byzfl.NNM(f)(u))),
        (build("arc+trimmed-mean", f=f), lambda u: byzfl.TrMean(f)(byzfl.ARC(f)(u))),
    ]
    for ours, theirs in pairs:
        for values in (updates, updates.flip(1)):  # twice, for the rule with a memory
            assert_close(ours(values).step, theirs(values.double().numpy()), 1e-4)


def test_byzfl_rules_with_eigenvectors(updates, count, f):
    """ByzFL takes one step of the power method, which is exact only in one dimension."""
    line = updates[:, :1].clone()
    assert_close(build("smea", f=f)(line).step, byzfl.SMEA(f)(line.double().numpy()), 1e-4)
    # Its CAF also measures against updates that have no weight left, so the two part after a step.
    near = 1 + 0.01 * updates[:, :1]
    line = torch.cat([near[f:], near.new_full((f, 1), 1.3)])
    ours, theirs = build("caf", f=f)(line).step, byzfl.CAF(f)(line.double().numpy())
    assert_close(ours, theirs, 0.02)


def test_flower_rules(updates, count, f):
    # Flower breaks Krum's ties by position; this order makes that our tie-break.
    updates = updates[torch.cdist(updates, updates).square().sum(dim=1).argsort()]

    def results():
        return [([row.numpy()], 1) for row in updates]

    expected = {
        "fedavg": flower.aggregate(results()),
        "median": flower.aggregate_median(results()),
        "trimmed-mean": flower.aggregate_trimmed_avg(results(), (f + 0.5) / count),
        "krum": flower.aggregate_krum(results(), f, 0),
        "multi-krum": flower.aggregate_krum(results(), f, count - f),
        "bulyan": flower.aggregate_bulyan(results(), f, flower.aggregate_krum, to_keep=0),
    }
    for name, (step,) in expected.items():
        assert_close(build(name, f=f)(updates).step, step)


def test_the_geometric_median_against_an_optimiser(updates, f):
    points = updates[:, :5].double().numpy()
    best = minimize(
        lambda z: np.linalg.norm(points - z, axis=1).sum(), points.mean(axis=0), tol=1e-10
    )
    assert_close(build("geometric-median")(updates[:, :5]).step, best.x, 1e-3)


def test_flames_cluster_is_hdbscans(updates, count, f):
    distances = torch.cdist(updates, updates).double().fill_diagonal_(0)
    distances = (distances + distances.T) / 2
    model = HDBSCAN(count // 2 + 1, 1, metric="precomputed", allow_single_cluster=True, copy=True)
    assert (
        majority_cluster(distances).tolist() == (model.fit_predict(distances.numpy()) == 0).tolist()
    )


def test_byzfl_attacks(updates, f):
    context = attacks.Context(torch.Generator(), torch.zeros(70))
    pairs = [
        # ByzFL adds the deviation, so its τ is our −z.
        (attacks.ATTACKS["alie"](z=1.5), byzfl.ALittleIsEnough(-1.5)),
        (attacks.ATTACKS["ipm"](factor=2), byzfl.InnerProductManipulation(2.0)),
        (attacks.ATTACKS["ipm"](factor=1), byzfl.SignFlipping()),
        (attacks.ATTACKS["mimic"](target=3), byzfl.Mimic(3)),
    ]
    for ours, theirs in pairs:
        assert_close(ours.collude(updates[:f], updates[f:], context), theirs(updates[f:].numpy()))
    assert_close(
        attacks.ATTACKS["infinity"]().corrupt(updates[0], context).isinf(),
        byzfl.Inf()(updates).isinf(),
    )
