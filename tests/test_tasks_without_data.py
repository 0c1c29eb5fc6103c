"""A task that brings a model and a loss, and takes its data from `dataset` or `sites`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from federation import configure, play
from helpers import assert_close, command
from records import patients, saved
from torch import nn
from torch.utils.data import TensorDataset

import floa_app
from floa_app import InputError, Task

SURVIVAL = """
import torch
from floa_app import Task

def hazard_loss(outputs, targets):
    assert set(targets[:, 1].tolist()) <= {0, 1} and targets[:, 0].min() >= 0
    return (outputs[:, 0].exp() * targets[:, 0] - outputs[:, 0] * targets[:, 1]).mean()

def task():
    metrics = lambda outputs, targets: {"events": targets[:, 1].sum()}
    model = lambda input_shape: torch.nn.Linear(input_shape[0], 1)
    return Task(model, loss=hazard_loss, metrics=metrics)
"""
BY_SITE = "task=own_survival:task", "dataset=t.csv", "label=time,event", "site-column=site"


def follow_ups(count=900):
    """The log of each person's hazard is their risk, and they are watched for two years."""
    rng = np.random.default_rng(0)
    risk = rng.normal(size=count).round(3)
    time = rng.exponential(np.exp(-risk)).round(4) + 1e-4
    columns = {"risk": risk, "time": time.clip(max=2), "event": (time < 2).astype(int)}
    return pd.DataFrame(columns).assign(site=np.resize(["a", "b", "c"], count))


@pytest.fixture
def survival(floa):
    Path("own_survival.py").write_text(SURVIVAL)
    return saved(follow_ups(), Path("t.csv"))


def test_a_time_with_an_event_flag_is_measured_by_its_loss_and_its_metrics(floa, survival):
    run = floa(*BY_SITE, f"test-dataset={survival}", "num-server-rounds=20")
    final, frame = run.summary["final"], follow_ups()
    assert final.keys() == {"loss", "events", "validation-loss", "validation-events"}
    assert final["events"] == frame.event.sum()
    assert f"loss {final['loss']:.4g}, events {final['events']:.4g}" in run.output
    assert [site["name"] for site in run.summary["sites"]] == ["a", "b", "c"]

    assert command("predict", run.folder, survival).exit_code == 0
    said = pd.read_csv("predictions.csv").prediction
    assert np.abs(said - frame.risk).mean() < 0.15
    assert final["loss"] == pytest.approx((np.exp(said) * frame.time - said * frame.event).mean())
    assert command("export", run.folder, "model.pt2").exit_code == 0
    exported = torch.export.load("model.pt2").module()(torch.tensor(frame[["risk"]].to_numpy()))
    assert_close(exported.detach(), said.to_numpy(copy=True)[:, None])
    assert command("report", run.folder).exit_code == 0
    assert "events" in command("compare", run.folder).output


def test_such_a_run_resumes_to_the_same_model(floa, survival):
    whole, begun = floa(*BY_SITE, "num-server-rounds=4"), floa(*BY_SITE, "num-server-rounds=2")
    command("run", f"output-dir={begun.folder}", "resume=true", "num-server-rounds=4")
    assert torch.equal(begun.weights, whole.weights)


def test_deployed_sites_read_their_own_tables_for_it(init, make_link, survival):
    folder = init(*BY_SITE)
    for site, rows in follow_ups().groupby("site"):
        configure(folder / site, data=str(saved(rows, Path(f"{site}.csv")).absolute()))
    assert [line["admitted"] for line in play(make_link, folder).lines("metrics")] == [3, 3]


def test_it_is_the_same_run_as_with_the_model_alone():
    def make(input_shape, num_classes):
        return nn.Linear(input_shape[0], num_classes)

    sites = {name: rows.drop(columns="Clinic") for name, rows in patients().groupby("Clinic")}
    settings = {"sites": sites, "root_size": 30, "num_server_rounds": 3, "progress": False}
    task = floa_app.run(task=Task(make, loss=nn.CrossEntropyLoss()), **settings)
    plain = floa_app.run(model=make, **settings)
    assert_close(task.model.weight.detach(), plain.model.weight.detach(), 1e-4)


def test_a_task_with_its_own_data_may_have_such_targets_too():
    frame = torch.tensor(follow_ups().iloc[:, :3].to_numpy()).float()
    pairs = TensorDataset(frame[:, :1], frame[:, 1:])

    def loss(outputs, targets):
        return (outputs[:, 0].exp() * targets[:, 0] - outputs[:, 0] * targets[:, 1]).mean()

    task = Task(nn.Linear(1, 1), pairs, pairs, loss)
    result = floa_app.run(task=task, num_server_rounds=3, progress=False)
    expected = loss(result.model(frame[:, :1]), frame[:, 1:]).item()
    assert result.summary["final"]["loss"] == pytest.approx(expected)
    with pytest.raises(InputError, match="leave train and test out"):
        floa_app.run(task=task, sites={"a": patients()})
    with pytest.raises(InputError, match="train but no test"):
        floa_app.run(task=Task(nn.Linear(1, 1), pairs))
