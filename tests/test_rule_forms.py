"""Each form of a rule reaches the one entry point, and no override is passed over."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_close, at_auditor, rows
from test_aggregation import GOOD, play, upload
from test_private_protocol import Round

from floa_app.training.state import MemoryStore
from strategies import RobustStrategy
from strategies.audit.auditor import Auditor
from strategies.audit.judge import Judge
from strategies.audit.protocol import Clear
from strategies.round import Server
from strategies.rules import RULES, Outcome, Rule, Verdict, build, for_an_app
from strategies.rules.base import Needs, decide
from strategies.rules.updates import Matrix

PRIVATE = ["fedavg", "fltrust", "fl-oa-cone"]


def privately(monkeypatch, rule):
    monkeypatch.setitem(RULES, "mine", rule)
    return Round("mine").play()


@pytest.mark.parametrize("name", PRIVATE)
def test_a_subclass_runs_privately(monkeypatch, name):
    result = privately(monkeypatch, type("Mine", (RULES[name],), {}))
    assert not result.skipped
    assert torch.equal(result.model.weights, Round(name).play().model.weights)


@pytest.mark.parametrize("name", PRIVATE)
def test_its_own_weigh_judges_the_masked_updates(monkeypatch, name):
    class WithoutTheLongest(RULES[name]):
        def weigh(self, updates, context):
            verdict, lengths = super().weigh(updates, context)[0], updates.lengths()
            return replace(verdict, scores=verdict.scores * (lengths < lengths.max())), None

    weights = [own.weight for own in privately(monkeypatch, WithoutTheLongest).records]
    assert [weight > 0 for weight in weights] == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("weigh", "cause"),
    [
        (lambda own: (Verdict.of(own.matrix().norm(dim=1)), None), "values, which are masked"),
        (lambda own: (Verdict.of(own.lengths()), torch.ones(own.shape[1])), "returns a step"),
    ],
)
def test_a_weigh_that_masks_do_not_allow_says_so(monkeypatch, weigh, cause):
    rule = type("Mine", (RULES["fedavg"],), {"weigh": lambda self, updates, _: weigh(updates)})
    assert cause in privately(monkeypatch, rule).skipped


@pytest.mark.parametrize("name", PRIVATE)
@pytest.mark.parametrize("method", ["judge", "aggregate", "__call__"])
def test_an_override_on_the_tensor_is_refused_in_private(name, method):
    mixin = type("Mixin", (), {method: lambda *_: None})
    with pytest.raises(ValueError, match="Mine reads the updates' values in its own judge"):
        RobustStrategy(type("Mine", (mixin, RULES[name]), {})(), auditor=1, private=True)


def test_the_step_of_an_aggregate_at_the_auditor_travels_back():
    class Halved(RULES["fltrust"]):
        def aggregate(self, updates, context):
            usual = super().aggregate(updates, context)
            return Outcome(usual.step / 2, usual.verdict)

    root = at_auditor(GOOD).root
    auditor = Auditor(Halved(), lambda *_: root, MemoryStore())
    result = play(Server(Judge(Halved())), {0: upload()}, lambda own: Clear().answer(auditor, own))
    assert_close(result.model.weights, 1 + GOOD / 2)


def test_a_rule_at_the_auditor_that_judges_sends_no_step():
    class Along(Rule):
        needs_root = True

        def judge(self, updates, context):
            return Verdict.of(updates @ context.root.update())

    verdict, step = decide(Along(), Matrix(rows(1, 3)), at_auditor(torch.ones(1)))
    assert (verdict.weights.tolist(), step) == ([0.25, 0.75], None)


@pytest.mark.parametrize(
    ("rule", "needs"),
    [
        (build("krum"), Needs(tensor=True)),
        (build("boba"), Needs(root=True, returns_step=True, tensor=True)),
        (build("nnm+boba"), Needs(root=True, returns_step=True, scores_are_final=True)),
        (build("arc+fltrust"), Needs(root=True, allows_for_noise=True, scores_are_final=True)),
        (for_an_app("trimmed-mean"), Needs(reads_in_parts=True, scores_are_final=True)),
        (for_an_app("krum"), Needs(scores_are_final=True)),
    ],
)
def test_a_wrapper_needs_what_the_rule_inside_does(rule, needs):
    assert rule.needs == needs


@pytest.mark.parametrize(
    ("name", "option", "inside", "outside"),
    [
        ("foolsgold", "confidence", 1e-9, 0),
        ("flame", "noise", 0, -1e-9),
        ("mars", "share", 1, 1.01),
        ("mars", "share", 0.01, float("nan")),
        ("lasa", "sparsity", 0, 1),
        ("multi-krum", "f", 0, -1),
        ("bucketing+median", "bucket_size", 1, 0),
        ("fl-oa-cone", "groups", 1, 0),
        ("smartfl", "steps", 10**6, 10**6 + 1),
    ],
)
def test_an_option_is_held_to_its_limits(name, option, inside, outside):
    build(name, **{option: inside})
    with pytest.raises(ValueError, match=f"{option.replace('_', '-')} must be"):
        build(name, **{option: outside})
