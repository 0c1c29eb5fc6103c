"""The tutorial, in a shell and as written."""

import json
import re

import pandas as pd
import pytest
from browser import chromium, flaws_of, links_and_places
from conftest import PROJECT, free_port
from helpers import command
from sklearn.metrics import roc_auc_score

BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.S)


def unprinted(shown, output):
    """The lines of a page's output that are not in the real one. Figures depend on the CPU."""

    def forms(text):
        return [" ".join(re.sub(r"-?[\d.]*\d", "0", line).split()) for line in text.splitlines()]

    return set(forms(shown)) - {"…", *forms(output)}


@pytest.fixture(scope="module")
def followed(sandbox, tmp_path_factory):
    """The reader's folder, and each output that the page shows beside the real one."""
    folder, outputs = tmp_path_factory.mktemp("tutorial"), []
    for name, kind, body in BLOCK.findall((PROJECT / "docs/tutorial.md").read_text()):
        if name:
            (folder / name).write_text(body)
        elif kind == "sh":
            done = sandbox.run("bash", "-ec", body, cwd=folder)
            assert done.code == 0 and "Warning" not in done.output, done.output
        else:
            outputs.append((body, done.output))
    return folder, outputs


def test_it_prints_what_the_page_shows(followed):
    _, outputs = followed
    assert [unprinted(*own) for own in outputs] == [set()] * 5


def test_its_lessons_hold(followed):
    folder, outputs = followed
    broken, defended = (float(re.search(r"model: accuracy (\d+)", o)[1]) for _, o in outputs[:2])
    assert broken < 30 and defended >= 90
    for run in ("defended", "hospitals"):
        devices = pd.read_csv(folder / f"runs/{run}/devices.csv")
        assert (devices.finding == "suspect").equals(devices.attacker) and devices.attacker.any()
    table = pd.read_csv(folder / "runs/compare/report/accuracy.csv", index_col=0)
    assert (
        table.loc["mine:NotTooLong", "gaussian"] > 90 > 30 > table.loc["mine:NotTooLong", "Worst"]
    )
    assert table.loc["fl-oa-cone", "Worst"] > 90
    predictions = pd.read_csv(folder / "predictions.csv")
    assert (predictions.prediction == predictions.diagnosis).sum() >= 9


@pytest.mark.browser
def test_the_reports_of_its_run_and_its_sweep_are_whole_wide_and_on_a_phone(followed):
    folder, _ = followed
    with chromium() as (page, errors):
        for run in (folder / "runs/defended", folder / "runs/compare"):
            page.goto((run / "report.html").as_uri())
            assert (flaws_of(page), errors) == ([], [])
            links, places = links_and_places(page)
            assert links and links <= places
            named = re.findall(r"report/([\w-]+)((?:\.\w+(?:, )?)+)", page.inner_text("body"))
            files = [stem + suffix for stem, suffixes in named for suffix in suffixes.split(", ")]
            assert "trust-1.csv" in files and all((run / "report" / f).exists() for f in files)


@pytest.mark.deployment
def test_a_consortium_goes_from_files_at_sites_to_predictions_at_sites(sandbox, tmp_path):
    page = (PROJECT / "docs/consortium.md").read_text().replace("8443", str(free_port()))
    outputs = []
    for name, kind, body in BLOCK.findall(page):
        if name:
            (tmp_path / name).write_text(body)
        elif kind == "sh":
            done = sandbox.run("bash", "-ec", body, cwd=tmp_path, timeout=900)
            assert done.code == 0, done.output
            outputs.append(done.output)
        else:
            assert unprinted(body, outputs[-1]) == set()
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert roc_auc_score(predictions.outcome == "ill", predictions["probability ill"]) > 0.84
    summary = json.loads((tmp_path / "federation/server/run/summary.json").read_text())
    assert [own["name"] for own in summary["sites"] if own["auroc"] > 0.7] == [
        "ash",
        "elm",
        "fir",
        "oak",
    ]
    assert "Updates were masked" in outputs[-1] and "is signed by" in outputs[-2]


def test_the_readme_shows_what_its_run_prints(floa):
    (*_, line), (*_, shown), *_ = BLOCK.findall((PROJECT / "README.md").read_text())
    assert unprinted(shown, command(*line.split()[1:]).output) == set()
