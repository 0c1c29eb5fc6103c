"""Defaults that follow the data, and settings that are used as they were given."""

import stat
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import PROJECT, Finished
from helpers import command
from records import CLINICS, patients, saved
from sklearn.metrics import f1_score

import floa_app
from floa_app.data.named import IMAGE_SETS
from floa_app.runs.display import Display
from floa_app.settings.benchmarks import IMAGE_BENCHMARKS
from floa_app.settings.model import flower_defaults, from_run_config, validate
from floa_app.simulation.starting import prepare
from floa_app.sweeps.cells import reported_cells
from floa_app.sweeps.identity import Keys, _left_open
from floa_app.sweeps.plan import read_plan, with_arguments

BENCHMARK, OWN, SITES = (
    ("sign-flip", "fl-oa", 0.5),
    ("none", "fl-oa-cone", 0.5),
    ("none", "fl-oa-cone", 1),
)
BY_SITE = "dataset=t.csv", "label=label", "site-column=clinic", "root-size=30"
OF_DEFAULTS = "cone-people", "speakers", "survival"  # the sweeps that measure those defaults


def chosen(settings):
    return settings.threat.attack, settings.defence.strategy, settings.run.fraction_train


def stored(folder):
    return tomllib.loads((folder / "settings.toml").read_text())


@pytest.fixture
def table(floa):
    return saved(patients(), Path("t.csv"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, BENCHMARK),
        ({"dataset": "CIFAR-10"}, BENCHMARK),
        ({"dataset": "mine.csv"}, OWN),
        ({"dataset": "someone/pictures"}, OWN),
        ({"task": "mine:task"}, OWN),
        ({"dataset": "mine.csv", "fault": "unreliable-1"}, OWN),
        ({"sites": "hospitals"}, SITES),
        ({"dataset": "mine.csv", "site-column": "ward"}, SITES),
        ({"sites": "hospitals", "attack": "", "strategy": " ", "fraction-train": ""}, SITES),
        ({"sites": "hospitals", "attack-fraction": 0.5}, ("sign-flip", "fl-oa-cone", 1)),
        ({"sites": "hospitals", "attack-sites": "Elm"}, ("sign-flip", "fl-oa-cone", 1)),
        (
            {"sites": "h", "attack": "sign-flip", "strategy": "fl-oa", "fraction-train": 0.5},
            BENCHMARK,
        ),
    ],
)
def test_unset_settings_follow_the_data_and_given_ones_win(given, expected):
    assert chosen(validate(given)) == expected
    sent = flower_defaults() | given
    assert chosen(from_run_config(sent, given.keys())) == expected


def test_an_edited_default_of_the_flower_app_counts_as_given():
    edited = flower_defaults() | {"sites": "hospitals", "attack-fraction": 0.2}
    assert chosen(from_run_config(edited, ())) == ("sign-flip", "fl-oa-cone", 1)


def test_real_devices_with_own_data_all_take_part():
    assert chosen(validate({"dataset": "sample.csv"}, deployed=True)) == SITES
    assert chosen(validate({}, deployed=True)) == BENCHMARK


def test_the_benchmarks_of_images_are_those_that_can_be_read_by_name():
    assert set(IMAGE_BENCHMARKS) == set(IMAGE_SETS)


def test_own_sites_train_unattacked_under_the_cone_audit_and_resume_so(floa, table):
    run = floa(*BY_SITE)
    assert "your own data: attack=none strategy=fl-oa-cone fraction-train=1" in run.output
    assert chosen(validate(stored(run.folder) | {"dataset": "digits"})) == SITES
    again = command(
        "run", f"output-dir={run.folder}", "resume=true", "num-server-rounds=5", *BY_SITE
    )
    assert again.exit_code == 0, again.output
    lines = run.lines("audit")
    assert [line["device"] for line in lines] == list(range(len(CLINICS))) * 5
    assert all("finding" in line and not line["attacker"] for line in lines)


def test_python_has_the_commands_defaults(floa, table):
    settings = {"label": "label", "site_column": "clinic", "root_size": 30, "num_server_rounds": 3}
    result = floa_app.run(dataset=patients(), **settings, output_dir="frame", progress=False)
    assert torch.equal(Finished(0, "", result.folder).weights, floa(*BY_SITE).weights)


def test_a_run_resumes_with_what_it_stored_and_not_with_a_default(floa, table):
    run = floa(*BY_SITE, "strategy=median", "attack=gaussian", "fraction-train=0.7")
    sent = flower_defaults() | {"output-dir": str(run.folder), "resume": True}
    settings = prepare(from_run_config(sent, ["output-dir", "resume"]), Display()).settings
    assert (*chosen(settings), settings.run.num_server_rounds) == ("gaussian", "median", 0.7, 3)


@pytest.mark.parametrize(
    "file",
    [
        p
        for p in sorted((PROJECT / "benchmarks/sweeps").glob("*.toml"))
        if p.stem not in OF_DEFAULTS
    ],
    ids=lambda p: p.stem,
)
def test_no_published_sweep_depends_on_the_defaults_for_own_data(file):
    given = {"pretrained-cifar": ["dataset=mine"]}.get(file.stem, [])
    plan = with_arguments(read_plan(file), given)
    papers = dict(zip(("attack", "strategy", "fraction-train"), BENCHMARK, strict=True))
    pinned = replace(plan, settings=papers | plan.settings)
    found, expected = (
        [chosen(cell.settings) for cell in reported_cells(own, Keys(), {})]
        for own in (plan, pinned)
    )
    assert found == expected
    assert not any(_left_open(cell.settings) for cell in reported_cells(plan, Keys(), {}))


def test_a_given_alpha_reaches_the_trainer_and_the_used_one_is_stored(floa):
    settings = "strategy=fedavg", "attack=none", "trainer=fedspeed"
    unset, one = floa(*settings), floa(*settings, "alpha=1")
    assert (stored(unset.folder)["alpha"], stored(one.folder)["alpha"]) == (10, 1)
    assert torch.equal(unset.weights, floa(*settings, "trainer-options=alpha=10").weights)
    assert torch.equal(one.weights, floa(*settings, "trainer-options=alpha=1").weights)
    assert not torch.equal(one.weights, unset.weights)
    assert stored(floa().folder)["alpha"] == 1


def frauds(count, seed):
    rng = np.random.default_rng(seed)
    is_fraud = rng.random(count) < 0.1
    amounts = (rng.normal(size=count) + 1.5 * is_fraud).round(2)
    return pd.DataFrame({"Amount": amounts, "Label": np.where(is_fraud, "Fraud", "Legit")})


@pytest.mark.parametrize(("given", "positive"), [("", "Fraud"), ("legit", "Legit")])
def test_figures_speak_of_the_positive_class_and_name_it(floa, given, positive):
    saved(frauds(600, 0), Path("train.csv")), saved(frauds(400, 1), Path("test.csv"))
    data = "dataset=train.csv", "test-dataset=test.csv", "label=label", "num-devices=3"
    run = floa(*data, "strategy=fedavg", "num-server-rounds=20", f"positive-class={given}")
    command("predict", run.folder, "test.csv")
    found = pd.read_csv("predictions.csv")
    expected = f1_score(found.Label, found.prediction, pos_label=positive)
    assert 0 < expected == pytest.approx(run.summary["final"]["f1"])
    assert f"F1 {expected:.3f} for the class {positive}" in run.output
    assert run.summary["positive-class"] == stored(run.folder)["positive-class"] == positive
    command("report", run.folder)
    assert f"those of the class {positive}." in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(("labels", "given"), [((True, False), True), ((1, 0), 1), ((1.0, 0.0), 1)])
def test_the_positive_class_may_be_a_truth_value_or_a_number(labels, given):
    frame = frauds(300, 0)
    frame["Label"] = frame.Label.map(dict(zip(("Legit", "Fraud"), labels, strict=True)))
    settings = {"label": "Label", "num_devices": 2, "num_server_rounds": 3, "progress": False}
    result = floa_app.run(dataset=frame, positive_class=given, **settings)
    assert result.summary["final"]["f1"] > 0.9  # of nine rows in ten


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ((*BY_SITE, "positive-class=il"), "did you mean 'ill'"),
        (["positive-class=7"], "there are 10"),
    ],
)
def test_a_positive_class_that_cannot_be_is_refused(floa, table, settings, cause):
    run = floa(*settings)
    assert run.code == 2 and cause in run.output


def is_closed(folder):
    return not stat.S_IMODE(Path(folder).stat().st_mode) & 0o077


def test_only_its_owner_can_enter_a_folder_with_own_data(floa, sweep, table):
    Path("open").mkdir()
    Path("open").chmod(0o755)
    for folder in ("open", "runs/new"):
        command("run", *BY_SITE, "num-server-rounds=1", f"output-dir={folder}")
    swept = sweep('dataset = "t.csv"\nlabel = "label"\nnum-server-rounds = 1\nnum-devices = 2')
    assert swept.code == 0 and all(map(is_closed, ["open", "runs/new", swept.folder]))
