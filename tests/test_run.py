"""`floa run` on the local engine."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_close
from safetensors.torch import load_file
from typer.testing import CliRunner

from floa_app.cli.main import app

DIVERGING = (
    "task=mine:line strategy=fedavg attack=none server-learning-rate=1e6 num-server-rounds=4"
)


def test_the_defaults_withstand_half_the_devices(floa):
    run = floa("num-server-rounds=60")
    summary, metrics, audit = run.summary, run.lines("metrics"), run.lines("audit")
    assert (run.code, summary["status"], summary["format-version"], summary["rounds"]) == (
        0,
        "finished",
        2,
        60,
    )
    assert summary["accuracy"] > 90
    assert summary["accuracy"] == pytest.approx(
        sum(line["accuracy"] for line in metrics[-10:]) / 10
    )
    assert summary["attacker-weight"] == pytest.approx(
        sum(n["weight"] for n in audit if n["attacker"]) / 60
    )
    assert len(audit) == 60 * 10
    assert len({line["device"] for line in audit if line["attacker"]}) == 10
    # Ten updates and the model go to the auditor: 4,810 parameters of 4 bytes each.
    assert summary["auditor-bytes-per-round"] == pytest.approx(11 * 4810 * 4, rel=0.02)
    assert floa("num-server-rounds=60", "strategy=fedavg").summary["accuracy"] < 70


def test_a_seed_fixes_the_run_and_the_saved_settings_repeat_it(floa):
    first = floa("seed=3", "attack=gaussian", "augment=true")
    torch.manual_seed(99)
    assert torch.equal(floa(str(first.folder / "settings.toml")).weights, first.weights)
    assert not torch.equal(floa("seed=4", "attack=gaussian", "augment=true").weights, first.weights)


def test_every_strategy_meets_the_same_devices_and_attackers(floa):
    met = [
        [(n["round"], n["device"], n["attacker"]) for n in floa(f"strategy={s}").lines("audit")]
        for s in ("fl-oa", "krum")
    ]
    assert met[0] == met[1]


def test_the_oracle_is_blind_to_the_attack(floa):
    assert torch.equal(
        *(floa("strategy=oracle", f"attack={a}").weights for a in ("sign-flip", "label-flip"))
    )


def test_attacks_can_start_late_and_pause(floa):
    run = floa("num-server-rounds=8", "fraction-train=1", "attack-start=3", "attack-every=2")
    assert {line["round"] for line in run.lines("audit") if line["attacker"]} == {3, 5, 7}
    run = floa(
        "num-server-rounds=20", "fraction-train=1", "attack-probability=0.25", "strategy=fedavg"
    )
    assert 30 < sum(line["attacker"] for line in run.lines("audit")) < 70  # 200 draws of 1 in 4


def test_evaluation_and_validation(floa):
    run = floa("num-server-rounds=5", "evaluate-every=2", "validation-fraction=0.1")
    assert [line["round"] for line in run.lines("metrics") if "validation-accuracy" in line] == [
        2,
        4,
        5,
    ]
    assert run.summary["validation-accuracy"] > 30


def test_skipping_early_evaluations_changes_no_later_one(floa):
    def losses(*settings):
        lines = floa("num-server-rounds=5", *settings).lines("metrics")
        return {line["round"]: line["loss"] for line in lines if "loss" in line}

    every = losses()
    assert losses("evaluate-from=4") == {4: every[4], 5: every[5]}
    assert losses("evaluate-from=9") == {5: every[5]}


def test_the_saved_model_loads_into_plain_pytorch_and_starts_another_run(floa):
    run = floa("num-server-rounds=10", "attack=none")
    plain = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    )
    plain.load_state_dict(load_file(run.folder / "model.safetensors"))
    assert_close(
        floa(f"initial-model={run.folder}", "learning-rate=1e-6").weights, run.weights, 1e-3
    )
    assert "size mismatch" in floa(f"initial-model={run.folder}", "hidden-size=8").output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("strategy=fl-ao", "did you mean 'fl-oa'"),
        ("strategy=nmm+median", "did you mean 'nnm'"),
        ("attack=signflip", "did you mean 'sign-flip'"),
        ("model=resnet81", "did you mean 'resnet18'"),
        ("dataset=cifer10", "did you mean 'cifar10'"),
        ("partition=dirichelt", "did you mean 'dirichlet'"),
        ("learning-rat=1", "did you mean 'learning-rate'"),
        ("strategy-options=kapa=1", "did you mean 'kappa'"),
        ("strategy-options=kappa=7", "kappa must be"),
        ("attack-options=scale", "expected key=value"),
        ("attack-options=scale=big", "scale = 'big'"),
        ("learning-rate=nan", "learning-rate"),
        ("learning-rate=0,1", "learning-rate = '0,1'"),
        ("attack-fraction=50", "attack-fraction"),
        ("server-optimizer=adan", "did you mean 'adam'"),
        (
            "server-optimizer=yogi server-optimizer-options=beta1=1",
            "beta1 must be at least 0 and below 1",
        ),
        ("root-size=0", "root-size"),
        ("num-devices=5000", "5000 devices"),
        ("dataset=mnist data-dir=nowhere", "nowhere is not a folder"),
        ("dataset=mnist data-dir=.", "holds neither"),
        ("dataset=/no/such/folder", "does not exist"),
        ("strategy=bulyan assumed-attackers=2", "4f + 3 = 11"),
        ("strategy=krum fraction-train=0.1", "2f + 3 = 3"),
        ("strategy=bucketing+foolsgold", "follows each device"),
        ("strategy=nothing:Here", "No module named 'nothing'"),
        ("strategy=mine:Shortets", "did you mean 'Shortest'"),
        ("strategy=mine:SignSGD", "no Rule"),
        ("attack=mine:Misbehave", "how is required"),
        ("model=mine:too_few_outputs", "3 outputs for 10 classes"),
        ("task=mine:line attack=relabel", "no class"),
        ("task=mine:line augment=true", "augment needs images"),
        ("include=nothing.py", "does not exist"),
        ("missing.toml", "missing.toml"),
        ("local-steps=1000000000", "less than or equal to 1000000"),
        ("local-epochs=1000000000", "less than or equal to 1000000"),
        ("strategy=smartfl strategy-options=steps=1000000000", "from 1 to 1,000,000"),
        ("attack=optimised attack-options=trials=1000000000", "from 1 to 1,000,000"),
    ],
)
def test_bad_input_stops_the_run_before_it_trains(floa, arguments, cause):
    run = floa(*arguments.split())
    assert run.code == 2
    assert cause in run.output
    assert not list(run.folder.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("hidden-size=1048576", "78,643,210 parameters with 10 devices in a round would need 7.6"),
        ("task=mine:blobs task-options=width=4000", "parameters with 10 devices"),
        ("image-size=512 hidden-size=1", "images of 512×512 pixels would need 1.4 GiB"),
        ("image-size=512", "parameters with 10 devices"),
        ("local-epochs=1000000 num-devices=2", "drawing a round's batches would need"),
        ("hidden-size=131072 num-devices=1 batch-size=5000", "lower batch-size"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused(floa, monkeypatch, arguments, cause):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**30))
    run = floa(*arguments.split())
    assert run.code == 2
    assert cause in run.output
    assert "this machine has 1.0 GiB" in run.output


@pytest.mark.parametrize("strategy", ["krum", "trimmed-mean", "bulyan", "nnm+multi-krum", "zeno"])
def test_the_automatic_f_follows_the_number_admitted(floa, strategy):
    settings = [f"strategy={strategy}", "attack=nan", "attack-fraction=0.7", "fraction-train=1"]
    run = floa(*settings)
    assert run.summary["skipped-rounds"] == 0
    # The largest f for six updates: n ≥ 2f + 3, 2f + 1, 4f + 3, 2f + 3 and f + 1.
    f = {"krum": 1, "trimmed-mean": 2, "bulyan": 0, "nnm+multi-krum": 1, "zeno": 5}[strategy]
    assert torch.equal(run.weights, floa(*settings, f"assumed-attackers={f}").weights)


@pytest.mark.parametrize(
    ("arguments", "failure", "cause"),
    [
        (
            "attack=nan attack-fraction=1",
            "stalled",
            "skipped, last because: no update was admitted",
        ),
        ("strategy=krum attack=nan assumed-attackers=3", "stalled", "2f + 3 = 9"),
        (DIVERGING, "diverged", "the loss is not finite, though nobody attacks"),
        ("strategy=mine:BrokenAudit num-server-rounds=2", None, "the root disk is gone"),
    ],
)
def test_a_run_that_ends_without_a_model_worth_the_name_has_failed(floa, arguments, failure, cause):
    run = floa(*arguments.split())
    assert (run.code, run.summary["status"], run.summary.get("failure")) == (1, "failed", failure)
    assert cause in run.summary["error"]
    assert cause in run.output
    assert "Finished" not in run.output


def test_an_earlier_run_is_never_overwritten(floa):
    first = floa()
    before = first.summary
    again = floa(f"output-dir={first.folder}", "seed=1")
    assert (again.code, first.summary) == (2, before)
    assert "already exists" in again.output


@pytest.mark.parametrize(
    ("attack", "cause"),
    [
        ("crash", "out of battery"),
        ("crash-in-training", "out of battery"),
        ("short", "shape"),
        ("zero", "zero"),
    ],
)
def test_a_failing_device_costs_only_its_own_update(floa, attack, cause):
    run = floa("strategy=fedavg", "attack=mine:Misbehave", f"attack-options=how={attack}")
    assert all(cause in line["reason"] for line in run.lines("audit") if line["attacker"])
    assert_close(run.weights, floa("strategy=oracle").weights)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("strategy=mine:BrokenAudit", "the root disk is gone"),
        ("attack=mine:Misbehave attack-options=how=crash attack-fraction=1", "out of battery"),
    ],
)
def test_a_failure_is_plain_in_the_log_and_the_summary(floa, arguments, cause):
    run = floa("num-server-rounds=9", *arguments.split())
    assert (run.code, run.summary["status"]) == (1, "failed")
    assert cause in run.summary["error"]
    assert cause in run.output


def test_a_diverged_run_writes_valid_json(floa):
    run = floa(
        "strategy=fedavg", "attack=gaussian", "attack-options=std=1e16", "server-learning-rate=1e6"
    )
    assert (
        json.loads((run.folder / "summary.json").read_text(), parse_constant=pytest.fail)["loss"]
        is None
    )
    assert run.code == 0  # under attack, that is what was to be measured


def test_fedspeed_keeps_its_own_alpha_until_another_is_set(floa):
    own, ten, three, one = (
        floa("trainer=fedspeed", *more).weights
        for more in ([], ["alpha=10"], ["alpha=3"], ["trainer-options=alpha=1"])
    )
    assert [torch.equal(own, other) for other in (ten, three, one)] == [True, False, False]


def test_a_refused_update_stays_out_of_the_pooled_correction(floa):
    unadmitted, distrusted = (
        floa("trainer=fedspeed", *settings.split()).weights
        for settings in ("strategy=fedavg attack=nan", "strategy=oracle attack=scaling")
    )
    assert_close(unadmitted, distrusted)


def test_an_unstable_alpha_draws_a_warning(floa):
    assert "Warning:" in floa("alpha=0.05").output
    assert "Warning:" not in floa("alpha=0.1").output


def test_a_users_model_trainer_and_rule(floa):
    run = floa(
        "model=mine:linear", "model-options=bias=false", "attack=none", "num-server-rounds=20",
        "trainer=mine:SignSGD", "trainer-options=size=0.05",
        "strategy=arc+mine:Shortest", "strategy-options=keep=4",
    )  # fmt: skip
    assert run.weights.shape == (640,)
    assert {line["trusted"] for line in run.lines("metrics")} == {4}
    assert run.summary["accuracy"] > 70


def test_a_users_task_with_batch_norm_and_a_frozen_layer(floa):
    short, long = (
        floa("task=mine:blobs", "task-options=width=6", f"num-server-rounds={n}") for n in (1, 15)
    )
    first, last = (load_file(run.folder / "model.safetensors") for run in (short, long))
    assert long.summary["accuracy"] > 85
    assert long.summary["examples"] == 150
    assert torch.equal(first["0.weight"], last["0.weight"])
    assert last["2.num_batches_tracked"].dtype == torch.int64
    assert not torch.equal(first["2.running_mean"], last["2.running_mean"])


def test_a_users_regression(floa):
    summary = floa(
        "task=mine:line", "num-server-rounds=20", "strategy=fltrust", "partition=dirichlet"
    ).summary
    assert summary["accuracy"] is None
    assert summary["r2"] > 0.99


def test_progress_before_the_first_evaluation(floa):
    assert "round 1/3  attackers' weight" in floa("evaluate-every=3").output


def test_list_names_everything():
    output = CliRunner().invoke(app, ["list"]).output
    assert all(
        name in output
        for name in ("fl-oa-cone", "sign-flip", "feddyn", "resnet50", "svhn", "kappa", "nnm")
    )


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from floa_app.cli.main import app; app(['--help'], standalone_mode=False)", "torch"),
        (
            "import benchmarks.gpu, strategies.rules, attacks",
            "flwr ray pydantic numba sklearn safetensors pandas",
        ),
    ],
)
def test_imports_stay_light(code, absent, request):
    check = (
        f"{code}; import sys; print('loaded:', [m for m in {absent.split()} if m in sys.modules])"
    )
    done = subprocess.run(
        [sys.executable, "-c", check], capture_output=True, text=True, cwd=request.config.rootpath
    )
    assert done.stdout.endswith("loaded: []\n"), done.stderr
