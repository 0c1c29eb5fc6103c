"""`floa_app.sweep`. Functions inside a test stand for those of a notebook."""

import importlib
import json
from pathlib import Path

import pandas as pd
import pytest
from test_api import OWN_DATA, RELEASE, SMALL, patients

import floa_app
from floa_app import InputError
from strategies.rules import Verdict

pytestmark = pytest.mark.usefixtures("floa")


def swept(*grid, **settings):
    return floa_app.sweep(*grid, **SMALL | {"progress": False} | settings)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("floa_app.reports.writing.write_report", lambda *_: None)


def test_each_cell_is_the_run_with_its_settings():
    def first(updates):
        return updates[0]

    found = swept(strategy=[first, "median"], seed=range(2), attack_fraction=(0.2,))
    assert list(found.summary.columns[:4]) == ["strategy", "seed", "attack-fraction", "status"]
    assert (len(found.summary), len(found.history), len(found.devices)) == (4, 4 * 3, 4 * 6)
    alone = floa_app.run(strategy=first, seed=1, attack_fraction=0.2, progress=False, **SMALL)
    place = "strategy == 'first' and seed == 1 and `attack-fraction` == 0.2"
    assert found.summary.query(place)["final-loss"].item() == alone.summary["final"]["loss"]
    assert list(found.history.query(place)["loss"]) == list(alone.history["loss"])
    assert list(found.devices.query(place)["weight"]) == list(alone.devices["weight"])
    assert found.folder is None
    assert not list(Path().iterdir())


def test_axes_take_labels_variants_options_and_nameless_functions():
    rules = {"Mean": {"strategy": "fedavg"}, "Own": {"strategy": lambda u: u.mean(0)}}
    found = swept({"rule": rules}, attack=[lambda u: 2 * u, lambda u: -u], num_server_rounds=1)
    losses = found.summary.pivot(index="attack", columns="rule", values="final-loss")
    assert list(losses.index) == ["lambda", "lambda-2"]
    assert list(losses["Own"]) == pytest.approx(list(losses["Mean"]))
    assert losses["Own"].is_monotonic_increasing
    found = swept(
        strategy={"Best": "mine:Shortest"},
        strategy_options=[{"keep": 1}, {"keep": 3}],
        num_server_rounds=1,
    )
    assert list(found.summary["strategy"]) == ["Best", "Best"]
    assert found.history.set_index("strategy-options")["trusted"].to_dict() == {
        "keep=1": 1,
        "keep=3": 3,
    }


def test_a_file_gives_the_commands_cells_and_keywords_pick_from_its_axes(sweep, no_report):
    text = 'num-server-rounds = 2\n[grid]\nstrategy = ["fedavg", "median"]\nseed = [0, 1]\n'
    theirs = floa_app.load(sweep(text, "seed=1").folder).summary
    ours = floa_app.sweep("s.toml", seed=1, output_dir="ours", progress=False).summary
    assert len(ours) == 2
    for own, other in zip(ours["folder"], theirs["folder"], strict=True):
        saved = [(path / "model.safetensors").read_bytes() for path in (own, other)]
        assert (own.name, saved[0]) == (other.name, saved[1])


def test_finished_cells_are_kept_until_the_function_or_the_data_changes(no_report):
    def rule_that_keeps(count):
        def own(updates):
            return Verdict.of(updates.new_ones(len(updates)).cumsum(0) <= count)

        return own

    def cell(count, frame):
        settings = OWN_DATA | {"num_server_rounds": 1, "label": "y", "output_dir": "kept"}
        found = swept(**settings | {"strategy": [rule_that_keeps(count)], "dataset": frame})
        assert found.history["trusted"].item() == count
        return (found.summary["folder"].item() / "run.json").read_text()  # with a random id

    first = cell(1, patients())
    assert cell(1, patients()) == first
    assert len({first, cell(2, patients()), cell(1, patients()[:-1])}) == 3


def test_workers_give_the_same_figures_and_a_folder_gets_its_report(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    settings = {"strategy": [lambda updates: updates.median(0).values], "seed": [0]}
    kept = swept(**settings, workers=2, output_dir="kept")
    pd.testing.assert_series_equal(kept.history["loss"], swept(**settings).history["loss"])
    assert "lambda" in (kept.folder / "report.html").read_text()


def test_the_releases_sweep_opens():
    found = floa_app.load(RELEASE / "sweep")
    for row in found.summary.itertuples():
        assert row.accuracy == json.loads((row.folder / "summary.json").read_text())["accuracy"]
    assert set(found.devices["strategy"]) == {"fltrust", "median"}


def test_a_failed_cell_is_a_row_and_a_bug_or_bad_input_is_raised():
    found = swept(attack=["nan", "none"], attack_fraction=1).summary.set_index("attack")
    assert found["status"].to_dict() == {"nan": "failed", "none": "finished"}
    assert "every round was skipped" in found["error"]["nan"]
    with pytest.raises(ZeroDivisionError):
        swept(attack=[lambda update: 1 / 0])
    for settings, message in [
        ({"strategy": ["median", "medain"]}, "1 of 2 cells cannot run"),
        ({"stratgy": ["median"]}, "did you mean 'strategy'"),
        ({"seed": []}, "the axis seed is empty"),
        ({"seed": [1, 1]}, "has '1' twice"),
        ({"workers": 0}, "at least 1"),
    ]:
        with pytest.raises(InputError, match=message):
            swept(**settings)


def test_a_change_to_a_module_that_a_function_calls_runs_its_cell_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "own_centre.py").write_text("def of(rows): return rows.mean(0)")
    centre = importlib.import_module("own_centre")

    def folder():
        settings = {"num_server_rounds": 1, "output_dir": "grid", "progress": False}
        return floa_app.sweep(strategy=lambda rows: centre.of(rows), **settings).summary.folder[0]

    assert (first := folder()) == folder()
    file.write_text("def of(rows): return rows.median(0).values")
    assert folder() != first
