"""Each round's figures in TensorBoard and MLflow, read back with their own readers."""

import pytest
from conftest import free_port
from helpers import command


def losses(run):
    return [(line["round"], pytest.approx(line["loss"])) for line in run.lines("metrics")]


def resumed(run):
    assert (
        command("run", f"output-dir={run.folder}", "resume=true", "num-server-rounds=5").exit_code
        == 0
    )
    return run


def test_tensorboard_has_each_round_once_after_a_resume(floa):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = resumed(floa("track=tensorboard"))
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [(own.step, own.value) for own in events.Scalars("loss")] == losses(run)
    assert events.Scalars("final-accuracy")[-1].value == pytest.approx(
        run.summary["final"]["accuracy"]
    )


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    from mlflow import MlflowClient

    return MlflowClient()


def test_mlflow_has_one_run_for_each_of_ours(floa, sweep, mlflow):
    run = resumed(floa("track=mlflow"))
    experiment = mlflow.get_experiment_by_name("floa").experiment_id
    (found,) = mlflow.search_runs([experiment])
    history = mlflow.get_metric_history(found.info.run_id, "loss")
    assert sorted((own.step, own.value) for own in history) == losses(run)
    assert (found.info.status, found.data.params["strategy"]) == ("FINISHED", "fl-oa")
    sweep('num-server-rounds = 1\ntrack = "mlflow"\n[grid]\nseed = [1, 2]')
    assert sorted(own.data.params["seed"] for own in mlflow.search_runs([experiment])) == [*"012"]


def test_a_tracker_that_is_down_costs_a_warning(floa, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    summary = floa("track=mlflow").summary
    assert summary["status"] == "finished" and "mlflow lacks figures" in summary["warnings"][0]
