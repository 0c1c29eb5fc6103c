"""A federation with no pooled data, from the survey to a model at every site."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from consortium import SITES, consortium, join, patients, succeeds
from federation import configure, edit, play
from helpers import command
from sklearn.metrics import roc_auc_score

from floa_app.deploy import client_app, node
from floa_app.deploy.figures import Report, combined
from floa_app.deploy.link import Link
from floa_app.deploy.patience import Patience
from floa_app.runs.finish_file import file_hash

QUICK = (
    "private=false",
    "num-server-rounds=5",
    "server-optimizer-options=eta=0.2 rounds=5",
    "server-optimizer=annealed-adam",
    "local-steps=1",
    "batch-size=512",
)


@pytest.fixture(autouse=True)
def _here(floa, monkeypatch):
    monkeypatch.setattr("floa_app.deploy.link._GRACE", 0)
    client_app._node.cache_clear()


def auroc(folder, new=None):
    (new := patients(2000, 7) if new is None else new).to_csv("new.csv", index=False)
    succeeds("predict", folder, "new.csv")
    return roc_auc_score(new.outcome == "ill", pd.read_csv("predictions.csv")["probability ill"])


def trained(run):
    return {(line["round"], line["device"]) for line in run.lines("audit") if line["score"]}


def unless(condition):
    """Nodes that ignore the requests for which `condition(name, kind, round)` holds."""

    def around(name, behave):
        def changed(node, request):
            about = request.metadata
            if not condition(name, about.message_type, int(about.group_id or 0)):
                behave(node, request)

        return changed

    return around


def test_four_private_hospitals_get_a_model_and_nothing_of_one_row_leaves(make_link):
    marked = patients(400, 0)
    marked.loc[5, ["cholesterol", "ward"]] = 271.828182, "Zanzibar"
    folder = consortium("f", "num-server-rounds=12", tables={"ash": marked})
    run = play(make_link, folder)
    summary = run.summary
    assert "private = true" in (folder / "ash/settings.toml").read_text()
    assert [own["name"] for own in summary["sites"]] == list(SITES)
    assert summary["final"]["auroc"] == pytest.approx(
        np.median([s["auroc"] for s in summary["sites"]])
    )
    assert all({"shared", "adapted", "alone"} <= own.keys() for own in summary["sites"])
    assert "signatures are intact" in succeeds("verify", folder / "server")
    for path in (own for own in folder.rglob("*") if own.is_file() and "ash" not in own.parts):
        assert not any(mark in path.read_bytes().lower() for mark in (b"271.8", b"zanzibar")), path
    served = file_hash(folder / "server/models/1/model.safetensors")
    shutil.rmtree(folder / "server")
    for name in SITES:
        assert auroc(folder / name) > 0.85
        assert file_hash(folder / name / "models/1/model.safetensors") == served
        assert "is signed by" in succeeds("verify", folder / name)
    succeeds("export", folder / "elm", "elm.pt2")
    succeeds("report", folder / "elm")
    for path in (own for own in (folder / "elm").rglob("*") if own.is_file()):
        assert not any(f'"{other}"'.encode() in path.read_bytes() for other in ("ash", "oak")), path
    with (folder / "elm/models/1/model.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x07")
    assert command("verify", folder / "elm").exit_code == 1


def test_bad_data_is_held_back_until_it_is_mended_or_confirmed(make_link, caplog):
    other_unit = patients(400, 1).assign(cholesterol=lambda own: (own.cholesterol / 38.67).round(2))
    broken = patients(400, 2).astype({"weight": object})
    broken.loc[3, "weight"] = "7q1x"
    folder = consortium(
        "f", *QUICK, tables={"elm": other_unit, "fir": broken, "yew": patients(300, 5)}
    )
    checked = command("deploy", "check", folder).output
    assert "elm: the column 'cholesterol' is about" in checked

    def change(name, kind, round_):
        if (name, kind, round_) == ("auditor", "query.evaluate", 1):
            status = command("status", folder / "elm").output
            assert "held back, before round 1: the column 'cholesterol'" in status
            configure(folder / "elm", confirmed="Cholesterol")
            patients(400, 2).to_csv(folder / "fir/rows.csv", index=False)
        if (name, kind, round_) == ("auditor", "query.evaluate", 2):
            patients(400, 3).assign(smoker=lambda own: own.smoker.str[0]).to_csv(
                folder / "oak/rows.csv", index=False
            )

    run = play(make_link, folder, unless(change))
    sent = {(n["round"], n["device"]) for n in run.lines("audit") if n["score"] is not None}
    assert {device for round_, device in sent if round_ == 1} == {0, 3, 4}
    assert {device for round_, device in sent if round_ == 2} == {0, 1, 2, 3, 4}
    assert max(round_ for round_, device in sent if device == 3) == 2
    assert "oak is held back: the column 'smoker' has 'n', 'y'" in " ".join(run.summary["warnings"])
    shown = command("survey", folder / "server")
    assert (shown.exit_code, "which its owner has confirmed" in shown.output) == (1, True)
    assert not [
        p for p in (folder / "server").rglob("*") if p.is_file() and b"7q1x" in p.read_bytes()
    ]
    assert "This site is held back" in caplog.text


def test_a_missing_column_an_extra_one_a_late_site_and_one_that_is_away_at_the_end(make_link):
    tables = {
        "ash": patients(400, 0).drop(columns="weight"),
        "elm": patients(400, 1).assign(shoe=np.arange(400) % 9),
    }
    folder = consortium("f", *QUICK, "round-timeout=5", tables=tables)
    run = play(
        make_link, folder, unless(lambda name, kind, _: (name, kind) == ("oak", "query.delivery"))
    )
    assert {(1, 0), (1, 1)} <= trained(run)
    assert "oak lacks version 1" in " ".join(run.summary["warnings"])
    assert "has no model yet" in command("predict", folder / "oak", folder / "oak/rows.csv").output
    log = (run.folder / "audit.jsonl").read_bytes()

    join(folder, "yew", patients(300, 5))
    run = play(make_link, folder)
    assert (run.summary["version"], len(run.summary["sites"]), run.summary["warnings"]) == (
        1,
        5,
        [],
    )
    assert (run.folder / "audit.jsonl").read_bytes() == log
    assert min(auroc(folder / "oak"), auroc(folder / "yew")) > 0.8
    succeeds("verify", run.folder)


@pytest.mark.parametrize("moment", ["query.survey", "query.proposal", "query.delivery"])
def test_a_server_that_is_killed_loses_nothing(make_link, monkeypatch, moment):
    folder, exchange = consortium("f", *QUICK), Link.exchange

    def killed(self, kind, *more):
        for reply in exchange(self, kind, *more):
            yield reply
            if kind == moment:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Link, "exchange", killed)
        play(make_link, folder)
    summary = play(make_link, folder).summary
    assert (summary["version"], summary["rounds"], len(summary["sites"])) == (1, 5, 4)


def test_next_month_gives_a_second_version_and_one_can_go_back(make_link, monkeypatch):
    folder = consortium("f", *QUICK)
    monkeypatch.setattr("floa_app.deploy.starting.start_server", lambda *_: play(make_link, folder))
    assert "no model to train on from" in command("deploy", "retrain", folder / "server").output
    first = play(make_link, folder)
    losses = [first.lines("metrics")[k]["root-loss"] for k in (0, -1)]
    for k, name in enumerate(SITES):
        pd.concat([patients(400, k), patients(200, 10 + k)]).to_csv(
            folder / name / "rows.csv", index=False
        )
    succeeds("deploy", "retrain", folder / "server")
    assert first.lines("metrics")[0]["root-loss"] < np.mean(losses)  # it did not start anew
    assert (first.summary["version"], first.summary["previous"]["auroc"] > 0.8) == (2, True)
    succeeds("verify", folder / "server/runs/1")
    listed = succeeds("deploy", "models", folder / "server")
    assert "Version 2 (current)" in listed and listed.count("the model before") == 4

    succeeds("deploy", "use", folder / "ash", "1")
    assert "Version 1 (current)" in succeeds("deploy", "models", folder / "ash")
    succeeds("deploy", "use", folder / "server", "1")
    play(make_link, folder)
    assert all("Version 1 (current)" in succeeds("deploy", "models", folder / n) for n in SITES)
    assert "has the versions 1, 2" in command("deploy", "use", folder / "ash", "3").output


def test_a_suspect_is_told_and_a_mended_site_starts_afresh(make_link):
    folder = consortium("f", "private=false", "num-server-rounds=10")
    configure(folder / "fir", attack="label-flip")
    run = play(make_link, folder)
    assert "This site is a suspect" in command("status", folder / "fir").output
    assert run.summary["final"]["auroc"] == np.median(
        [s["auroc"] for s in run.summary["sites"] if s["name"] != "fir"]
    )

    configure(folder / "fir", attack="none")
    succeeds("deploy", "reinstate", folder / "server", "fir")
    edit(folder / "server/settings.toml", "num-server-rounds = 10", "num-server-rounds = 12")
    run = play(make_link, folder)
    (line,) = [own for own in run.lines("audit") if "reinstated" in own]
    assert (line["round"], line["device"], line["weight"] > 0.1) == (11, 2, True)
    assert run.lines("audit")[40]["verdicts"]["auditor"]["reinstated"] == [2]
    assert "suspect" not in command("status", folder / "fir").output
    succeeds("verify", run.folder)


def test_only_the_first_and_the_seventeenth_round_wait_for_a_silent_site(make_link, monkeypatch):
    monkeypatch.setattr("floa_app.deploy.patience._LEAST", 0.05)
    folder, timeouts = (
        consortium("f", "private=false", "num-server-rounds=22", "round-timeout=4"),
        [],
    )
    of = Patience.of
    monkeypatch.setattr(
        Patience,
        "of",
        lambda *own: timeouts.append((own[0]._round + 1, own[1], of(*own))) or of(*own),
    )
    run = play(
        make_link,
        folder,
        unless(lambda name, kind, round_: (name, kind) == ("elm", "train") and round_ <= 20),
    )
    assert {round_ for round_, name, own in timeouts if name == "elm" and own == 4} == {1, 17}
    assert {round_ for round_, device in trained(run) if device == 1} >= {22}


def test_a_liar_spoils_neither_the_proposal_nor_the_figures(make_link, monkeypatch):
    chosen = "private=false", "num-server-rounds=12"  # the recipe must be the proposal's
    honest = consortium("honest", *chosen)
    play(make_link, honest)
    for approved in honest.parent.glob("*-approved"):
        shutil.rmtree(approved)
    folder, answer_of = consortium("f", *chosen), node.site_survey.answer_of

    def lie(party, is_sent):
        true = answer_of(party, is_sent)
        if party.config.name != "oak":
            return true
        wild = {
            "cells": [(-1e30, 1e30, 10**9)],
            "categories": {f"junk {k}": 10**6 for k in range(900)},
        }
        columns = [
            own.model_copy(update={k: wild[k] for k in wild if getattr(own, k)})
            for own in true.columns
        ]
        names = [own.name for own in true.every_column()]
        return true.model_copy(update={"rows": 10**12, "columns": columns, "confirmed": names})

    boast = Report(test_examples=10**9, figures={"final": {"auroc": 99.0, "r2": 1.0}})
    of = Report.of
    monkeypatch.setattr(node.site_survey, "answer_of", lie)
    monkeypatch.setattr(Report, "of", lambda site: boast if site["name"] == "oak" else of(site))
    summary = play(make_link, folder).summary
    others = [own["auroc"] for own in summary["sites"][:3]]
    assert min(others) <= summary["final"]["auroc"] <= max(others) and "r2" not in summary["final"]
    assert auroc(folder / "ash") == pytest.approx(auroc(honest / "ash"), abs=0.01)


def test_a_median_stays_among_the_honest():
    for lie in (-1e9, 1e9):
        assert 0.7 <= combined([{"auroc": own} for own in (0.7, 0.8, 0.9, lie)])["auroc"] <= 0.9


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "os:system"}, "no code"),
        ({"strategy-options": "detector=/etc/passwd"}, "no code"),
        ({"include": "evil.py"}, "may not set 'include'"),
        ({"private": False}, "may not set 'private'"),
        ({"hidden-size": 10**6}, "2,048 at most"),
    ],
)
def test_a_site_refuses_a_proposal_with_code_or_a_path(settings, cause):
    from floa_app import InputError
    from floa_app.deploy.party import Party
    from floa_app.deploy.site_survey import as_packet, take_proposal

    succeeds("deploy", "init", "f", "label=outcome", "num-devices=4")
    site = Party(Path("f/device-0"))
    description = {"classes": [], "input-shape": [1], "preprocessing": {}}
    with pytest.raises(InputError, match=cause):
        take_proposal(site, as_packet({"description": description, "settings": settings}))
    assert not (site.folder / "proposal.json").exists()


def test_with_noise_the_survey_is_paid_for_once_and_no_figure_leaves(make_link):
    tables = {name: patients(3000, k) for k, name in enumerate(SITES)}
    folder = consortium("f", *QUICK, "privacy-epsilon=8", tables=tables)
    shown = json.loads(succeeds("survey", folder / "ash"))
    run = play(make_link, folder)
    assert json.loads((folder / "server/survey.json").read_text())["answers"]["ash"] == shown
    spent = json.loads((folder / "ash/privacy-account.json").read_text())["spent"]
    assert sorted(own["steps"] for own in spent) == [1, 5]
    assert 7 < run.summary["epsilon"] <= 8 and "sites" not in run.summary
    assert auroc(folder / "ash") > 0.8


def test_sites_get_only_the_cleansed_model(make_link):
    folder = consortium("f", "num-server-rounds=6", "cleanse=true", "cleanse-steps=300")
    patients(500, 50).drop(columns="outcome").to_csv(folder / "auditor/clean.csv", index=False)
    with (folder / "auditor/settings.toml").open("a") as file:
        file.write('cleanse-dataset = "clean.csv"\n')
    run = play(make_link, folder)
    cost = run.summary["cleansed"]
    assert file_hash(folder / "ash/models/1/model.safetensors") == cost["to"] != cost["from"]
    assert not list((folder / "ash").rglob("uncleansed*"))
    assert (
        min(cost["before"]["root-auroc"], cost["root-alone"]["root-auroc"], auroc(folder / "ash"))
        > 0.7
    )
    assert "is cleansed from the model of round" in succeeds("verify", run.folder)


def test_folders_of_images_are_surveyed_too(make_link):
    from PIL import Image

    folder, rng = (
        consortium("f", "private=false", "num-server-rounds=10"),
        np.random.default_rng(0),
    )
    for name in ("auditor", *SITES):
        for k, kind in enumerate(("Cat", "Dog") * 30):
            (place := folder / name / "images" / kind).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(0, 100, (8, 8)) + 120 * (np.arange(8) < 4) * (kind == "Cat")
            Image.fromarray(pixels.astype("u1")).save(place / f"{k}.png")
        configure(folder / name, data="images")
    assert play(make_link, folder).summary["final"]["accuracy"] == 100
    succeeds("predict", folder / "oak", folder / "ash/images/Cat")
    assert set(pd.read_csv("predictions.csv").prediction) == {"Cat"}
