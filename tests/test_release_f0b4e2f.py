"""What the last release of format version 1 stored and computed. See `release/make_f0b4e2f.py`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import Finished
from federation import edit, play
from helpers import assert_close, command
from release.seeded_keys import public_key, write_keys, write_sealing_key
from safetensors.torch import load_file

import floa_app
from floa_app.deploy.certificates import new_certificates
from floa_app.deploy.party import Party
from strategies.flower_internals.bundles import hash_of

STORED = Path(__file__).parent / "release/f0b4e2f"
AFTER_ROUND_4 = load_file(STORED / "after-round-4.safetensors")
ROUNDING = 1e-3  # between CPUs, over a few rounds
UP_TO_ROUND_2 = "resume-from=2", "num-server-rounds=2"
SITES = ("ash", "elm", "oak")


@pytest.fixture(autouse=True)
def _stored(floa, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def resumed(name, *settings):
    done = command("run", f"output-dir={name}", "resume=true", *settings)
    return Finished(done.exit_code, done.output, Path(name))


def assert_predicts_as_before(folder):
    file = "new-notes.csv" if folder == "lora" else "new-patients.csv"
    done = command("predict", folder, file, "--output", "now.csv")
    assert done.exit_code == 0, done.output
    before = pd.read_csv(f"predicted-{Path(folder).name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), before, atol=1e-5)


@pytest.mark.parametrize("folder", ["sites", "private", "lora", "federation/server"])
def test_a_finished_run_opens_verifies_reports_and_predicts_as_before(folder):
    run = Path(folder, "run" * folder.startswith("federation"))
    assert floa_app.load(folder).summary == json.loads((run / "summary.json").read_text())
    assert [command(own, run).exit_code for own in ("verify", "report", "status")] == [0, 0, 0]
    assert_predicts_as_before(folder)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sites", "num-server-rounds=4"),
        ("lora", "num-server-rounds=4"),
        ("killed", "num-server-rounds=4"),
        ("private-digits", "resume-from=2"),
    ],
)
def test_a_run_resumes_to_the_releases_own_model(name, settings):
    start = resumed(shutil.copytree(name, "copy"), *UP_TO_ROUND_2).weights
    run = resumed(name, settings)
    assert "Resuming after round 2" in run.output
    if "fl-oa-cone" in (run.folder / "settings.toml").read_text():
        # The audit weighs in another way than the release's did, so the steps are only alike.
        steps = run.weights - start, AFTER_ROUND_4[name] - start
        assert torch.cosine_similarity(*steps, dim=0) > 0.8
        assert 1 / 2 < steps[0].norm() / steps[1].norm() < 2
    else:
        assert_close(run.weights, AFTER_ROUND_4[name], ROUNDING)
    assert json.loads((run.folder / "run.json").read_text())["format-version"] == 2
    assert "is the model of round 4" in command("verify", name).output


def test_a_migrated_run_resumes_again():
    assert resumed("killed", "num-server-rounds=3").code == 0
    assert_close(
        resumed("killed", "num-server-rounds=4").weights, AFTER_ROUND_4["killed"], ROUNDING
    )


def test_a_runs_figures_go_on_speaking_of_the_second_class():
    before = Finished(0, "", STORED / "sites").summary["final"]
    run = resumed("sites")
    assert run.summary["positive-class"] == "lives"
    assert run.summary["final"]["f1"] == pytest.approx(before["f1"])
    assert_predicts_as_before("sites")


def test_a_run_on_sites_can_be_compared():
    final = Finished(0, "", STORED / "sites").summary["final"]
    assert command("compare", "sites").exit_code == 0
    whole = json.loads(Path("sites/comparison.json").read_text())["sites"][-1]
    assert whole["federated"]["loss"] == pytest.approx(final["loss"], rel=1e-5)


def test_a_renamed_class_is_refused_and_the_model_kept():
    edit(Path("patients.csv"), "dies", "passes away")
    run = resumed("sites", "num-server-rounds=4")
    assert run.code == 2 and "passes away" in run.output
    assert_predicts_as_before("sites")


def test_its_settings_file_runs_again_with_the_alpha_that_it_had():
    assert command("run", "killed/settings.toml", "output-dir=again").exit_code == 0
    assert "alpha = 10.0" in Path("again/settings.toml").read_text()


def test_a_private_run_keeps_its_account():
    spent = Finished(0, "", STORED / "private").summary["epsilon"]
    more = resumed("private", "num-server-rounds=8")
    assert more.code == 2 and "budget is spent" in more.output
    assert resumed("private").summary["epsilon"] == spent
    assert len(list(Path("private/privacy-accounts").iterdir())) == len(SITES)
    assert_predicts_as_before("private")


def test_a_sweep_keeps_its_cells_and_notes_their_algorithm(sweep):
    done = sweep(Path("sweep.toml").read_text(), folder="sweep", report=True)
    assert (done.code, done.ran) == (0, [])
    noted = [json.loads(path.read_text()) for path in Path("sweep/cells").glob("*/run.json")]
    assert len({own["algorithm"] for own in noted}) == 2


def test_a_private_federation_trains_on_and_its_devices_go_on_paying(make_link):
    folder = Path("federation")
    write_keys(folder)
    write_sealing_key(folder)
    new_certificates(folder / "server", "127.0.0.1")
    assert hash_of(folder / "server/floa-run") in Party(folder / "ash").approved_apps()

    def steps_paid():
        accounts = (json.loads((folder / s / "privacy-account.json").read_text()) for s in SITES)
        return [sum(own["steps"] for own in account["spent"]) for account in accounts]

    assert steps_paid() == [2 * 2] * 3  # rounds times local steps
    edit(folder / "server/settings.toml", "num-server-rounds = 2", "num-server-rounds = 4")
    for site in SITES:  # the step of CHANGELOG.md
        told = command("deploy", "request", folder / site).output.split("way: ")[1].split()[0]
        asked = folder / site / "request.json", f"--fingerprint={told}"
        for party, options in (("server", [f"--replace={site}"]), ("auditor-0", [])):
            assert command("deploy", "approve", folder / party, *asked, *options).exit_code == 0
        assert command("deploy", "accept", folder / site, f"{site}-approved").exit_code == 0
    run = play(make_link, folder)
    assert [(line["admitted"], line["skipped"]) for line in run.lines("metrics")] == [(3, "")] * 4
    assert steps_paid() == [4 * 2] * 3
    verified = command("verify", run.folder, f"--key={public_key('auditor-0', 'signing.key')}")
    assert verified.output.startswith("12 lines and 4 signatures are intact")
