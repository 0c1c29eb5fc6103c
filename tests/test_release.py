"""What the first release of format version 1 stored and computed. See `release/make_v1.py`."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import Finished
from federation import edit, play
from helpers import assert_close, command
from records import PLAIN, PLAINLY
from release.seeded_keys import public_key, write_keys
from safetensors import safe_open
from safetensors.torch import load_file

from floa_app.deploy.certificates import new_certificates
from floa_app.deploy.party import Party
from strategies.flower_internals.bundles import hash_of

V1 = Path(__file__).parent / "release/v1"
RESULTS = load_file(V1 / "results.safetensors")
SEEDED = json.loads((V1 / "seeded-runs.json").read_text())
EARLIER_DEFAULTS = "attack=sign-flip", "strategy=fl-oa", "fraction-train=0.5", *PLAINLY
EARLIER_SWEEP = "".join(f"{key} = {json.dumps(own)}\n" for key, own in PLAIN.items())
ROUNDING = 1e-3  # between CPUs, over a few rounds


@pytest.fixture(autouse=True)
def _stored(floa, tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)


def assert_as_released(run, name):
    assert_close(run.weights, RESULTS[f"{name}/model"], ROUNDING)
    devices, weights = RESULTS[f"{name}/audit"].T
    assert [line["device"] for line in run.lines("audit")] == devices.tolist()
    assert_close([line["weight"] for line in run.lines("audit")], weights, 10 * ROUNDING)


@pytest.mark.parametrize("number", [k for k, own in enumerate(SEEDED) if "cone" not in own])
def test_a_seeded_run_gives_the_released_result(floa, number):
    assert_as_released(floa(*EARLIER_DEFAULTS, *SEEDED[number].split()), number)


def test_a_run_that_was_killed_verifies_resumes_exports_and_reports(tmp_path):
    assert "15 lines" in command("verify", "stopped").output
    resumed = command("run", "output-dir=stopped", "resume=true", "num-server-rounds=4")
    assert "Resuming after round 4" in resumed.output
    stored = load_file(V1 / "stopped/checkpoints/round-4.safetensors")["weights"]
    assert torch.equal(Finished(0, "", tmp_path / "stopped").weights.sort()[0], stored.sort()[0])
    verified = command("verify", "stopped")
    assert verified.exit_code == 0 and "Not proved: that model.safetensors" in verified.output

    assert command("run", "output-dir=stopped", "resume=true", "num-server-rounds=8").exit_code == 0
    assert "is the model of round 8" in command("verify", "stopped").output
    assert command("export", "stopped", "model.pt2").exit_code == 0
    assert torch.export.load("model.pt2").module()(RESULTS["export/inputs"]).shape == (3, 2)
    assert command("report", "stopped").exit_code == 0


def test_the_killed_run_reads_its_table_as_it_did(tmp_path):
    """Its last evaluation is the release's own, so the inputs and the test set are the same."""
    for round_ in (4, 2):
        released = Finished(0, "", V1 / "stopped").lines("metrics")[round_ - 1]
        command("run", "output-dir=stopped", f"resume-from={round_}", f"num-server-rounds={round_}")
        final = Finished(0, "", tmp_path / "stopped").summary["final"]
        assert (final["loss"], final["accuracy"]) == pytest.approx(
            (released["loss"], released["accuracy"]), rel=1e-5
        )


def test_the_killed_run_goes_on_with_its_records_and_gathers_evidence_from_there(tmp_path):
    run = Finished(0, "", tmp_path / "stopped")
    committed = [line for line in run.lines("audit") if line["round"] <= 4]
    assert command("run", "output-dir=stopped", "resume=true").exit_code == 0
    assert "24 lines" in command("verify", "stopped").output
    lines = run.lines("audit")
    assert lines[: len(committed)] == committed
    assert all("finding" in line for line in lines[len(committed) :])
    (state,) = map(load_file, run.folder.glob(f"state/**/auditor-rule.{lines[-1]['round']}.*"))
    for device, count in Counter(line["device"] for line in lines).items():
        assert state[f"record/{device}"][0] == count
    assert pd.read_csv("stopped/devices.csv")["rounds"].sum() == 24


def test_a_sweep_keeps_its_cells_and_its_table(sweep):
    text = 'attack = "sign-flip"\n' + EARLIER_SWEEP + Path("sweep.toml").read_text()
    done = sweep(text, folder="sweep", report=True)
    assert (done.code, done.ran) == (0, [])
    assert pd.read_csv("sweep/report/accuracy.csv").equals(pd.read_csv("sweep-accuracy.csv"))
    longer = sweep(text.replace('"median"', '"median", "fedavg"'), folder="sweep")
    assert [cell.settings.defence.strategy for cell in longer.ran] == ["fedavg"]


def test_a_cell_of_the_earlier_cone_audit_runs_again(sweep):
    text = 'attack = "sign-flip"\n' + EARLIER_SWEEP + Path("sweep.toml").read_text()
    key = sweep(text.replace("fltrust", "fl-oa-cone"), folder="other").ran[0].key
    shutil.copytree("stopped", f"sweep/cells/{key}")
    shutil.copy(next(Path("sweep/cells").glob("*/summary.json")), f"sweep/cells/{key}")
    assert [c.key for c in sweep(text.replace("fltrust", "fl-oa-cone"), folder="sweep").ran] == [
        key
    ]
    assert Path(f"sweep/superseded/{key}-1/checkpoints").exists()


def test_a_signed_log_verifies_and_its_model_exports():
    keys = [f"--key={public_key(f'auditor-{k}', 'signing.key')}" for k in range(3)]
    verified = command("verify", "federation/server/run", *keys)
    assert verified.exit_code == 0 and verified.output.startswith("6 lines and 6 signatures are in")
    assert command("export", "federation/server/run", "model.pt2").exit_code == 0
    assert torch.export.load("model.pt2").module()(RESULTS["export/inputs"]).shape == (3, 2)


def test_a_federation_passes_its_check_and_trains_on_from_its_devices_state(make_link):
    folder = Path("federation")
    write_keys(folder)
    new_certificates(folder / "server", "127.0.0.1")
    for node in folder.glob("*-[0-9]"):
        shutil.copy(folder / "server/ca.crt", node)
    if shutil.which("nginx", path="/usr/sbin"):
        assert "No problem" in command("deploy", "check", folder).output
    assert len({Party(path.parent).agreement for path in folder.glob("*/party.toml")}) == 1
    # The nodes' owners have approved this very app.
    assert hash_of(folder / "server/floa-run") in Party(folder / "device-0").approved_apps()

    edit(folder / "server/settings.toml", "num-server-rounds = 2", "num-server-rounds = 3")
    run = play(make_link, folder)
    assert [(line["round"], line["admitted"]) for line in run.lines("metrics")] == [
        (1, 3),
        (2, 3),
        (3, 3),
    ]
    for device in ("device-0", "device-1", "device-2"):
        (state,) = folder.glob(f"{device}/state/*/{device}.3.safetensors")
        assert_close(load_file(state)["correction"], RESULTS[f"federation/{device}"], ROUNDING)
    assert "9 lines and 9 signatures are intact" in command("verify", run.folder).output


def test_the_fixtures_hold_no_private_key():
    files = [path for path in V1.parent.glob("*/**/*") if path.is_file() and path.suffix != ".pyc"]
    assert [path for path in files if b"PRIVATE KEY" in path.read_bytes()] == []


@pytest.mark.parametrize("folder", ["federation/server", "federation/server/run"])
def test_a_released_model_predicts_by_its_stored_preprocessing(folder):
    assert command("predict", folder, "visits.csv").exit_code == 0
    found, visits = pd.read_csv("predictions.csv"), pd.read_csv("visits.csv")
    with safe_open("federation/server/run/model.safetensors", "pt") as file:
        columns = json.loads(file.metadata()["floa"])["preprocessing"]["features"]
    raw = [
        pd.Index(own["categories"]).get_indexer(visits[own["name"]].fillna("").str.lower())
        if "categories" in own
        else visits[own["name"]]
        for own in columns
    ]
    command("export", folder, "model.pt2")
    outputs = torch.export.load("model.pt2").module()(torch.tensor(np.column_stack(raw)).float())
    assert_close(found.iloc[:, -1].tolist(), outputs.softmax(1)[:, 1].detach())
