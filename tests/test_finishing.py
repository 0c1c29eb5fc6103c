"""What validation rows decide: the best round, the calibration, the threshold and sites' models."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import assert_close, command, normal
from records import patients, saved
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, r2_score
from torch.nn.functional import mse_loss

import floa_app
from floa_app.finishing.boosting import boosted
from floa_app.finishing.calibration import Calibration, threshold_for
from floa_app.training.scores import class_scores

OVERFITS = "model=mlp", "learning-rate=0.2", "local-steps=30", "strategy=fedavg", "adapt=false"


def noisy(count=400):
    """One column says something, and thirty are there to be learnt by heart."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(count, 31))).add_prefix("x")
    label = frame.x0 + rng.normal(size=count) > 0
    return frame.assign(site=np.resize(list("abc"), count), label=label)


def offsets(count=900, seed=0):
    """Sites a and b follow one law. Site c has another slope, and an offset."""
    rng, site = np.random.default_rng(seed), np.resize(list("aabbc"), count)
    x, z = rng.normal(size=(2, count))
    label = np.where(site == "c", 6 - x, x) + z + 0.3 * rng.normal(size=count)
    return pd.DataFrame({"site": site, "x": x, "z": z, "label": label})


def frauds(count, seed=0):
    rng = np.random.default_rng(seed)
    amount = rng.normal(size=count)
    is_fraud = rng.random(count) < 1 / (1 + np.exp(4.5 - 1.5 * amount))
    site = np.resize(list("abc"), count)
    return pd.DataFrame(
        {"site": site, "amount": amount, "label": np.where(is_fraud, "bad", "fine")}
    )


def on(frame, test=None):
    files = [f"dataset={saved(frame, Path('t.csv'))}", "site-column=site"]
    return files + ([] if test is None else [f"test-dataset={saved(test, Path('new.csv'))}"])


def predicted(run, *more, file="new.csv"):
    done = command("predict", run.folder, file, *more)
    assert done.exit_code == 0, done.output
    return pd.read_csv("predictions.csv")


def test_an_overfitted_run_saves_the_round_with_the_lowest_validation_loss(floa):
    settings = *on(noisy()), *OVERFITS, "calibrate=false", "validation-fraction=0.3"
    run = floa(*settings, "num-server-rounds=25")
    lines = run.lines("metrics")
    best = min(lines, key=lambda line: line["validation-loss"])
    assert run.summary["best-round"] == best["round"] < 15
    assert (
        run.summary["final"]["loss"] == pytest.approx(best["loss"])
        and best["loss"] < lines[-1]["loss"]
    )
    assert f"is the model of round {best['round']}," in command("verify", run.folder).output

    begun = floa(*settings, "num-server-rounds=20")
    command("run", f"output-dir={begun.folder}", "resume=true", "num-server-rounds=25")
    assert torch.equal(begun.weights, run.weights)
    last = floa(*settings, "num-server-rounds=25", "keep-best=false")
    assert last.summary["final"]["loss"] == pytest.approx(lines[-1]["loss"])
    shutil.copy(last.folder / "model.safetensors", run.folder)
    assert command("verify", run.folder).exit_code == 1


def test_a_site_with_wrong_labels_cannot_choose_an_early_model_or_bend_the_calibration(floa):
    frame = patients(1500).rename(columns={"Clinic": "site"})
    flipped = "attack=label-flip", "attack-sites=zürich", "strategy=oracle", "adapt=false"
    summary = floa(*on(frame), *flipped, "num-server-rounds=30").summary
    assert summary["best-round"] > 10
    assert summary["final"]["calibration-error"] < 0.08 and summary["final"]["loss"] < 0.3


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_and_calibration_error_are_scikit_learns(seed):
    outputs, targets = normal(500, 2, seed=seed).round(decimals=1), (normal(500, seed=9) > 1).long()
    found, chances = class_scores(outputs, targets, 2), outputs.double().softmax(1)[:, 1].numpy()
    assert found["average-precision"] == pytest.approx(average_precision_score(targets, chances))
    chances = (outputs := normal(500, 2, seed=seed)).double().softmax(1)[:, 1].numpy()
    true, said = calibration_curve(targets, chances, n_bins=10)
    counts = np.histogram(chances, 10, (0, 1))[0]
    expected = np.average(np.abs(true - said), weights=counts[counts > 0])
    assert class_scores(outputs, targets, 2)["calibration-error"] == pytest.approx(expected)


def test_calibration_is_platts_and_leaves_a_calibrated_model_alone():
    logit = 2 * normal(4000)
    targets = torch.bernoulli(logit.sigmoid(), generator=torch.Generator().manual_seed(1)).long()
    right, wrong = (torch.stack([0 * own, own], dim=1) for own in (logit, 3 * logit - 2))
    assert Calibration.fitted(right, targets) == Calibration()
    peer = LogisticRegression(C=1e9).fit(wrong[:, 1:], targets).predict_proba(wrong[:, 1:])
    assert_close(Calibration.fitted(wrong, targets)(wrong).softmax(1), peer, 5e-3)


def test_the_threshold_has_nearly_the_best_f1_and_is_a_half_for_a_common_class():
    rng = np.random.default_rng(0)
    chances = 1 / (1 + np.exp(4.5 - 1.5 * rng.normal(size=100_000)))
    truth = rng.random(len(chances)) < chances
    best = max(f1_score(truth, chances > own) for own in np.arange(0.05, 0.6, 0.05))
    assert f1_score(truth, chances > threshold_for(chances)) > best - 0.005
    assert threshold_for(rng.random(100)) == 0.5
    assert threshold_for(np.full(5, 1e-6)) == 0.5  # a small site's rows, all negative by chance


def test_the_threshold_is_saved_used_everywhere_and_can_be_changed(floa):
    new = frauds(3000, seed=1)
    run = floa(*on(frauds(4000), new), "model=linear", "num-server-rounds=25")
    threshold, final, found = run.summary["threshold"], run.summary["final"], predicted(run)
    chances = found["probability bad"]
    assert 0.05 < threshold < 0.3 and ((chances > threshold) == (found.prediction == "bad")).all()
    assert final["f1"] == pytest.approx(f1_score(new.label, found.prediction, pos_label="bad"))
    assert final["average-precision"] == pytest.approx(
        average_precision_score(new.label == "bad", chances)
    )
    assert ((chances > 0.02) == (predicted(run, "--threshold=0.02").prediction == "bad")).all()
    assert (
        (chances > 0.6) == (floa_app.load(run.folder).predict(new, threshold=0.6) == "bad")
    ).all()
    assert "from 0 to 1" in command("predict", run.folder, "new.csv", "--threshold=20").output

    assert command("export", run.folder, "m.onnx").exit_code == 0
    model = onnxruntime.InferenceSession("m.onnx")
    assert list(model.run(["prediction"], {"amount": new.amount.values})[0]) == list(
        found.prediction
    )
    about = json.loads(model.get_modelmeta().custom_metadata_map["about.json"])
    assert (about["positive-class"], about["threshold"]) == ("bad", threshold)


def test_both_exports_of_a_calibrated_tabular_model_give_predicts_probabilities(floa):
    frame = patients(3000).rename(columns={"Clinic": "site"})
    frame.loc[::7, "Age"] = np.nan
    run = floa(*on(frame, frame[:50]), "num-server-rounds=2", "adapt=false")  # too timid so far
    assert run.summary["final"]["loss"] < 0.8 * run.lines("metrics")[-1]["loss"]
    wanted, new = predicted(run)["probability Ill"], frame[:50]
    for name in ("m.onnx", "m.pt2"):
        assert command("export", run.folder, name).exit_code == 0
    columns = {
        "Age": new.Age.values,
        "Pressure": new.Pressure.values,
        "Smokes": new.Smokes.to_numpy(object),
    }
    assert_close(
        onnxruntime.InferenceSession("m.onnx").run(["probabilities"], columns)[0][:, 1],
        wanted.values.copy(),
    )
    raw = torch.tensor(np.c_[new.Age, new.Pressure, new.Smokes == "Never"])
    assert_close(
        torch.export.load("m.pt2").module()(raw).detach().softmax(1)[:, 1], wanted.values.copy()
    )


def test_boosting_ends_at_the_least_squares_fit():
    inputs = normal(400, 5) + 2
    targets = inputs @ normal(5, 1, seed=1) + 3 + normal(400, 1, seed=2)
    steps = boosted(inputs, 0 * targets, targets, mse_loss, [2, 1, 2])
    weight, bias = [next(steps) for _ in range(100)][-1]
    peer = LinearRegression().fit(inputs, targets)
    assert_close(torch.cat([weight[0], bias]), [*peer.coef_[0], *peer.intercept_], 1e-2)


@pytest.mark.parametrize("model", ["linear", "tabular", "mlp"])
def test_a_site_with_a_law_of_its_own_gets_its_own_model_wherever_it_is_named(floa, model):
    new = offsets(500, seed=1)
    run = floa(*on(offsets(), new), f"model={model}", "strategy=fedavg", "num-server-rounds=30")
    summary, at_c = run.summary, (new.site == "c").to_numpy()
    assert summary["sites"][2]["model"] != "shared" and summary["sites"][2]["r2"] > 0.85
    own = predicted(run).prediction
    assert r2_score(new.label, own) == pytest.approx(summary["final"]["r2"])
    nameless = saved(new.drop(columns="site"), Path("nameless.csv"))
    shared = predicted(run, file=nameless).prediction
    assert r2_score(new.label, shared) == pytest.approx(summary["shared"]["r2"], abs=1e-6)
    assert summary["shared"]["r2"] < 0.5
    as_c = predicted(run, "--site=C", file=nameless).prediction
    assert as_c[at_c].tolist() == pytest.approx(own[at_c].tolist(), abs=1e-4)
    assert floa_app.load(run.folder).predict(new).tolist() == pytest.approx(own.tolist())
    assert command("export", run.folder, "c.pt2", "--site=c").exit_code == 0
    exported = torch.export.load("c.pt2").module()(torch.tensor(new[["x", "z"]].values))
    assert_close(exported.detach()[:, 0], as_c.tolist(), 1e-4)


def test_a_site_that_the_run_never_had_gets_the_shared_model_or_a_message(floa):
    new = offsets(20, seed=1)
    run = floa(*on(offsets(), new), "model=linear", "strategy=fedavg")
    shared = predicted(run, file=saved(new.drop(columns="site"), Path("nameless.csv"))).prediction
    done = command("predict", run.folder, saved(new.assign(site="d"), Path("d.csv")))
    assert "The rows of 'd' get the shared model" in done.output
    assert pd.read_csv("predictions.csv").prediction.equals(shared)
    assert "unknown site 'd'" in command("predict", run.folder, "d.csv", "--site=d").output


def test_what_was_fitted_for_another_model_is_refused(floa):
    run, other = (floa(*on(offsets(), offsets(9)), "strategy=fedavg", f"seed={k}") for k in (0, 1))
    shutil.copy(other.folder / "finish.safetensors", run.folder)
    assert "belongs to another model" in command("predict", run.folder, "new.csv").output


def test_odd_sites_train_keep_the_shared_model_and_spoil_no_other(floa):
    usual, new = frauds(3000), frauds(3000, seed=1)
    never = frauds(400, seed=2).query("label == 'fine'").assign(site="no positive")
    tiny = frauds(5, seed=3).assign(site="five rows")
    runs = [
        floa(*on(own, new), "num-server-rounds=25", "model=linear")
        for own in (usual, pd.concat([usual, never, tiny]))
    ]
    kinds = {site["name"]: site["model"] for site in runs[1].summary["sites"]}
    assert kinds["no positive"] == kinds["five rows"] == "shared"
    assert runs[1].summary["final"]["auroc"] == pytest.approx(
        runs[0].summary["final"]["auroc"], abs=0.01
    )


def test_validation_rows_without_a_positive_leave_the_probabilities_as_they_are():
    assert Calibration.fitted(normal(200, 2), torch.zeros(200, dtype=torch.long)) == Calibration()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("adapt=true validation-fraction=0", "adapt needs validation rows"),
        ("adapt=true site-column= ignore-columns=site", "adapt needs sites"),
        ("keep-best=true privacy-epsilon=8 root-dataset=t.csv", "outside privacy-epsilon"),
        ("learning-rate=1e4 strategy=fedavg num-server-rounds=9", "diverged"),
    ],
)
def test_what_cannot_work_names_its_cause(floa, settings, cause):
    run = floa(*on(offsets()), *settings.split())
    assert run.code and cause in run.output


def test_compare_has_rivals_and_tells_a_gain_from_noise(floa):
    frame, new = offsets(), offsets(500, seed=1)
    run = floa(*on(frame, new), "model=linear", "strategy=fedavg", "num-server-rounds=30")
    done = command("compare", run.folder)
    rows = {
        own["name"]: own
        for own in json.loads((run.folder / "comparison.json").read_text())["sites"]
    }
    here, there = (own[own.site == "c"] for own in (frame, new))
    peer = (
        LinearRegression().fit(here[["x", "z"]], here.label).score(there[["x", "z"]], there.label)
    )
    assert rows["c"]["linear-alone"]["r2"] == pytest.approx(peer, abs=2e-3)
    whole = rows["all sites"]
    assert whole["adapted"]["r2"] == run.summary["final"]["r2"] > 0.9 > whole["trees-pooled"]["r2"]
    low, high = whole["intervals"]["adapted"]
    assert low < whole["adapted"]["r2"] < high < low + 0.05
    assert "may be noise" in done.output and abs(whole["gain"]["value"]) < 0.01
    assert command("report", run.folder).exit_code == 0
    assert len(pd.read_csv(run.folder / "report/gains.csv")) == 4

    shared = floa(*on(frame, new), "model=linear", "strategy=fedavg", "adapt=false")
    assert "a loss" in command("compare", shared.folder).output
