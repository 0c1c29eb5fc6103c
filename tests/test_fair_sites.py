"""Sites that differ keep their weight, and one with a wrong file is told what is wrong."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import floa_app
from floa_app.data.borrowing import borrowed, contradicted
from floa_app.data.examples import TensorExamples

SIZES = {"ash": 900, "elm": 600, "fir": 300, "oak": 150, "yew": 150}


def patients(seed=0, classes=("well", "ill")):
    """Each site has an age band of its own."""
    rng, sites = np.random.default_rng(seed), np.repeat(list(SIZES), list(SIZES.values()))
    bands = np.unique(sites, return_inverse=True)[1]
    rows = pd.DataFrame({"site": sites, "age": 25 + 10 * bands + rng.uniform(0, 10, len(sites))})
    rows["pulse"], rows["sugar"] = rng.normal(70, 8, len(rows)), rng.normal(5, 1, len(rows))
    rows["weight"] = rng.normal(200, 15, len(rows))
    risk = (rows.age - 50) / 30 + (rows.pulse - 70) / 6 + rows.sugar - 5
    risk += rng.normal(0, 0.5, len(rows))
    return rows.assign(label=pd.qcut(risk, len(classes), labels=classes).astype(str)).round(2)


def trained(rows, **settings):
    rows.to_csv(path := Path("rows.csv"), index=False)
    names = {"dataset": path, "label": "label", "site_column": "site", "adapt": False}
    result = floa_app.run(**names, **settings, num_server_rounds=30, progress=False)
    return result, result.devices.set_index("name")


@pytest.fixture(autouse=True)
def _in_a_folder(floa):
    pass


@pytest.mark.parametrize("is_regression", [False, True])
def test_sites_with_populations_of_their_own_get_the_weight_of_their_size(is_regression):
    rows = patients()
    if is_regression:
        offsets = rows.site.map(dict(zip(SIZES, [0, 9, -9, 5, -5], strict=True)))
        rows["label"] = rows.pulse + 4 * rows.sugar + offsets
    _, devices = trained(rows)
    assert set(devices.finding) == {"ok"} and not devices.why.str.contains(";").any()
    due = pd.Series(SIZES) / sum(SIZES.values())
    assert (devices.weight / due).between(0.85, 1.15).all()


@pytest.mark.parametrize("site", ["elm", "yew"])
def test_a_file_with_inverted_labels_is_named_and_does_no_harm(site):
    rows, new = patients(), patients(1)
    is_bad = rows.site == site
    wrong = rows.label.mask(is_bad, rows.label.map({"well": "ill", "ill": "well"}))
    result, devices = trained(rows.assign(label=wrong))
    assert list(devices.index[devices.finding == "suspect"]) == [site]
    assert "since round 1; the labels 'ill' and 'well' look swapped" in devices.why[site]
    new = new[new.site != site]
    ours, without = (
        roc_auc_score(new.label == "ill", own.predict(new, probabilities=True)["ill"])
        for own in (result, trained(rows[~is_bad])[0])
    )
    assert ours > without - 0.01


def test_of_many_classes_those_that_are_confused_are_named():
    rng = np.random.default_rng(0)
    kinds = rng.integers(4, size=2000)
    rows = pd.DataFrame(3 * np.eye(4)[kinds] + rng.normal(size=(2000, 4)), columns=list("abcd"))
    rows["site"] = rng.choice(list(SIZES), 2000)
    kinds = np.where(rows.site == "fir", np.array([0, 2, 1, 3])[kinds], kinds)
    _, devices = trained(rows.assign(label=np.array(["ant", "bee", "cow", "doe"])[kinds]))
    assert list(devices.index[devices.finding == "suspect"]) == ["fir"]
    clue = devices.why["fir"].split("; it seems to label ")[1]
    assert set(clue.split(" and ")) == {"'bee' as 'cow'", "'cow' as 'bee'"}


def test_swapped_columns_are_named_at_their_site_alone():
    rows = patients()
    at = rows.site == "fir"
    rows.loc[at, ["sugar", "weight"]] = rows.loc[at, ["weight", "sugar"]].to_numpy()
    _, devices = trained(rows, survey=False)  # which would hold it back before the audit sees it
    clue = devices.why["fir"].split("its values seem far from the others' in ")[1]
    assert set(clue.split(" and ")) == {"'sugar'", "'weight'"}
    assert not devices.why.drop("fir").str.contains("far from the others").any()


def sites_of(count, is_regression=False, seed=0):
    draws = torch.Generator().manual_seed(seed)
    inputs, owners = torch.randn(200 * count, 3, generator=draws), np.arange(200 * count) % count
    values = inputs.sum(dim=1) + torch.randn(len(inputs), generator=draws)
    return inputs, values[:, None] if is_regression else (values > 0).long(), owners


@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize(("count", "bad"), [(3, []), (3, [1]), (5, []), (5, [4]), (5, [0, 3])])
def test_a_minority_of_inverted_sites_is_contradicted(count, bad, is_regression):
    inputs, targets, owners = sites_of(count, is_regression)
    targets[np.isin(owners, bad)] *= -1
    targets[np.isin(owners, bad)] += 1
    assert sorted(contradicted(inputs, targets, owners)) == bad


def test_an_offset_is_no_contradiction():
    inputs, targets, owners = sites_of(4, is_regression=True)
    assert contradicted(inputs, targets + 20 * torch.tensor(owners == 2)[:, None], owners) == []


def test_a_contradicted_site_lends_only_a_class_that_no_other_has():
    inputs, targets, owners = sites_of(5)
    targets[owners == 2] = 1 - targets[owners == 2]
    targets[np.flatnonzero(owners == 2)[:6]] = 2
    devices, labels = [np.flatnonzero(owners == k) for k in range(5)], targets.numpy()
    root = borrowed(devices, labels, TensorExamples(inputs, targets), 86, np.random.default_rng(0))
    counts = pd.crosstab(owners[root], labels[root]).to_numpy().tolist()
    assert counts == [[10, 10, 0], [10, 10, 0], [0, 0, 6], [10, 10, 0], [10, 10, 0]]


@pytest.mark.parametrize(("quorum", "skipped"), [(1, 0), (2, 2)])
def test_no_round_is_left_to_one_site_while_the_quorum_asks_for_more(floa, quorum, skipped):
    settings = "strategy=fl-oa-cone attack=gaussian attack-fraction=0.67 num-devices=3"
    run = floa(*settings.split(), "fraction-train=1", "num-server-rounds=2", f"quorum={quorum}")
    assert run.summary["skipped-rounds"] == skipped
    assert ("only one update was trusted" in run.output) == bool(skipped)
