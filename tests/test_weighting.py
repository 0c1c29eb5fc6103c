"""Weights that follow the devices' rows, and the limits on what a large count can buy."""

import json
from dataclasses import replace

import pandas as pd
import pytest
import torch
from helpers import assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from records import patients, saved
from test_every_rule import COUNT, GOAL, context, make, updates

from floa_app.assembly.experiment import assemble
from floa_app.runs.measures import audit_lines, round_line
from floa_app.settings.model import validate
from strategies.audit.messages import Answer, read_sizes
from strategies.audit.panel import merge, pull
from strategies.protocol.packets import RefusedError
from strategies.results import DeviceRecord, RoundResult
from strategies.rules import RULES, Context, Verdict, build
from strategies.rules.base import decide
from strategies.rules.sizes import Sizes
from strategies.rules.updates import Matrix

NO_WEIGHTED_MEAN = (
    *("median", "trimmed-mean", "geometric-median", "bulyan", "centered-clipping", "lasa"),
    *("meamed", "boba", "root-only", "nnm+fedavg", "bucketing+fedavg"),
)
FITTED = ("fl-oa-cone", "smartfl")
ROWS = [100 + 10 * k for k in range(COUNT)]


def sizes(rows, **limit):
    return Sizes(dict(enumerate(rows)), **limit)


def sized(scores, rows):
    verdict = Verdict.of(torch.tensor(scores, dtype=torch.float64), refusal="refused")
    return Context(sizes=sizes(rows)).sized(verdict)


@pytest.mark.parametrize(
    ("scores", "rows", "weights"),
    [
        ([1, 1], [900, 100], [0.9, 0.1]),
        ([1, 1, 1], [400, 350, 250], [0.4, 0.35, 0.25]),
        ([1, 1, 1], [9400, 300, 100], [0.5, 0.375, 0.125]),
        ([1, 1, 1, 0], [400, 150, 50, 400], [0.5, 0.375, 0.125, 0]),  # over half once one is out
        ([1, 1, 0], [9400, 100, 100], [0.5, 0.5, 0]),  # a refusal does not lift the cap
        ([3, 1, 0], [100, 9400, 100], [0.75, 0.25, 0]),
        ([1, 1, 0.1], [100, 100, 10**12], [5 / 11, 5 / 11, 1 / 11]),  # as large as the rest
        ([1, 0.1], [100, 10**12], [0.9, 0.1]),  # a tenth of the best score, a tenth of the step
        ([1, 1, 0.1], [9400, 1, 9400], [0.5, 0.4, 0.1]),
        ([0, 0, 0], [1, 2, 3], [0, 0, 0]),
    ],
)
def test_weights_by_hand(scores, rows, weights):
    verdict = sized(scores, rows)
    assert_close(verdict.weights, weights)
    assert verdict.scales.tolist() == [1] * len(rows)


@pytest.mark.parametrize(
    ("rows", "left", "weights"),
    [
        ([900, 100], [0, 1], [0.9, 0.1]),
        ([900, 100, 100], [0, 1], [0.5, 0.5]),
        ([900, 300, 100, 5000], [0, 1, 2], [0.5, 0.375, 0.125]),
        ([4, 5], [0, 1, 2], [0.4, 0.5, 0.1]),  # the last was revoked after it replied
    ],
)
def test_a_dropout_does_not_lift_the_cap(rows, left, weights):
    known = Context(left, sizes=Sizes.of_round(dict(enumerate(rows)), left))
    assert_close(build("fedavg")(normal(len(left), 5), known).verdict.weights, weights)


def test_the_cap_shortens_the_step_before_it_lifts_low_scores():
    verdict = sized([1, 0.01, 0.03], [500, 500, 500])
    assert_close(verdict.weights, [0.5, 0.125, 0.375])
    assert_close(pull(verdict), [0.5, 0.01, 0.03])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 1e-40, 1e-9, 1]) | st.floats(1e-3, 5), st.integers(1, 10**12)
        ),
        min_size=1,
        max_size=8,
    )
)
def test_no_count_passes_the_cap_or_outweighs_a_score(devices):
    scores, rows = zip(*devices, strict=True)
    verdict, trusted = sized(scores, rows), sum(map(bool, scores))
    verdict.check(len(rows))
    assert (verdict.weights > 0).tolist() == list(map(bool, scores))
    assert verdict.weights.max() <= (0.5 if trusted >= 3 else 1) + 1e-9
    assert (pull(verdict) * max(scores) <= torch.tensor(scores).double() * 1.000001 + 1e-12).all()


@pytest.mark.parametrize("name", [*sorted({*RULES} - {*NO_WEIGHTED_MEAN, *FITTED}), "arc+fltrust"])
def test_a_weighted_mean_follows_score_times_rows_once(name):
    values = GOAL + 0.3 * normal(COUNT, len(GOAL))
    values[4] *= -3
    plain = make(name)(values, context())
    expected = plain.verdict.scores * torch.tensor(ROWS)
    called = make(name)(values, replace(context(), sizes=sizes(ROWS)))
    verdict, step = decide(make(name), Matrix(values), replace(context(), sizes=sizes(ROWS)))
    for found in (called.verdict, verdict):
        assert_close(found.weights, expected / expected.sum())
        assert_close(found.scales, plain.verdict.scales)
    mean = (expected / expected.sum() * plain.verdict.scales).float() @ values
    noise = plain.step - plain.verdict.combine(values)  # FLAME's, from the same seed
    for found in (called.step, verdict.combine(values) if step is None else step):
        assert_close(found, mean + noise)


@pytest.mark.parametrize("name", NO_WEIGHTED_MEAN)
def test_other_rules_are_as_without_sizes(name):
    found = make(name)(updates(), replace(context(), sizes=sizes(ROWS)))
    assert torch.equal(found.step, make(name)(updates(), context()).step)


@pytest.mark.parametrize(
    ("name", "options"), [("fl-oa-cone", {"fit_steps": 0}), ("smartfl", {"rate": 1e-9})]
)
def test_a_fit_starts_from_the_dues(name, options):
    values = GOAL + 0.3 * normal(4, len(GOAL))
    known = replace(context(devices=range(4)), sizes=sizes([9400, 600, 300, 100]))
    found = build(name, **options)(values, known).verdict.weights
    assert_close(found, [0.5, 0.3, 0.15, 0.05], 1e-3)


@pytest.mark.parametrize(
    ("name", "others", "weight"),
    [("fl-oa-cone", 0.01, 94 / (94 + 90 + 80)), ("smartfl", -0.01, 0.5)],
)
def test_the_update_that_the_root_likes_best_gets_its_due_or_the_cap(name, others, weight):
    values = torch.stack([GOAL, *(others * (GOAL + 0.3 * normal(2, len(GOAL))))])
    known = replace(context(devices=range(3)), sizes=sizes([9400, 9000, 8000]))
    assert build(name)(values, replace(known, sizes=None)).verdict.weights[0] > 0.5
    assert_close(build(name)(values, known).verdict.weights[0], weight)


def test_the_median_of_several_auditors_keeps_the_cap():
    given = [0.5, 0.4, 0.1], [0.5, 0.1, 0.4], [0.5, 0.1, 0.4], [0.5, 0.4, 0.1]
    answers = [Answer(Verdict.of(torch.tensor(own)), [True] * 3) for own in given]
    merged = merge(answers, by_size=True).verdict
    assert_close(merged.weights, [0.5, 0.25, 0.25])
    assert_close(pull(merged), [0.5, 0.1, 0.1])


@pytest.mark.parametrize("rows", [[1], [1, 0], [1, 2.0], [1, True], [1, 10**13], "12", {}])
def test_malformed_counts_in_a_request_are_refused(rows):
    with pytest.raises(RefusedError, match="rows must give each device"):
        read_sizes(rows, [0, 1])


def test_a_site_is_sidelined_below_a_tenth_of_its_own_due():
    def sidelined(*weights):
        records = {k: DeviceRecord(k, weight, weight, 1) for k, weight in enumerate(weights)}
        result = RoundResult(None, records, admitted=3, sizes=sizes([495, 495, 10]))
        return round_line(1, result, audit_lines(1, result, lambda *_: False), 0)[
            "honest-sidelined"
        ]

    assert (sidelined(0.495, 0.495, 0.01), sidelined(0.04, 0.5, 0.46)) == (0, 1)


@pytest.fixture
def uneven(tmp_path):
    """Three clinics with 200, 70 and 30 patients."""
    frame = patients().assign(Clinic=["a"] * 200 + ["b"] * 70 + ["c"] * 30)
    table = saved(frame, tmp_path / "t.csv")
    return {"dataset": str(table), "site-column": "Clinic", "root-size": 30}


def rows_of(values):
    return [len(own) for own in assemble(validate(values)).split.devices]


@pytest.mark.parametrize(
    "more", ["strategy=fedavg", "strategy=median observe=true", "strategy=fedavg weighting=equal"]
)
def test_a_run_on_sites_weighs_by_rows(floa, uneven, more):
    arguments = [f"{key}={value}" for key, value in uneven.items()]
    run = floa(*arguments, "num-server-rounds=1", "fraction-train=1", "attack=none", *more.split())
    _, second, third = rows_of(uneven)
    expected = [0.5, 0.5 * second / (second + third), 0.5 * third / (second + third)]
    found = pd.read_csv(run.folder / "devices.csv").weight.tolist()
    assert_close(found, [1 / 3] * 3 if "equal" in more else expected)
    assert json.loads((run.folder / "summary.json").read_text())["sidelined-rate"] == 0


@pytest.mark.parametrize(("private", "cap"), [(False, 0.5), (True, 1 / 2.25)])
def test_by_default_the_audit_favours_the_large_site_up_to_the_cap(floa, uneven, private, cap):
    arguments = [f"{key}={value}" for key, value in uneven.items()]
    run = floa(*arguments, f"private={private}", "model=mlp", "hidden-size=512")
    weights = pd.DataFrame(run.lines("audit")).pivot(index="round", columns="device").weight
    all_trusted = weights[(weights > 0).all(axis=1)]
    assert 1 / 3 < all_trusted[0].mean() <= all_trusted.max(axis=None) <= cap + 1e-6
    assert all_trusted[2].mean() < 1 / 3


def test_with_differential_privacy_a_count_is_only_rough(uneven):
    private = uneven | {"privacy-epsilon": 8, "root-dataset": uneven["dataset"]}
    plan = assemble(validate(private))
    assert plan.told({0: 1000, 1: 1001, 2: 1500, 3: 1}) == {0: 1024, 1: 1024, 2: 1448, 3: 1}
    exact = dict(enumerate(map(len, plan.split.devices)))
    assert plan.make_server().judge.rows() == plan.told(exact) != exact
