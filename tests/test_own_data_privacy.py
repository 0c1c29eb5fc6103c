"""`privacy-epsilon` on a user's own data: secret noise, accounts that never go back, and limits."""

import json

import pytest
import torch
from conftest import Finished
from helpers import command
from records import patients, saved
from test_differential_privacy import independently
from test_resume import resume

from floa_app.assembly.experiment import assemble
from floa_app.runs.display import Display
from floa_app.runs.loop import Run
from floa_app.settings.reading import read_arguments
from floa_app.simulation.starting import prepare
from floa_app.simulation.workspace import Workspace, open_experiment
from floa_app.training.noisy import NoisyGradients
from floa_app.training.state import MemoryStore


@pytest.fixture
def own(floa, tmp_path):
    """Three clinics of 80 training rows, which take five steps in a round."""
    saved(patients(), tmp_path / "t.csv")
    saved(patients(60, seed=1), tmp_path / "root.csv")
    data = "dataset=t.csv site-column=clinic root-dataset=root.csv"
    return f"{data} privacy-epsilon=4 batch-size=20 strategy=fedavg".split()


def accounts(run):
    paths = sorted(run.folder.glob("privacy-accounts/*.json"))
    return [json.loads(path.read_text())["spent"] for path in paths]


def steps_paid(run):
    return [sum(own["steps"] for own in spent) for spent in accounts(run)]


def test_the_stored_settings_repeat_a_benchmark_but_not_a_run_on_own_data(floa, own):
    first = floa(*own)
    assert (first.weights - floa(str(first.folder / "settings.toml")).weights).abs().mean() > 1e-3
    first = floa("privacy-epsilon=4", "strategy=fedavg", "num-devices=2")
    assert torch.equal(first.weights, floa(str(first.folder / "settings.toml")).weights)
    assert "Outside ε: everything: a benchmark's noise comes from seed" in first.output


def test_the_samples_are_secret_too(own, tmp_path, monkeypatch):
    experiment, samples, read = assemble(read_arguments(own)), [], NoisyGradients._read
    monkeypatch.setattr(
        NoisyGradients,
        "_read",
        lambda self, examples, rows: samples.append(rows.tolist()) or read(self, examples, rows),
    )
    for name in "ab":
        devices = experiment.with_accounts(tmp_path / name).make_devices(MemoryStore())
        devices.train(1, experiment.initial_model, [0])
    assert len({tuple(rows) for rows in samples}) == len(samples) == 10


@pytest.mark.parametrize("strategy", ["fedavg", "fl-oa-cone"])
def test_the_root_is_never_borrowed(floa, own, strategy):
    run = floa(*own, "root-dataset=", f"strategy={strategy}")
    assert (run.code, "needs root-dataset" in run.output) == (2, True), run.output
    assert not list(run.folder.iterdir())


def test_the_run_names_what_epsilon_does_not_cover(floa, own):
    run = floa(*own)
    (line,) = [text for text in run.output.splitlines() if text.startswith("Outside ε")]
    for words in ("preprocessing", "classes", "sites", "how many examples", "test", "root data"):
        assert words in line
    assert ("borrowed" in line, "attackers" in line) == (False, False)
    assert "These figures are outside ε" in command("compare", run.folder).output


def test_rounds_that_are_played_again_get_new_noise_and_are_paid_again(floa, own, monkeypatch):
    def stop_in_round_5(self, line, *_):
        if line["round"] == 5:
            raise OSError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr("floa_app.runs.display.LogDisplay.advance", stop_in_round_5)
        run = floa(*own, "num-server-rounds=8", "checkpoint-every=2")
    fifth = run.lines("metrics")[4]["loss"]
    assert steps_paid(run) == [25] * 3
    again = resume(floa, run, "resume-from=4", "num-server-rounds=8")
    assert again.code == 0, again.output
    # Five rounds and three more use up what was planned for eight.
    assert [line["admitted"] for line in run.lines("metrics")] == [3] * 7 + [0]
    assert steps_paid(run) == [40] * 3
    expected = max(independently(own.values() for own in spent) for spent in accounts(run))
    assert run.summary["epsilon"] == pytest.approx(expected, rel=0.01)
    assert run.lines("metrics")[4]["loss"] != fifth


def test_a_run_that_was_stopped_in_its_last_round_can_still_finish(floa, own, monkeypatch):
    def stop_in_round_4(self, audit, line, model):
        if line["round"] == 4:
            raise OSError("stopped")
        record(self, audit, line, model)

    record = Run._record
    with monkeypatch.context() as patch:
        patch.setattr(Run, "_record", stop_in_round_4)
        run = floa(*own, "num-server-rounds=4")
    again = resume(floa, run, "num-server-rounds=4")
    assert "Resuming after round 3" in again.output
    assert (again.code, again.summary["skipped-rounds"], steps_paid(run)) == (0, 1, [20] * 3)


@pytest.mark.parametrize("more", ["num-server-rounds=4", "num-server-rounds=30", "resume-from=1"])
def test_a_spent_budget_refuses_more_rounds_and_leaves_the_run_as_it_is(floa, own, more):
    run = floa(*own, "checkpoint-every=1")
    before = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}
    again = resume(floa, run, more)
    assert (again.code, "privacy budget is spent" in again.output) == (2, True), again.output
    assert {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()} == before


def test_epsilon_counts_the_rounds_that_were_abandoned(floa, own):
    run = floa(*own, "checkpoint-every=1")
    epsilon = run.summary["epsilon"]
    again = resume(floa, run, "resume-from=1", "num-server-rounds=1")
    assert (again.summary["rounds"], again.summary["epsilon"]) == (1, epsilon)


def test_the_nodes_of_flowers_engine_use_the_runs_accounts(floa, own):
    run = prepare(read_arguments([*own, "output-dir=r"]), Display())
    with run.folder.opened(run.settings, run.experiment.data.description(), True):
        (workspace := Workspace(run.folder.state)).publish(run.settings, run.experiment)
    devices, model = open_experiment(workspace).make_devices(workspace.store()), run.model
    first, second = (devices.train(1, model, [2])[2].tensors["update"] for _ in range(2))
    assert not torch.allclose(first, second, atol=1e-3)
    assert steps_paid(Finished(0, "", run.folder.path)) == [10]


def test_a_benchmark_may_go_back_for_free_but_not_go_on(floa):
    settings = "privacy-epsilon=4 strategy=fedavg num-devices=2 fraction-train=1 checkpoint-every=1"
    run = floa(*settings.split())
    weights = run.weights
    assert torch.equal(resume(floa, run, "resume-from=1").weights, weights)
    assert "privacy budget is spent" in resume(floa, run, "num-server-rounds=6").output


def test_a_run_without_checkpoints_keeps_its_accounts(floa, own):
    run = floa(*own, "checkpoint-every=0")
    assert "privacy budget is spent" in resume(floa, run).output


def test_a_run_with_seeded_noise_on_own_data_goes_on_with_its_accounts(floa, own, monkeypatch):
    """As stored runs of format version 1 have: accounts in their state, and a borrowed root."""

    def stop_in_round_4(self, line, *_):
        if line["round"] == 4:
            raise OSError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr("floa_app.settings.model.Settings.has_own_data", False)
        patch.setattr("floa_app.runs.display.LogDisplay.advance", stop_in_round_4)
        rest = "attack=none fraction-train=1 num-server-rounds=8 checkpoint-every=1"
        run = floa(*own, "root-dataset=", "root-size=30", *rest.split())
    assert steps_paid(run) == []
    again = resume(floa, run, "resume-from=3", "num-server-rounds=8")
    assert [line["admitted"] for line in run.lines("metrics")] == [3] * 7 + [0]
    assert steps_paid(run) == [40] * 3
    assert "borrowed from the devices" in again.output
    assert "earlier rounds, whose noise came from seed" in again.output


def test_the_detector_learns_from_the_root_data_alone(floa, own, tmp_path, monkeypatch):
    seen, read = set(), NoisyGradients._read

    def noting(self, examples, rows):
        if self.job.state_key and not list(tmp_path.glob(".run*/run.json")):
            seen.update(len(examples.targets) - rows)
        return read(self, examples, rows)

    monkeypatch.setattr(NoisyGradients, "_read", noting)
    monkeypatch.setenv("FLOA_CACHE_DIR", str(tmp_path / "cache"))
    run = floa(*own, "strategy=deepsa")
    assert run.code == 0, run.output
    assert 30 < len(seen) <= max(seen) <= 60  # the root's rows are the last 60
    assert steps_paid(run) == [15] * 3


def test_a_study_keeps_no_account_and_so_may_not_spend(own):
    done = command("bound", *own, "num-server-rounds=2")
    assert (done.exit_code, "only a run keeps an account" in done.output) == (2, True), done.output
