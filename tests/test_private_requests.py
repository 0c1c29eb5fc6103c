"""A private round's two requests, on an auditor whose arithmetic never repeats to the bit."""

import itertools
from dataclasses import replace

import pytest
import torch
from federation import play
from flwr.clientapp import ClientApp
from test_own_app_leaks import SIZE, connected, node, one_round
from test_recurrent import examples
from torch import nn

from floa_app import Task
from floa_app.assembly.experiment import assemble
from floa_app.deploy.node import DeployedNode
from floa_app.parties.disk_store import DiskStore
from floa_app.settings.model import validate
from floa_app.simulation.local_engine import InProcess
from floa_app.support.tensor_files import read_tensors
from floa_app.training.learner import Learner
from floa_app.training.state import MemoryStore
from strategies import RobustStrategy, make_auditor_key, private_mod, serve_auditor
from strategies.private import shares
from strategies.round import play_round


def two_classes():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 200), nn.ReLU(), nn.Linear(200, 2))
    return Task(model, examples(300), examples(50))


@pytest.fixture
def trainings(monkeypatch):
    """Each training and each norm errs in its own way. The list has the auditor's trainings."""
    calls, counter = [], itertools.count()
    train, norm = Learner.train, shares.norm

    def error():
        return 1 + 1e-4 * (next(counter) % 97)

    def erring(*arguments):
        calls.append(arguments)
        return [
            replace(own, update=own.update * error() + 1e-6 * error()) for own in train(*arguments)
        ]

    monkeypatch.setattr(Learner, "train", erring)
    monkeypatch.setattr(shares, "norm", lambda vector: norm(vector) * error())
    return calls


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fltrust"},
        {"strategy": "fltrust", "model": "mine:with_batchnorm"},
        {"strategy": "fl-oa-cone"},
        {"strategy": "fl-oa-cone", "strategy-options": "bar=0.5"},
        {"strategy": "fl-oa-cone", "task": "test_private_requests:two_classes"},
        {"strategy": "fl-oa-cone", "privacy-epsilon": 8},
    ],
    ids=lambda own: " ".join(map(str, own.values())),
)
def test_simulated_nodes_that_share_only_a_folder_train_once(floa, tmp_path, trainings, settings):
    usual = {"private": True, "attack": "none", "num-devices": 5, "fraction-train": 1}
    usual["num-server-rounds"] = 1
    experiment, counts = assemble(validate(usual | settings)), []

    class AsOnFlower(InProcess):
        def audit(self, request):
            reply = experiment.audit(DiskStore(tmp_path / "state"), request)
            counts.append(len(trainings))
            return {"auditor": reply}

    model, server = experiment.initial_model, experiment.make_server()
    result = play_round(server, AsOnFlower(experiment, MemoryStore()), 1, model)
    assert not result.skipped
    assert len({repr(call[3]) for call in trainings}) == len(trainings) >= counts[0] > 0
    (left,) = tmp_path.glob("state/auditor-begun.*")
    assert read_tensors(left, 1)[0].keys() == {"round", "model"}


def test_a_deployed_auditor_may_restart_between_the_requests(
    init, make_link, trainings, monkeypatch
):
    folder = init("private=true", "hidden-size=48", "fraction-train=1", "strategy=fl-oa-cone")
    answer = DeployedNode.audit

    def restarted(self, request):
        config = {"party": str(self._party.folder), **self._config.model_dump(by_alias=True)}
        return answer(DeployedNode(config), request)

    monkeypatch.setattr(DeployedNode, "audit", restarted)
    assert play(make_link, folder).summary["skipped-rounds"] == 0
    assert len(trainings) == 2


@pytest.mark.parametrize("rule", ["fedavg", "fltrust", "fl-oa-cone"])
def test_an_own_apps_auditor_trains_once(make_link, tmp_path, trainings, rule):
    link, app = make_link(), ClientApp(mods=[private_mod(make_auditor_key(tmp_path))])

    def train(state, context):
        trainings.append(state)
        return {"w": state["w"] + 1 + torch.rand(SIZE)}

    serve_auditor(
        app,
        rule,
        train,
        train_classes=lambda *own: [train(*own)],
        loss=lambda state, _: (state["w"] - 1).square().mean(),
        private=tmp_path,
    )
    auditor, *_ = connected(link, app, [node(role="auditor"), node(), node(), node()])
    assert not one_round(link, RobustStrategy(rule, auditor=auditor, private=True)).skipped
    assert len(trainings) == (rule != "fedavg")
