"""Data that belongs to sites, in runs, sweeps, reports and deployments."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from federation import play
from helpers import assert_close, command
from PIL import Image
from records import CLINICS, patients, saved

from floa_app.assembly.experiment import assemble
from floa_app.data.holdout import hold_out_within
from floa_app.settings.model import validate

CALM = ("attack=none", "root-size=30", "fraction-train=1", "strategy=fedavg")


def built(**settings):
    given = {"root_size": 30, **settings}
    return assemble(validate({k.replace("_", "-"): str(v) for k, v in given.items()}))


@pytest.fixture
def column(tmp_path):
    return f"dataset={saved(patients(), tmp_path / 'all.csv')}", "site-column=clinic"


@pytest.fixture
def files(tmp_path):
    for name, own in patients().groupby("Clinic"):
        saved(own.drop(columns="Clinic"), tmp_path / f"sites/{name}.csv")
    return tmp_path / "sites"


def test_each_device_has_its_own_sites_rows_and_the_site_is_no_input(tmp_path):
    frame = patients().assign(Age=np.arange(300) * 3.0 + np.resize([0, 1000, 2000], 300))
    experiment = built(dataset=saved(frame, tmp_path / "t.csv"), site_column="Clinic")
    data, split = experiment.data, experiment.split
    age, *others = data.preprocessing["features"]
    assert [own["name"] for own in others] == ["pressure", "smokes"]
    assert experiment.names == dict(enumerate(CLINICS))
    train, test = (
        (part.inputs[:, 0] * age["std"] + age["mean"]).round().numpy()
        for part in (data.train, data.test)
    )
    assert [set(train[rows] // 1000) for rows in split.devices] == [{0}, {1}, {2}]
    assert (test // 1000).tolist() == data.sites.of_test.tolist()
    assert np.bincount(data.sites.of_test).tolist() == [20, 20, 20]
    assert {*split.root} < {*np.concatenate(split.devices)}
    every = np.concatenate([test, *(train[rows] for rows in (split.validation, *split.devices))])
    assert sorted(every) == sorted(frame.Age)


@pytest.mark.parametrize("seed", range(10))
def test_no_site_gives_up_all_of_a_class_for_testing(seed):
    sites, labels = np.random.default_rng(seed).integers(6, size=(2, 80))
    held = hold_out_within(sites, labels)
    assert {*zip(sites[~held], labels[~held], strict=True)} == {*zip(sites, labels, strict=True)}
    assert 0 < held.sum() <= 16


def test_a_file_each_is_the_same_as_a_column_however_each_site_saves_it(floa, files, tmp_path):
    ordered = pd.concat([patients().query("Clinic == @name") for name in CLINICS])
    by_column = floa(f"dataset={saved(ordered, tmp_path / 'all.csv')}", "site-column=clinic", *CALM)
    own = pd.read_csv(files / "Zürich.csv")
    own.iloc[:, ::-1].to_csv(files / "Zürich.csv", sep=";", decimal=",", index=False)
    pd.read_csv(files / "Ward 2.csv").to_excel(files / "Ward 2.xlsx")
    (files / "Ward 2.csv").rename(files / "README.txt")
    run = floa(f"sites={files}", *CALM)
    assert torch.equal(run.weights, by_column.weights)
    assert pd.read_csv(run.folder / "devices.csv")["name"].tolist() == CLINICS
    assert "At Zürich, on" in run.output


def test_odd_sites_are_named_and_the_others_train(floa, files):
    test = f"test-dataset={saved(patients(seed=2), files.parent / 'test.csv')}"
    arguments = f"sites={files}", test, *CALM, "strategy=fl-oa-cone", "num-server-rounds=15"
    before, other = floa(*arguments), patients(60, seed=1).drop(columns="Clinic")
    saved(other[:3], files / "tiny.csv")
    saved(other[other.Label == "Ill"], files / "hospice.csv")
    saved(other.drop(columns="Age").assign(Notes="x"), files / "short.csv")
    run = floa(*arguments)
    said = " ".join(run.summary["warnings"])
    for words in ("to train on at tiny", "hospice (Ill)", "short.csv lacks 'age'", "has 'notes'"):
        assert words in said
    assert run.summary["final"]["auroc"] > before.summary["final"]["auroc"] - 0.02


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["site-column=clinik"], "did you mean 'clinic'"),
        (["attack=label-flip", "attack-sites=zurich"], "did you mean 'zürich'"),
        (["test-sites=ward 2,ward 10,zürich"], "no site is left to train"),
        (["root-size=239", "validation-fraction=0"], "can spare only 237"),
        (["root=partition"], "not partitioned"),
        (["dataset=digits"], "site-column is for tables"),
        (["sites=."], "not both"),
        (["site-column=", "test-sites=a"], "needs sites"),
        (["root-dataset=absent.csv"], "does not exist"),
        (["strategy=bulyan", "assumed-attackers=1"], "cannot take this run's rounds"),
    ],
)
def test_bad_settings_name_their_cause(floa, column, arguments, cause):
    run = floa(*column, *CALM, *arguments)
    assert (run.code, cause in run.output) == (2, True), run.output


def test_a_row_without_a_site_and_a_site_without_labels_are_named(floa, files, tmp_path):
    frame = patients()
    frame.loc[7, "Clinic"] = ""
    run = floa(f"dataset={saved(frame, tmp_path / 't.csv')}", "site-column=clinic")
    assert "row 9, column 'clinic': '' names no site" in run.output
    saved(frame.drop(columns="Label"), files / "new.csv")
    assert "new.csv: set label" in floa(f"sites={files}").output


def test_named_sites_attack_and_test_sites_never_train(floa, column):
    run = floa(*column, *CALM, "attack=sign-flip", "attack-sites=ZÜRICH", "test-sites=ward 2")
    devices = pd.read_csv(run.folder / "devices.csv")
    assert devices[["name", "attacker"]].values.tolist() == [["Ward 10", False], ["Zürich", True]]
    *training, tested = run.summary["sites"]
    assert [own["test-examples"] for own in training] == [0, 0]
    assert (tested["name"], tested["train-examples"], tested["test-examples"]) == ("Ward 2", 0, 100)
    assert tested["auroc"] == run.summary["final"]["auroc"]


@pytest.mark.parametrize("site", CLINICS)
def test_the_site_that_swaps_its_two_labels_is_the_only_suspect(floa, column, site):
    attack = "attack=label-flip", f"attack-sites={site}", "num-server-rounds=20"
    run = floa(*column, *CALM, "strategy=fl-oa-cone", *attack)
    devices = pd.read_csv(run.folder / "devices.csv")
    assert devices[devices.finding == "suspect"].name.tolist() == [site]


@pytest.mark.parametrize("sites", [{"site_column": "clinic"}, {"ignore_columns": "clinic"}])
def test_the_auditors_own_data_is_its_alone_and_shapes_no_preprocessing(tmp_path, sites):
    root = saved(patients(25, seed=1).drop(columns="Clinic").assign(Age=500), tmp_path / "r.csv")
    given = {"dataset": saved(patients(), tmp_path / "t.csv"), **sites}
    experiment = built(**given, root_dataset=root)
    data, split = experiment.data, experiment.split
    assert data.preprocessing == built(**given).data.preprocessing
    is_old = data.train.inputs[:, 0] > 20
    assert split.root.tolist() == is_old.nonzero().flatten().tolist()
    assert sorted(np.concatenate([split.validation, *split.devices])) == [*range(len(is_old) - 25)]


def test_arrays_as_the_root_of_images(tmp_path):
    np.savez(path := tmp_path / "r.npz", inputs=np.full((5, 1, 8, 8), 9.0), targets=np.arange(5))
    experiment = built(root_dataset=path)
    rows = torch.tensor([experiment.split.root[0], 0, experiment.split.root[4]])
    found = experiment.data.train.inputs_at(rows)
    assert (found[[0, 2]] == 9).all()
    assert_close(found[1], built().data.sample(1)[0][0])


def test_sites_with_arrays(floa, tmp_path):
    rng = np.random.default_rng(0)
    (folder := tmp_path / "people").mkdir()
    for name in ("01", "02", "10"):
        inputs = rng.normal(size=(100, 2, 3))
        np.savez(folder / name, inputs=inputs, targets=(inputs[:, 0, 0] > 0).astype("u1"))
    run = floa(f"sites={folder}", *CALM, "test-sites=2", "num-server-rounds=20")
    assert [own["name"] for own in run.summary["sites"]] == ["01", "10", "02"]
    assert run.summary["final"]["accuracy"] > 90
    np.savez(folder / "11", inputs=np.zeros((4, 6)), targets=np.zeros(4, int))
    assert "11.npz: its inputs are fractions of shape (n, 6)" in floa(f"sites={folder}").output
    np.savez(folder / "11", inputs=np.full((4, 2, 3), np.nan), targets=np.zeros(4, int))
    assert "11.npz: inputs[0] holds NaN" in floa(f"sites={folder}").output


def test_sites_with_images_share_their_classes(tmp_path):
    shades = {"a/dark": 0, "a/light": 200, "b/Light": 210, "c/train/dark": 5, "c/test/dark": 9}
    for place, shade in shades.items():
        (tmp_path / place).mkdir(parents=True)
        for k in range(4):
            Image.new("L", (4, 4), shade).save(tmp_path / place / f"{k}.png")
    experiment = built(sites=tmp_path, root_size=1)
    data = experiment.data
    assert data.classes == ("dark", "light")
    seen = zip(data.sites.of_train, data.train.inputs[:, 0, 0, 0], data.train.targets, strict=True)
    assert {tuple(map(int, own)) for own in seen} == {
        (0, 0, 0),
        (0, 200, 1),
        (1, 210, 1),
        (2, 5, 0),
    }
    assert (data.test.inputs.unique().tolist(), data.sites.of_test.tolist()) == ([9], [2] * 4)


def test_no_site_attacks_unasked_and_all_train_also_after_resuming(floa, column):
    run = floa(*column, "root-size=30")
    command("run", f"output-dir={run.folder}", "resume=true", "num-server-rounds=4")
    devices = pd.read_csv(run.folder / "devices.csv")
    assert (devices.attacker.tolist(), devices.rounds.tolist()) == ([False] * 3, [4] * 3)
    assert run.summary["warnings"] == []


def test_a_sweep_takes_sites_and_runs_again_when_one_changes(sweep, files):
    text = f'sites = "{files}"\n'
    text += 'ignore-columns = ["age"]\nroot-size = 30\nnum-server-rounds = 2\n[grid]\nseed = [0]'
    first = sweep(text)
    assert (first.code, len(first.ran)) == (0, 1)
    assert first.ran[0].settings.as_config()["attack"] == "none"
    assert sweep(text).ran == []
    file = files / "Zürich.csv"
    file.write_text(file.read_text().replace("Ill", "Fit", 1))
    assert len(sweep(text).ran) == 1


def test_comparing_shows_that_a_site_with_one_class_needs_the_others(floa, files):
    other = patients(100, seed=1).drop(columns="Clinic")
    saved(other[other.Label == "Ill"], files / "hospice/train.csv")
    saved(other, files / "hospice/test.csv")
    saved(patients(50, seed=2).drop(columns="Clinic"), files / "test-a/test.csv")
    done = command("compare", f"sites={files}", *CALM, "num-server-rounds=20", "output-dir=r")
    assert done.exit_code == 0, done.output
    rows = {own["name"]: own for own in json.loads(Path("r/comparison.json").read_text())["sites"]}
    summary = json.loads(Path("r/summary.json").read_text())
    assert rows["all sites"]["federated"] == summary["shared"]
    assert rows["all sites"]["adapted"].items() <= summary["final"].items()
    hospice = {way: rows["hospice"][way]["accuracy"] for way in ("alone", "federated", "pooled")}
    assert hospice["alone"] == pytest.approx(100 * (other.Label == "Ill").mean(), abs=5)
    assert min(hospice["federated"], hospice["pooled"]) > 75
    assert "alone" not in rows["test-a"]
    assert command("compare", "r").output in done.output.replace(str(Path.cwd()) + "/", "")

    assert command("report", "r").exit_code == 0
    table = pd.read_csv("r/report/comparison-accuracy.csv", index_col=0)
    assert float(table.loc["hospice", "pooled"]) == pytest.approx(hospice["pooled"])
    assert "needs a simulation with sites" in command("compare", "dataset=digits").output


def test_a_deployment_has_a_party_for_each_site_and_its_server_predicts(floa, make_link, tmp_path):
    frame = patients().replace({"Ward 2": "Server", "Ward 10": "東京"})
    data = saved(frame, tmp_path / "all.csv")
    settings = f"dataset={data}", "site-column=clinic", *CALM, "num-server-rounds=2"
    settings += ("private=false",)
    assert command("deploy", "init", "f", *settings, "--split-data").exit_code == 0
    folders = ["auditor-0", "device-0", "device-2", "server", "zurich"]
    assert sorted(path.name for path in Path("f").iterdir()) == folders
    assert "has no model yet" in command("predict", "f/server", data).output
    run = play(make_link, "f")
    assert pd.read_csv(run.folder / "devices.csv")["name"].tolist() == ["Server", "Zürich", "東京"]
    assert_close(run.summary["final"]["auroc"], run.lines("metrics")[-1]["auroc"])
    assert command("predict", "f/server", data).exit_code == 0
    assert len(pd.read_csv("predictions.csv")) == 300
