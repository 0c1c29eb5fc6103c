"""An auditor whose own training diverges is not called lost."""

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from test_own_app_leaks import SIZE, connected, node

from floa_app.assembly.experiment import assemble
from floa_app.settings.model import validate
from floa_app.simulation.local_engine import InProcess
from floa_app.training.learner import Learner, Trained
from floa_app.training.state import MemoryStore
from strategies import RobustStrategy, serve_auditor
from strategies.audit.judge import AuditorLostError
from strategies.round import play_round

SAID = "the training diverged: training on the root data diverged"


@pytest.mark.parametrize("value", [torch.nan, 1e30])
@pytest.mark.parametrize(
    ("strategy", "more"),
    [
        *((name, {}) for name in ("fl-oa", "fltrust", "fl-oa-cone", "boba", "root-only")),
        *((name, {"private": True}) for name in ("fltrust", "fl-oa-cone")),
        ("fltrust", {"cleanse": True}),
    ],
)
def test_every_rule_says_that_the_training_diverged(monkeypatch, strategy, more, value):
    def diverging(learner, model, round_, jobs, store):
        return [Trained(torch.full_like(model.weights, value), {}) for _ in jobs]

    usual = {"attack": "none", "num-devices": 3, "fraction-train": 1, "local-steps": 1}
    experiment = assemble(validate({"strategy": strategy} | usual | more))
    monkeypatch.setattr(Learner, "train", diverging)  # devices call `train_group`
    parties = experiment.make_server(), InProcess(experiment, MemoryStore())
    assert [play_round(*parties, k, experiment.initial_model).skipped for k in (1, 2)] == [SAID] * 2
    with pytest.raises(AuditorLostError, match=SAID):
        play_round(*parties, 3, experiment.initial_model)


@pytest.mark.parametrize("rule", ["fltrust", "boba"])
def test_so_does_an_own_apps_auditor(make_link, rule):
    link, app, diverged = make_link(), ClientApp(), {"w": torch.full([SIZE], 1e30)}
    serve_auditor(app, rule, lambda *_: diverged, train_classes=lambda *_: [diverged])
    auditor, *_ = connected(link, app, [node(role="auditor"), node(), node()])
    with pytest.raises(AuditorLostError, match=SAID):
        RobustStrategy(rule, auditor=auditor).start(
            link.grid, ArrayRecord({"w": torch.zeros(SIZE)})
        )
