"""`floa_app.run`, `rounds` and `load`. Functions inside a test stand for those of a notebook."""

import copy
import doctest
import json
import logging
import os
import random
import re
import sys
import tempfile
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import PROJECT
from helpers import assert_close, command
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import floa_app
from attacks import Attack
from floa_app import InputError, RunError, Task
from strategies.rules import Rule, Verdict

SMALL = {"num_server_rounds": 3, "num_devices": 6, "fraction_train": 1, "hidden_size": 8}
OWN_DATA = {"attack": "none", "root_size": 20, "num_server_rounds": 12, "strategy": "fedavg"}
RELEASE = Path(__file__).parent / "release" / "v1"

pytestmark = pytest.mark.usefixtures("floa")


def run(**settings):
    return floa_app.run(**SMALL | {"progress": False} | settings)


def flat(result):
    state = result.model.state_dict()
    return torch.cat([state[name].flatten().float() for name in sorted(state)])


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def blobs(count=300):
    targets = np.arange(count) % 3
    return 5 * np.eye(3)[targets] + np.random.default_rng(0).normal(size=(count, 3)), targets


def patients(labels=("well", "ill", "unsure")):
    inputs, targets = blobs()
    frame = pd.DataFrame(inputs, columns=["a", "b", "c"], index=np.arange(300) * 2 + 7)
    return frame.assign(ward=["x", "y"] * 150, y=np.array(labels)[targets])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy": "fl-oa-cone", "attack": "alie", "trainer": "fedspeed", "seed": 4},
        {"task": "mine:blobs", "strategy": "mine:Shortest", "attack": "ipm"},
    ],
)
def test_python_and_the_command_save_the_same_bytes(floa, settings):
    theirs = floa(*words(SMALL | settings))
    kept = run(**settings, output_dir=Path("kept"))
    for name in ("model.safetensors", "audit.jsonl", "devices.csv"):
        assert (kept.folder / name).read_bytes() == (theirs.folder / name).read_bytes()
    assert kept.summary == json.loads((kept.folder / "summary.json").read_text())
    assert torch.equal(flat(run(**settings)), theirs.weights)


def test_a_frame_and_arrays_give_the_model_of_their_files(floa):
    frame, (inputs, targets) = patients().round(3), blobs()
    frame.to_csv("p.csv", index=False)
    np.savez("p.npz", inputs=inputs, targets=targets)
    theirs = floa("dataset=p.csv", "label=y", *words(SMALL | OWN_DATA))
    ours = run(dataset=frame, label="y", output_dir="kept", **OWN_DATA)
    saved = [own.folder / "model.safetensors" for own in (ours, theirs)]
    assert saved[0].read_bytes() == saved[1].read_bytes()
    assert torch.equal(
        flat(run(dataset=(frame.drop(columns="y"), frame.y), **OWN_DATA)), flat(ours)
    )
    wanted = floa("dataset=p.npz", *words(SMALL | OWN_DATA)).weights
    tensors = torch.tensor(inputs), torch.tensor(targets)
    for data in ((inputs, targets[:, None]), tensors, TensorDataset(*tensors)):
        assert torch.equal(flat(run(dataset=data, **OWN_DATA)), wanted)


def test_the_result_has_tables_of_the_rounds_and_the_devices():
    result = run(strategy="oracle")
    assert list(result.history["round"]) == [1, 2, 3]
    assert result.history["accuracy"].iloc[-1] == result.summary["final"]["accuracy"]
    assert result.devices.groupby("attacker")["weight"].sum().to_dict() == pytest.approx(
        {False: 1, True: 0}
    )
    assert result.folder is None
    assert "3 rounds" in repr(result)


@pytest.mark.parametrize(
    "labels", [("Well", "Ill", "Unsure"), (10, 2, 7), ("1", "2", "3"), (True, False, True)]
)
def test_predictions_are_the_callers_own_labels_under_its_index(labels):
    frame = patients(labels)
    result = run(dataset=frame, label="y", **OWN_DATA)
    said = result.predict(frame[["ward", "c", "b", "a"]])
    assert (said == frame.y).mean() > 0.95
    chances = result.predict(frame, probabilities=True)
    assert set(chances.columns) == set(labels)
    assert list(chances.idxmax(axis=1)) == list(said)


def test_predictions_are_those_of_the_command_and_of_the_opened_folder():
    frame = patients((10, 2, 7))
    result = run(dataset=frame, label="y", output_dir="kept", **OWN_DATA)
    frame.to_csv("new.csv", index=False)
    assert command("predict", "kept", "new.csv").exit_code == 0
    wanted = list(pd.read_csv("predictions.csv")["prediction"])
    opened = floa_app.load("kept")
    assert list(result.predict(frame)) == list(opened.predict(frame)) == wanted
    assert list(opened.predict("new.csv")) == list(opened.predict(frame.to_dict("list"))) == wanted
    assert opened.summary == result.summary
    assert opened.history.equals(result.history)


def test_arrays_regressions_and_empty_rows_get_a_prediction_each():
    inputs, targets = blobs()
    result = run(
        dataset=(inputs, targets), test_dataset=(inputs, targets), calibrate=False, **OWN_DATA
    )
    standardised = (inputs - inputs.mean(axis=0)) / inputs.std(axis=0)
    by_module = result.model(torch.tensor(standardised).float()).argmax(dim=1)
    assert result.predict(inputs).tolist() == by_module.tolist()
    names = np.array(["p", "q", "r"])[targets]
    assert (run(dataset=(inputs, names), **OWN_DATA).predict(inputs) == names).mean() > 0.95
    frame = patients().assign(y=lambda own: 1000 + 50 * own.a, z=lambda own: -own.b)
    result = run(dataset=frame, label=["y", "z"], **OWN_DATA)
    frame.iloc[1] = None
    said = result.predict(frame)
    assert (said["y"] - frame.y).abs().mean() < 0.3 * frame.y.std()
    assert list(said.columns) == ["y", "z"]
    assert list(said.index[said["y"].isna()]) == [frame.index[1]]
    with pytest.raises(InputError, match="no probabilities"):
        result.predict(frame, probabilities=True)
    with pytest.raises(InputError, match=r"<data>.*lacks.*'a'"):
        result.predict(frame.drop(columns="a"))


def test_sites_and_the_auditors_data_come_as_frames():
    frame = patients().astype({"a": object}).rename(columns={"b": 5})
    frame.iloc[3, 0] = "?"
    frame["band"] = pd.cut(frame.c, 3)
    sites = {"=North": frame[:120], "St. Mary": frame[120:240]}
    own = OWN_DATA | {"strategy": "fltrust", "num_devices": 2, "validation_fraction": 0}
    result = run(
        sites=sites, root_dataset=frame[240:270], test_dataset=frame[270:], label="y", **own
    )
    assert list(result.devices["name"]) == list(sites)
    assert [site["train-examples"] for site in result.summary["sites"]] == [120, 120]
    with pytest.raises(InputError, match="one that a file can have"):
        run(sites={"../x": frame}, label="y")


def test_a_dataset_a_module_and_a_task_are_trained_and_left_as_they_were():
    mine = import_module("mine")
    module = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    before, train, test = copy.deepcopy(module.state_dict()), mine.Noisy(300, 0), mine.Noisy(60, 1)
    result = run(dataset=train, test_dataset=test, model=module, **OWN_DATA)
    assert (result.predict(test) == test.targets.numpy()).mean() > 0.9
    assert torch.equal(flat(run(task=Task(module, train, test), **OWN_DATA)), flat(result))
    assert run(dataset=train, **OWN_DATA).summary["final"]["accuracy"] > 90
    assert module.training
    assert not result.model.training
    assert all(torch.equal(own, before[name]) for name, own in module.state_dict().items())


def test_a_folder_says_which_object_it_lacks_and_takes_it_again():
    def linear(input_shape, num_classes):
        return nn.Linear(input_shape[0], num_classes)

    inputs, targets = blobs()
    result = run(dataset=(inputs, targets), model=linear, output_dir="kept", **OWN_DATA)
    with pytest.raises(InputError, match=r"floa_app.load\(folder, model="):
        floa_app.load("kept").predict(inputs)
    assert torch.equal(flat(floa_app.load("kept", model=linear)), flat(result))
    assert command("report", "kept").exit_code == 0


def test_a_class_from_a_module_is_named_so_that_the_command_can_run_it_again(floa):
    result = run(
        strategy=import_module("mine").Shortest, strategy_options={"keep": 2}, output_dir="k"
    )
    assert torch.equal(floa("k/settings.toml").weights, flat(result))
    assert torch.equal(flat(floa_app.run("k/settings.toml", progress=False)), flat(result))


def median(updates):
    return updates.quantile(0.5, dim=0)


def test_each_form_of_a_rule_gives_what_its_named_twin_gives(floa):
    def trimmed(rows, f):
        return np.sort(rows.numpy(), axis=0)[f : len(rows) - f].mean(axis=0)

    def shortest(updates, context, keep=1):
        assert len(context.devices) == len(updates)
        lengths = updates.norm(dim=1)
        return Verdict.of(lengths <= lengths.sort().values[keep - 1])

    def at_the_auditor(updates, root):
        return root.update()

    twins = [
        ({"strategy": median}, {"strategy": "median"}),
        ({"strategy": "nnm+test_api:median"}, {"strategy": "nnm+median"}),
        ({"strategy": lambda *u: u[0].mean(0)}, {"strategy": "fedavg"}),
        ({"strategy": trimmed}, {"strategy": "trimmed-mean"}),
        ({"strategy": at_the_auditor}, {"strategy": "root-only"}),
    ]
    named = {"strategy": "mine:Shortest", "strategy_options": "keep=3"}
    twins += [
        ({"strategy": shortest, "strategy_options": {"keep": np.int64(3)}}, named),
        ({"strategy": partial(shortest, keep=3)}, named),
        ({"strategy": import_module("mine").Shortest(3)}, named),
    ]
    for own, twin in twins:
        found, wanted = (flat(run(**settings, attack_fraction=0.2)) for settings in (own, twin))
        assert_close(found, wanted, 1e-4)


def test_each_form_of_an_attack_gives_what_its_class_gives():
    class Twin(Attack):
        def __init__(self, how):
            self.how = how

        def poison(self, inputs, targets, context):
            return inputs, 9 - targets if self.how == "poison" else targets

        def corrupt(self, update, context):
            return -3 * update if self.how == "corrupt" else update

        def collude(self, own, honest, context):
            return -honest.mean(dim=0) if self.how == "collude" else own

    plain = {
        "poison": lambda inputs, targets: (inputs, 9 - targets),
        "corrupt": lambda u, scale=3: -scale * u,
        "collude": lambda honest: -honest.mean(dim=0),
    }
    found = [flat(run(attack=function, strategy="fedavg")) for function in plain.values()]
    for how, own in zip(plain, found, strict=True):
        assert_close(own, flat(run(attack=Twin(how), strategy="fedavg")), 1e-4)
    assert not any(
        torch.allclose(own, flat(run(attack="none", strategy="fedavg"))) for own in found
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"stratgy": "median"},
        {"strategy": "medain"},
        {"attack_fraction": "2"},
        {"strategy": "krum", "strategy_options": "f=5"},
        {"attack": "alie", "attack_options": "zz=1"},
        {"dataset": "absent.csv"},
    ],
)
def test_bad_settings_raise_the_commands_message(floa, settings):
    said = floa(*words(SMALL | settings))
    for start in (floa_app.run, floa_app.rounds):
        with pytest.raises(InputError) as raised:
            start(**SMALL | settings)
        assert (said.code, said.output) == (2, f"Error: {raised.value}\n")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": [1, 2]}, "expected a name, a path, a DataFrame"),
        ({"dataset": patients(), "label": "z"}, "<dataset>: unknown label column 'z'"),
        ({"dataset": (np.ones((9, 2)), np.ones(8))}, "9 inputs and 8 targets"),
        ({"dataset": (patients(), patients().y)}, "hold the targets' column 'y'"),
        ({"dataset": (np.full((9, 2), None), np.ones(9))}, "a dense array of numbers"),
        (
            {"dataset": (np.ones((9, 2), int), np.ones(9)), "standardise": False},
            "mlp takes no whole numbers",
        ),
        ({"strategy": 5}, "strategy: expected a name, a function"),
        ({"strategy": Attack()}, "strategy: expected a name, a function"),
        ({"strategy_options": {"x": torch.ones(2)}}, "functools.partial"),
        ({"strategy": lambda u: u, "engine": "flower"}, "put it in a module"),
        ({"resume": True}, "resume needs output-dir"),
    ],
)
def test_a_wrong_object_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        run(**settings)


def buggy(*_):
    return {}["the bug"]


class BuggyAudit(Rule):
    needs_root = True
    judge = buggy


class BuggyModel(nn.Linear):
    forward = buggy


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": lambda updates: buggy()},
        {"strategy": BuggyAudit},
        {"attack": lambda update: buggy()},
        {"attack": lambda honest: buggy()},
        {"attack": lambda inputs, targets: buggy()},
        {"model": lambda: buggy()},
        {"model": BuggyModel(64, 10)},
    ],
)
def test_an_error_in_the_users_code_is_raised_with_its_traceback(settings):
    with pytest.raises(KeyError, match="the bug") as raised:
        run(**settings)
    assert traceback.extract_tb(raised.tb)[-1].name == "buggy"


def test_a_refused_option_a_wrong_return_and_a_failed_run_have_their_own_errors():
    class Picky(Rule):
        def __init__(self, keep: int):
            raise ValueError("keep must be odd")

    with pytest.raises(InputError, match="keep must be odd"):
        run(strategy=Picky, strategy_options={"keep": 2})
    with pytest.raises(TypeError, match=r"must return the step.*returned shape \(6,\)"):
        run(strategy=lambda updates: updates.norm(dim=1))
    with pytest.raises(TypeError, match="returned a NoneType"):
        run(attack=lambda update: None)
    with pytest.raises(RunError, match="every round was skipped"):
        run(attack="nan", attack_fraction=1)


def test_the_command_shows_where_the_users_code_failed(floa):
    Path("broken.py").write_text("def rule(updates):\n    return updates.men()\n")
    done = floa("strategy=broken:rule")
    assert done.code == 1
    assert 'broken.py", line 2, in rule' in done.output
    assert "floa_app" not in done.output


def global_state():
    return {
        "draws": (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "process": (dict(os.environ), os.getcwd(), list(sys.path), sys.stdout),
        "figures": repr(dict.items(matplotlib.rcParams)),  # a plain look would choose a backend
        "files": (os.listdir(), os.listdir(tempfile.gettempdir())),
    }


def test_nothing_outside_a_call_changes_or_has_a_say(tmp_path_factory, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("scratch")))

    def noisy(updates):
        return updates.mean(0) + 0.01 * (torch.rand(1) + np.random.rand() + random.random())

    frame = patients()
    settings = SMALL | OWN_DATA | {"dataset": frame, "label": "y", "strategy": noisy}
    wanted = flat(run(**settings))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            torch.rand(1), np.random.rand(), random.random()
            before = global_state()
            result = run(**settings)
            result.predict(frame)
            for step in floa_app.rounds(**settings):
                assert global_state() | {"files": None} == before | {"files": None}
                last = step
            floa_app.sweep({"seed": [0]}, **settings, progress=False)
            assert global_state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(flat(result), wanted)
    assert torch.equal(flat(last), wanted)
    assert frame.equals(patients())
    assert capsys.readouterr() == ("", "")


def test_progress_names_no_folder_that_is_gone_and_warnings_come_without_it(capsys):
    unstable = {"dataset": blobs(), "root_size": 20, "strategy": "fedavg", "trainer": "fl-oa"}
    with pytest.warns(UserWarning, match="proximal term unstable"):
        run(**unstable, alpha=0.05, local_steps=1)
    run(**unstable, alpha=0.05, local_steps=1, progress=True)
    shown = capsys.readouterr().out
    assert "round 3/3" in shown
    assert "proximal term unstable" in shown
    assert tempfile.gettempdir() not in shown


def test_stepping_gives_each_rounds_model_and_a_run_that_is_left_can_resume():
    settings = SMALL | OWN_DATA | {"dataset": patients(), "label": "y", "num_server_rounds": 4}
    steps = list(floa_app.rounds(**settings))
    assert [step.number for step in steps] == [1, 2, 3, 4]
    assert list(steps[0].devices["weight"]) == pytest.approx([1 / 6] * 6)
    assert torch.equal(flat(steps[1]), flat(run(**settings | {"num_server_rounds": 2})))
    for step in floa_app.rounds(**settings, output_dir="kept", checkpoint_every=1):
        if step.number == 2:
            break
    assert floa_app.load("kept").summary["error"] == "the run was interrupted"
    assert torch.equal(flat(run(**settings, output_dir="kept", resume=True)), flat(steps[3]))


def test_the_releases_run_folders_open():
    folders = [path.parent for path in RELEASE.rglob("summary.json") if "cells" not in path.parts]
    assert folders
    for folder in folders:
        result = floa_app.load(folder)
        audit = pd.read_json(folder / "audit.jsonl", lines=True)
        assert len(result.history) == result.summary["rounds"]
        assert list(result.devices["rounds"]) == list(audit.groupby("device").size())
        if (file := folder / "model.safetensors").exists():
            assert torch.equal(flat(result), _flat_file(file))
    with pytest.raises(InputError, match="not the folder of a run, a sweep"):
        floa_app.load(".")


def _flat_file(file):
    return torch.cat([own.flatten().float() for _, own in sorted(load_file(file).items())])


def test_the_guide_runs_as_written():
    guide = (PROJECT / "docs" / "python.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", guide, re.S)), names := {"__name__": "guide"})
    assert names["result"].summary["rounds"] == 5
    assert names["step"].metrics["accuracy"] > 80
    assert list(names["grid"].summary["status"]) == ["finished"] * 4


@pytest.mark.parametrize("module", ["running", "sweeping"])
def test_the_docstrings_examples_hold(module):
    failed, tried = doctest.testmod(import_module(f"floa_app.api.{module}"))
    assert tried
    assert not failed
