"""`objective=survival`: Cox's loss, the C-index, risk scores and the audit."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, command
from records import saved

from floa_app.training.survival import cox_loss, survival_scores

SURVIVAL = "objective=survival", "label=days,died", "site-column=site"


def cohort(count=1200, seed=0):
    """The log hazard is dose − 0.5·fit, and the sites' baselines lie a hundredfold apart."""
    rng, site = np.random.default_rng(seed), np.arange(count) % 4
    dose, fit = rng.normal(size=(2, count))
    death, leaving = rng.exponential(np.exp(0.5 * fit - dose)), rng.exponential(2, count)
    days = (100 * np.minimum(death, leaving) * np.where(site, 1, 100)).round(1)
    return pd.DataFrame(
        {"site": site, "dose": dose, "fit": fit, "days": days, "died": 1 * (death < leaving)}
    )


def tied(seed, count=37):
    rng = np.random.default_rng(seed)
    targets = np.c_[rng.integers(6, size=count), rng.integers(2, size=count)]
    return torch.tensor(rng.integers(5, size=(count, 1)) / 2), torch.tensor(targets).double()


@pytest.mark.parametrize("seed", range(5))
def test_the_loss_is_breslows_partial_likelihood(seed):
    risks, targets = tied(seed)
    terms = [
        risks[targets[:, 0] >= time].exp().sum().log() - risk
        for risk, (time, event) in zip(risks[:, 0], targets, strict=True)
        if event
    ]
    assert_close(cox_loss(risks, targets), sum(terms) / len(risks))


@pytest.mark.parametrize("seed", range(10))
def test_the_c_index_counts_every_comparable_pair(seed):
    risks, targets = tied(seed, count=30 + seed)
    rows = torch.cat([risks, targets], dim=1).tolist()
    wins = [
        (risk > other) + (risk == other) / 2
        for (risk, time, event), (other, later, ended) in permutations(rows, 2)
        if event and (later > time or (later == time and not ended))
    ]
    assert survival_scores(risks, targets)["c-index"] == pytest.approx(np.mean(wins))


def test_without_an_event_there_is_no_c_index_and_no_loss():
    risks, targets = tied(0)
    targets[:, 1] = 0
    assert (survival_scores(risks, targets), cox_loss(risks, targets)) == ({"c-index": None}, 0)


def test_a_run_finds_the_hazard_ratios_and_predicts_and_exports_risks(floa):
    frame = cohort()
    run = floa(
        f"dataset={saved(frame, Path('t.csv'))}", *SURVIVAL, "num-server-rounds=60", "adapt=false"
    )
    assert all(site["c-index"] > 0.7 for site in run.summary["sites"])
    assert f"C-index {run.summary['final']['c-index']:.3f}" in run.output
    assert (
        command("predict", run.folder, saved(frame[["fit", "dose"]], Path("new.csv"))).exit_code
        == 0
    )
    risks = pd.read_csv("predictions.csv").prediction
    slopes = np.linalg.lstsq(np.c_[frame.dose, frame.fit, 1 + 0 * risks], risks)[0][:2]
    assert slopes == pytest.approx([1, -0.5], abs=0.12)
    assert command("export", run.folder, "m.pt2").exit_code == 0
    exported = torch.export.load("m.pt2").module()(torch.tensor(frame[["dose", "fit"]].values))
    assert_close(exported.detach()[:, 0], risks.tolist())
    assert "C-index" in command("compare", run.folder).output
    assert command("report", run.folder).exit_code == 0


@pytest.mark.parametrize("attack", ["label-flip", "sign-flip", "gaussian"])
def test_the_audit_names_the_one_bad_site(floa, attack):
    data = f"dataset={saved(cohort(), Path('t.csv'))}", *SURVIVAL, "num-server-rounds=20"
    run = floa(*data, f"attack={attack}", "attack-sites=2")
    assert (run.summary["attackers-suspected"], run.summary["honest-suspected"]) == (1, 0)


def test_events_may_be_written_as_words(floa):
    frame = cohort(300)
    spellings = frame.died, frame.died == 1, frame.died.map({1: " Yes", 0: "NO"}), 1.0 * frame.died
    runs = [
        floa(f"dataset={saved(frame.assign(died=own), Path('t.csv'))}", *SURVIVAL)
        for own in spellings
    ]
    assert all(torch.equal(own.weights, runs[0].weights) for own in runs)


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        ({"days": -3}, [], "is no time of 0 or more"),
        ({"days": None}, [], "is no label"),
        ({"died": 2}, [], "is no event flag"),
        ({}, ["label=died,days"], "name the time first"),
        ({}, ["label=days"], "two label columns"),
        ({}, ["dataset=digits", "site-column="], "survival needs a table"),
    ],
)
def test_bad_input_names_its_cause(floa, change, settings, cause):
    frame = cohort(200)
    for name, value in change.items():
        frame.loc[7, name] = value
    run = floa(f"dataset={saved(frame, Path('t.csv'))}", *SURVIVAL, *settings)
    assert run.code == 2 and cause in run.output, run.output
