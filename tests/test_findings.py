"""Who the cone audit suspects, how sure it is, and what the operator is told."""

import csv
import io
import json
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from helpers import assert_close, command

from floa_app.runs.devices import device_rows, write_devices
from floa_app.status.run import RunWatcher
from strategies.audit.grouping import held_out, pretend_devices
from strategies.audit.messages import Answer, read_verdict
from strategies.audit.panel import merge
from strategies.findings import UNSEEN, Finding
from strategies.protocol.packets import RefusedError
from strategies.rules import Verdict
from strategies.rules.cone.evidence import HONEST_RATE, UPDATES_PER_FALSE_ALARM, Evidence
from strategies.rules.cone.signs import SIGNS
from strategies.rules.cone.weighing import within

ODD, USUAL = [True] + [False] * (len(SIGNS) - 1), [False] * len(SIGNS)


def devices_of(run):
    return list(csv.DictReader(io.StringIO((run.folder / "devices.csv").read_text("utf-8-sig"))))


def after(*updates):
    case = Evidence()
    for round_, signs in enumerate(updates, 1):
        case = Evidence.of(case.stored()).after(signs, 0, round_)
    return case.finding(coverage=1)


def test_three_odd_updates_make_a_suspect_and_enough_usual_ones_clear_it():
    # Each odd update is 0.6 / 0.05 = 12 times likelier from a bad device: 12² < 1000 < 12³.
    assert [after(*[ODD] * n).kind for n in (1, 2, 3)] == ["unclear", "unclear", "suspect"]
    # Three usual updates outweigh the first odd one, so the evidence begins anew in round 5.
    why = after(ODD, USUAL, USUAL, USUAL, ODD, ODD, ODD, USUAL).why
    assert why == f"4 of its 8 updates {SIGNS[0].words}, since round 5"
    # The evidence stops at 1000², and (0.95 / 0.4)¹⁵ < 1000² < (0.95 / 0.4)¹⁶.
    assert [after(*[ODD] * 50, *[USUAL] * n).kind for n in (15, 16)] == ["suspect", "ok"]


def test_false_alarms_are_as_rare_as_stated():
    case, alarms, count = Evidence(), 0, 50 * UPDATES_PER_FALSE_ALARM
    for is_odd in np.random.default_rng(0).random(count) < HONEST_RATE:
        case = case.after(ODD if is_odd else USUAL, 0, 1)
        if case.suspect:
            case, alarms = Evidence(), alarms + 1
    assert 0 < alarms <= 50


@pytest.mark.parametrize("seed", range(5))
def test_limited_weights_are_those_that_bisection_finds(seed):
    weights = (4 * torch.randn(6, generator=torch.Generator().manual_seed(seed))).double().exp()
    least, most = (torch.full((6,), limit, dtype=torch.float64) for limit in (0.02, 0.3))
    low, high = 1e-12, 1e12
    for _ in range(200):
        middle = (low * high) ** 0.5
        low, high = (
            (middle, high) if (middle * weights).clamp(least, most).sum() < 1 else (low, middle)
        )
    assert_close(within(weights, least, most), (low * weights).clamp(least, most))


def test_pretend_devices_leave_each_class_to_the_references():
    labels, rng = np.array([0] * 30 + [1] * 9 + [2]), np.random.default_rng(0)
    held = held_out(labels, rng)
    assert len(set(held)) == 10
    assert set(np.delete(labels, held)) == {0, 1, 2}
    devices = pretend_devices(labels[held], torch.zeros(10, 1), 8, rng)
    assert all(0 < len(own) <= 10 for own in devices)


def test_a_third_of_the_pretend_devices_have_a_population_of_their_own():
    ages = torch.arange(1000.0)[:, None]
    devices = pretend_devices(np.zeros(1000, int), ages, 400, np.random.default_rng(0))
    bands = [np.ptp(own) == len(own) - 1 for own in devices if len(own) > 2]
    assert np.mean(bands) == pytest.approx(1 / 3, abs=0.08)


@pytest.mark.parametrize("attack", ["sign-flip", "label-flip", "gaussian"])
def test_the_attackers_are_the_suspects(floa, attack):
    run = floa(
        "strategy=fl-oa-cone", f"attack={attack}", "num-server-rounds=20", "fraction-train=1"
    )
    rows = devices_of(run)
    assert {(row["attacker"], row["finding"]) for row in rows} == {
        ("True", "suspect"),
        ("False", "ok"),
    }
    assert (run.summary["attackers-suspected"], run.summary["honest-suspected"]) == (1, 0)
    pairs = re.findall(r"'(\d)' as '(\d)'", " ".join(row["why"] for row in rows))
    assert {int(own) + int(label) for own, label in pairs} == ({9} if "label" in attack else set())
    assert "Devices: 10 ok, 0 unclear, 10 suspect" in run.output
    assert next(row["why"] for row in rows if row["finding"] == "suspect") in run.output


@pytest.mark.parametrize("devices", [3, 6])
def test_honest_devices_on_an_easy_task_share_the_weight(floa, devices):
    settings = f"task=benchmarks.tasks:easy num-devices={devices} fraction-train=1 attack=none"
    run = floa("strategy=fl-oa-cone", "num-server-rounds=40", *settings.split())
    assert (run.summary["skipped-rounds"], run.summary["honest-suspected"]) == (0, 0)
    assert run.summary["sidelined-rate"] < 0.05
    assert max(float(row["weight"]) for row in devices_of(run)) < 2 / devices
    assert all(n["weight"] <= 0.5 for n in run.lines("audit")) or devices < 4


def test_the_table_follows_the_log_across_a_resume(floa):
    run = floa("strategy=fltrust", "num-server-rounds=1", "fraction-train=0.2")
    assert (
        command("run", f"output-dir={run.folder}", "resume=true", "num-server-rounds=3").exit_code
        == 0
    )
    weights = defaultdict(list)
    for line in run.lines("audit"):
        weights[line["device"]].append(line["weight"])
    total, rows = sum(map(sum, weights.values())), devices_of(run)
    assert [row["name"] for row in rows] == [f"device-{k}" for k in range(20)]
    for device, row in enumerate(rows):
        assert (int(row["rounds"]), row["finding"]) == (len(weights[device]), "unclear")
        assert float(row["weight"]) == pytest.approx(sum(weights[device]) / total)
        assert ("no evidence" if weights[device] else "no round") in row["why"]
    assert "names no suspects" in run.output and "unclear" not in run.output


def test_a_device_that_is_never_admitted_is_told_why(floa):
    rows = devices_of(floa("strategy=fl-oa-cone", "attack=nan", "fraction-train=1"))
    (why,) = {row["why"] for row in rows if row["attacker"] == "True"}
    assert why.startswith("none of its updates could be judged")
    assert "NaN" in why


def test_a_suspect_cannot_clear_itself_with_a_broken_share(tmp_path):
    history = [(0, Finding("suspect", "it lied")), (0, UNSEEN), (1, UNSEEN)]
    lines = [
        {"round": k, "device": device, "score": 0, "weight": 0, "reason": ""}
        | {"finding": found.kind, "why": found.why}
        for k, (device, found) in enumerate(history, 1)
    ]
    rows = device_rows(lines, {0: "a", 1: "b"}, None)
    assert [(row["finding"], row["why"]) for row in rows] == [history[0][1], UNSEEN]
    (tmp_path / "audit.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (tmp_path / "settings.toml").write_text("num-server-rounds = 3")
    assert RunWatcher(tmp_path).look({})["findings"] == {"ok": 0, "unclear": 1, "suspect": 1}


def test_an_auditors_words_stay_text(tmp_path):
    line = {"device": 0, "score": 0, "weight": 0, "finding": "suspect", "why": '=1+1,"é"\n'}
    write_devices(tmp_path / "d.csv", device_rows([line], {0: "@site"}, None))
    (row,) = csv.DictReader(io.StringIO((tmp_path / "d.csv").read_text("utf-8-sig")))
    assert (row["name"], row["why"]) == ("'@site", '\'=1+1,"é"')
    assert "attacker" not in row


def test_it_takes_most_auditors_to_suspect_a_device():
    def found(*kinds):
        one = torch.ones(1, dtype=torch.float64)
        answers = [Answer(Verdict(one, one, [""], [Finding(kind, kind)]), [True]) for kind in kinds]
        return merge(answers).verdict.findings[0].kind

    assert found("suspect", "ok", "ok") == "ok"
    assert found("suspect", "suspect", "ok") == "suspect"
    assert found("suspect", "ok") == "unclear"


@pytest.mark.parametrize(
    "extra",
    [
        {"findings": [["guilty", ""]]},
        {"findings": [["ok", ""]] * 2},
        {"findings": 3},
    ],
)
def test_a_malformed_finding_or_change_is_refused(extra):
    header = {"scores": [1], "scales": [1], "reasons": [""], "buffers-pass": [True]}
    assert read_verdict(header, 1).verdict.findings == []
    with pytest.raises(RefusedError, match="malformed"):
        read_verdict(header | extra, 1)
