"""How a run ends, and what becomes of its model when it goes on."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from federation import edit, play
from helpers import command
from records import patients, saved

import floa_app
from floa_app.runs import trail
from floa_app.runs.failures import failure_of

TABLE = "dataset=t.csv", "label=label", "num-devices=4", "root-size=30"


@pytest.fixture
def finished(floa):
    saved(patients(), Path("t.csv"))
    return floa(*TABLE, "strategy=fedavg")


def go_on(run, *settings):
    return command("run", f"output-dir={run.folder}", "resume=true", *settings)


@pytest.mark.parametrize("rate", [0.6, 30, 1e6])
@pytest.mark.parametrize("strategy", ["fl-oa-cone", "fl-oa", "fltrust", "fedavg", "median"])
def test_a_diverging_run_says_that_it_diverged(floa, strategy, rate):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(200, 1)) + 0.1 * rng.normal(size=(200, 30))
    saved(pd.DataFrame(inputs.round(3)).add_prefix("x").assign(label=inputs.sum(1)), Path("t.csv"))
    run = floa(*TABLE, f"strategy={strategy}", f"learning-rate={rate}", "num-server-rounds=5")
    assert (run.code, run.summary["failure"]) == (1, "diverged"), run.output
    assert "diverged" in run.summary["error"] and "lower learning-rate" in run.summary["error"]
    assert "no valid verdict" not in run.output


def rounds(*skipped, loss=0.5):
    return [{"loss": loss, "round": k, "skipped": why} for k, why in enumerate(skipped, 1)]


@pytest.mark.parametrize(
    ("lines", "first_loss", "kind"),
    [
        (rounds("", "", "x", "x"), 1, None),
        (rounds("", "x", "x"), 1, "stalled"),
        (rounds("x", "x", ""), 1, "stalled"),
        (rounds("", loss=1e9), 1, "diverged"),
        (rounds("", loss=None), 1, "diverged"),
        (rounds("", loss=1e9), 1e10, None),  # targets in large units
        (rounds("", loss=2), 0.01, None),  # from a model that was already good
    ],
)
def test_what_counts_as_a_failure(lines, first_loss, kind):
    failure = failure_of(lines, [], lambda: {"loss": first_loss})
    assert (failure and failure.kind) == kind


def test_a_run_that_skips_most_rounds_is_no_success(floa):
    settings = "strategy=fedavg", "attack=nan", "attack-fraction=1", "attack-start=3"
    run = floa(*settings, "num-server-rounds=5")
    assert (run.code, run.summary["status"], run.summary["failure"]) == (1, "failed", "stalled")
    assert "3 of 5 rounds were skipped" in run.output and "NaN" in run.summary["error"]
    assert floa(*settings, "num-server-rounds=4").summary["status"] == "finished"


def test_the_last_model_stays_usable_until_another_replaces_it(finished):
    before, final = (finished.folder / "model.safetensors").read_bytes(), finished.summary["final"]
    expected = floa_app.load(finished.folder).predict("t.csv")

    def assert_usable(status):
        assert (finished.folder / "model.safetensors").read_bytes() == before
        result = floa_app.load(finished.folder)
        assert [result.summary[key] for key in ("status", "final", "model-round")] == [
            status,
            final,
            3,
        ]
        assert result.predict("t.csv").equals(expected)
        assert "is the model of round 3" in command("verify", finished.folder).output

    going = floa_app.rounds(output_dir=finished.folder, resume=True, num_server_rounds=6)
    next(going)
    assert_usable("resumed")
    going.close()
    assert_usable("failed")
    assert go_on(finished).exit_code == 0
    assert (finished.folder / "model.safetensors").read_bytes() != before
    assert "model-round" not in finished.summary and finished.summary["final"] != final


def test_a_model_that_diverged_does_not_replace_a_good_one(finished):
    before = (finished.folder / "model.safetensors").read_bytes()
    edit(
        finished.folder / "settings.toml",
        "server-learning-rate = 1.0",
        "server-learning-rate = 1e6",
    )
    assert go_on(finished, "num-server-rounds=4").exit_code == 1
    assert (finished.summary["failure"], finished.summary["model-round"]) == ("diverged", 3)
    assert (finished.folder / "model.safetensors").read_bytes() == before


def test_a_deployment_that_goes_on_keeps_its_model_meanwhile(init, make_link):
    folder, seen = init("strategy=fedavg"), []
    run = play(make_link, folder)
    before = (run.folder / "model.safetensors").read_bytes()
    edit(folder / "server/settings.toml", "num-server-rounds = 2", "num-server-rounds = 3")

    def watching(name, behave):
        def watch(*arguments):
            model, summary = (run.folder / "model.safetensors").read_bytes(), run.summary
            seen.append((model == before, summary["model-round"], summary["status"]))
            return behave(*arguments)

        return watch

    assert play(make_link, folder, watching).summary["status"] == "finished"
    assert set(seen) == {(True, 2, "resumed"), (False, 3, "resumed")}  # the second as it delivers


def test_the_log_has_the_hash_of_the_model_file(finished):
    content = (finished.folder / "model.safetensors").read_bytes()
    assert finished.lines("audit")[-1]["model"] == hashlib.sha256(content).hexdigest()


def test_verify_finds_a_swapped_model(finished, floa):
    other = floa(*TABLE, "strategy=fedavg", "seed=1")
    shutil.copy(other.folder / "model.safetensors", finished.folder)
    done = command("verify", finished.folder)
    assert done.exit_code == 1 and "not the model that the log's last line names" in done.output


def test_verify_finds_a_model_whose_classes_were_swapped(finished):
    file = finished.folder / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b"Ill", b"Fat"))
    assert command("verify", finished.folder).exit_code == 1


def test_verify_says_first_that_an_unsigned_log_proves_nothing(finished):
    kept = [
        {key: value for key, value in line.items() if key not in ("line", "hash", "model")}
        for line in finished.lines("audit")
    ]
    head, lines = trail.extend(trail.LogEnd(), kept)
    (finished.folder / "audit.jsonl").write_text("".join(json.dumps(own) + "\n" for own in lines))
    summary = finished.summary | {"audit-hash": head.hash}
    (finished.folder / "summary.json").write_text(json.dumps(summary))
    said = command("verify", finished.folder).output
    assert said.startswith("Nothing is signed") and "intact" not in said
    assert "Not proved: that model.safetensors is this run's" in said


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda frame: frame.replace("Fit", "Well"), "Well"),
        (lambda frame: frame.replace({"Fit": "Ill", "Ill": "Fit"}), "the labels"),
        (lambda frame: frame.replace("Ward 2", "Ward 3"), "'Ward 2' is gone and 'Ward 3' is new"),
        (lambda frame: frame[:-30], "test examples, and has"),
        (lambda frame: frame[::-1], "the order of the examples"),
        (lambda frame: frame.drop(columns="Age"), "age"),
    ],
)
def test_a_run_on_changed_data_is_refused_and_left_as_it_was(floa, change, named):
    saved(patients(), Path("t.csv"))
    run = floa(*TABLE[:2], "site-column=clinic", "root-size=30", "strategy=fedavg")
    before = {path: path.read_bytes() for path in run.folder.glob("[!.]*.*")}
    saved(change(patients()), Path("t.csv"))
    done = go_on(run, "num-server-rounds=5")
    assert done.exit_code == 2 and named.lower() in done.output.lower(), done.output
    assert {path: path.read_bytes() for path in before} == before


def test_a_table_that_was_only_saved_anew_resumes_to_the_same_model(finished, floa):
    whole = floa(*TABLE, "strategy=fedavg", "num-server-rounds=5")
    patients().iloc[:, ::-1].to_csv("t.csv", sep=";", index=False, lineterminator="\r\n")
    assert go_on(finished, "num-server-rounds=5").exit_code == 0
    assert finished.weights.equal(whole.weights)


def test_a_changed_data_frame_is_refused_by_what_changed(floa):
    settings = {"output_dir": "run", "num_devices": 3, "resume": True, "progress": False}
    floa_app.run(dataset=patients(), num_server_rounds=1, **settings)
    with pytest.raises(floa_app.InputError, match=r"(?i)well"):
        floa_app.run(dataset=patients().replace("Fit", "Well"), num_server_rounds=2, **settings)
    assert floa_app.run(dataset=patients(), num_server_rounds=2, **settings).summary["rounds"] == 2
