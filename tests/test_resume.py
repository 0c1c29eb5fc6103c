"""Checkpoints, the audit trail, several auditors, observe mode and export, in simulation."""

import errno
import json
import os
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from helpers import assert_close
from typer.testing import CliRunner

from floa_app.cli.main import app
from strategies.audit.messages import Answer
from strategies.audit.panel import merge, pull
from strategies.rules import Verdict

REMEMBERING = [
    "strategy=fl-oa attack=optimised",
    "strategy=fl-oa-cone num-auditors=3 task=mine:blobs",
    "strategy=foolsgold trainer=feddyn device-momentum=0.5",
    "strategy=fltrust trainer=fedspeed server-optimizer=adam",
]


def files(run):
    return [(run.folder / name).read_bytes() for name in ("model.safetensors", "audit.jsonl")]


def resume(floa, run, *arguments):
    again = floa(f"output-dir={run.folder}", "resume=true", *arguments)
    again.folder = run.folder
    return again


@pytest.mark.parametrize("settings", REMEMBERING)
def test_a_finished_run_goes_on_to_the_same_bytes(floa, settings):
    longer = resume(floa, floa(*settings.split(), "num-server-rounds=4"), "num-server-rounds=7")
    assert "Resuming after round 4" in longer.output
    assert files(longer) == files(floa(*settings.split(), "num-server-rounds=7"))
    assert longer.summary["rounds"] == 7


@pytest.mark.parametrize("write", [0, 1, 2, 3, 9, 14, 15, 22, 30])
def test_a_full_disk_at_any_write_is_explained_and_loses_nothing(floa, monkeypatch, write):
    settings, replace, count = (
        ["num-server-rounds=6", "checkpoint-every=2"],
        os.replace,
        iter(range(10**6)),
    )
    whole = floa(*settings)

    def failing(source, target):
        if next(count) >= write:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing)
        broken = floa(*settings)
    assert broken.code != 0
    assert "the disk is full" in broken.output
    assert files(resume(floa, broken, *settings)) == files(whole)


def test_a_run_that_is_killed_again_and_again(floa, tmp_path):
    settings = ["num-server-rounds=90", "checkpoint-every=3", "resume=true"]
    code = "import torch; torch.set_num_threads(1); from floa_app.cli.main import app; app()"
    command, log = (
        [sys.executable, "-c", code, "run", *settings, "output-dir=killed"],
        tmp_path / "killed/metrics.jsonl",
    )
    for lines in (1, 20, 45):
        with subprocess.Popen(command, cwd=tmp_path) as process:
            while process.poll() is None and (
                not log.exists() or log.read_bytes().count(b"\n") < lines
            ):
                time.sleep(0.002)
            process.kill()
    with log.open("a") as file:
        file.write('{"accuracy": 9')
    finished = floa(*settings, "output-dir=killed")
    finished.folder = tmp_path / "killed"
    assert "Resuming after round" in finished.output
    assert files(finished) == files(floa(*settings))


def test_going_back_to_an_earlier_checkpoint_keeps_what_came_after(floa):
    run = floa("num-server-rounds=9", "checkpoint-every=2")
    before = files(run)
    assert "[4, 6, 8, 9]" in resume(floa, run, "resume-from=2").output
    back = resume(floa, run, "resume-from=4", "num-server-rounds=5")
    assert files(back) == files(floa("num-server-rounds=5"))
    assert [
        (run.folder / "abandoned/1" / name).read_bytes()
        for name in ("model.safetensors", "audit.jsonl")
    ] == before


def test_a_run_is_not_resumed_with_other_settings_or_twice_at_once(floa):
    from filelock import FileLock

    run = floa()
    assert "cannot resume with seed = 1" in resume(floa, run, "seed=1").output
    with FileLock(run.folder / ".lock"):
        assert "another run is using it" in resume(floa, run).output
    assert run.summary["status"] == "finished"


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "pattern", "works"),
    [
        (cut_short, "checkpoints/round-6.*", 4),
        (flip_a_bit, "checkpoints/round-6.*", 4),
        (cut_short, "checkpoints/round-[46].*", 2),
        (cut_short, "audit.jsonl", 4),
        (cut_short, "state/*/parties/auditor.6.*", 4),
    ],
)
def test_damage_stops_a_resume_which_names_the_checkpoint_that_works(floa, damage, pattern, works):
    settings = "num-server-rounds=6", "checkpoint-every=2"
    run = floa(*settings)
    before = files(run)
    for path in run.folder.glob(pattern):
        damage(path)
    stopped = resume(floa, run, *settings)
    assert (stopped.code, stopped.output.endswith(f"; use resume-from={works}\n")) == (2, True)
    assert files(resume(floa, run, *settings, f"resume-from={works}")) == before


def test_state_beyond_the_memory_budget_goes_to_disk_and_changes_nothing(floa, monkeypatch):
    settings = "num-server-rounds=5", "checkpoint-every=2"
    whole = floa(*settings)
    monkeypatch.setattr("floa_app.parties.experiment.memory_of", lambda device: 8 * 5 * 4810 * 4)
    assert files(resume(floa, floa(*settings), *settings, "resume-from=2")) == files(whole)


def test_a_checkpoint_from_a_later_release_is_refused(floa, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("floa_app.runs.checkpoints.FORMAT_VERSION", 2)
        run = floa()
    assert "format version 2" in resume(floa, run).output


def verify(folder):
    result = CliRunner().invoke(app, ["verify", str(folder)])
    return result.exit_code, result.output


def rehash(lines):
    from floa_app.runs import trail

    stripped = [
        {k: v for k, v in json.loads(line).items() if k not in ("line", "hash")} for line in lines
    ]
    return [json.dumps(line) for line in trail.extend(trail.LogEnd(), stripped)[1]]


@pytest.mark.parametrize(
    ("tamper", "finding"),
    [
        (
            lambda n: [*n[:6], n[6].replace('"round": 1', '"round": 2'), *n[7:]],
            "line 7 was changed",
        ),
        (lambda n: [*n[:6], n[6].replace('"line": 7', '"line": 70'), *n[7:]], "line 7 was changed"),
        (lambda n: [*n[:6], "junk", *n[7:]], "line 7 was changed"),
        (lambda n: n[:6] + n[9:], "line 7 was removed"),
        (lambda n: n[1:], "line 1 was removed"),
        (lambda n: [*n[:6], n[20], *n[6:]], "line 7 was added"),
        (lambda n: [*n[:6], n[5], *n[6:]], "line 7 was added"),
        (lambda n: rehash([*n, n[0]]), "line 31 was added"),
        (lambda n: n[:20], "cut short: line 21 of 30"),
        (lambda n: rehash([n[1], n[0], *n[2:]]), "rewritten"),
    ],
)
def test_verify_names_the_first_bad_line(floa, tamper, finding):
    run = floa()
    code, said = verify(run.folder)
    assert code == 0 and "The 30 lines agree with their hashes." in said
    log = run.folder / "audit.jsonl"
    log.write_text("\n".join(tamper(log.read_text().splitlines())) + "\n")
    code, output = verify(run.folder)
    assert code == 1
    assert finding in output


def test_the_median_of_three_auditors_by_hand():
    def answer(scores, scales):
        return Answer(Verdict.of(torch.tensor(scores), torch.tensor(scales), "no"), [True] * 3)

    # Pulls: (1, 0.5, 0), (0.25, 1.5, 0) and the liar's (0, 0, 100).
    answers = [
        answer([1.0, 1, 0], [2.0, 1, 1]),
        answer([1.0, 3, 0], [1.0, 2, 1]),
        answer([0.0, 0, 5], [1.0, 1, 100]),
    ]
    assert_close(pull(merge(answers).verdict), [0.25, 0.5, 0])
    assert merge(answers).verdict.reasons == ["", "", "no"]
    assert not pull(merge(answers[1:]).verdict).any()  # of two, the liar can only lower


def test_an_auditor_far_from_the_others_cannot_raise_a_pull():
    def merged(*pulls):
        ones = torch.ones(len(pulls[0]))  # equal scores, so a scale of n·p gives a pull of p
        verdicts = [Verdict.of(ones, len(ones) * torch.tensor(own), "no") for own in pulls]
        return pull(merge([Answer(v, [True] * len(ones)) for v in verdicts]).verdict)

    honest = [0.5, 0.125], [0.625, 0.25]
    assert_close(merged(*honest, [0.375, 0.375]), [0.5, 0.25])  # near: the plain median
    assert_close(merged(*honest, [0.0, 9.0]), [0.5, 0.125])  # far: the lower of the other two


def test_one_lying_auditor_of_three_changes_little_and_shows(floa):
    run = floa("num-auditors=3", "lying-auditors=1", "num-server-rounds=30", "strategy=fltrust")
    assert run.summary["accuracy"] > 85
    disagreement = torch.tensor(
        [line["auditor-disagreement"] for line in run.lines("metrics")]
    ).mean(dim=0)
    assert disagreement[0] > 5 * disagreement[1:].max()
    assert {len(line["auditors"]) for line in run.lines("audit")} == {3}
    assert (
        floa("lying-auditors=1", "num-server-rounds=30", "strategy=fltrust").summary["accuracy"]
        < 30
    )


@pytest.mark.parametrize("strategy", ["fl-oa", "krum", "mine:BrokenAudit"])
def test_observe_mode_logs_scores_and_averages_as_before(floa, strategy):
    run = floa(f"strategy={strategy}", "observe=true", "num-server-rounds=5")
    assert torch.equal(run.weights, floa("strategy=fedavg", "num-server-rounds=5").weights)
    assert {line["weight"] for line in run.lines("audit")} == {0.1}
    assert any(line["reason"] and line["attacker"] for line in run.lines("audit"))


def test_a_round_below_its_quorum_leaves_the_model(floa):
    run = floa("attack=nan", "quorum=6", "num-server-rounds=8")
    assert {
        (line["admitted"] < 6, "quorum of 6" in line["skipped"]) for line in run.lines("metrics")
    } == {(True, True), (False, False)}


def exported(run, tmp_path):
    assert (
        CliRunner().invoke(app, ["export", str(run.folder), str(tmp_path / "m.pt2")]).exit_code == 0
    )
    return torch.export.load(tmp_path / "m.pt2").module()


def test_the_exported_model_takes_raw_images(floa, tmp_path):
    from sklearn.datasets import load_digits

    digits, model = load_digits(), exported(floa("num-server-rounds=15", "attack=none"), tmp_path)
    images = torch.tensor(digits.images[:, None], dtype=torch.float32)
    assert (model(images).argmax(dim=1).numpy() == digits.target).mean() > 0.9
    assert model(images[:1]).shape == (1, 10)


def test_the_exported_model_takes_a_tables_raw_values(floa, tmp_path):
    speed = torch.arange(600).numpy()
    frame = pd.DataFrame(
        {"speed": speed, "site": ["a", "b"] * 300, "target": 1000.5 + speed + 200 * (speed % 2)}
    )
    frame.to_csv("t.csv")
    model = exported(
        floa("dataset=t.csv", "num-server-rounds=20", "attack=none", "strategy=fedavg"), tmp_path
    )
    assert_close(
        model(torch.tensor([[0, 100], [1, 400], [0, torch.nan]])), [[1100], [1600], [1300]], 0.02
    )
