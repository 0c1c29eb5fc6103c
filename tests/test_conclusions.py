"""What a run's report says first, and its figures beside scikit-learn's and SciPy's."""

import re

import numpy as np
import pandas as pd
import pytest
from browser import PHONE, chromium, flaws_of
from consortium import SITES, patients, succeeds
from scipy.stats import binomtest, bootstrap
from sklearn.metrics import auc, recall_score, roc_auc_score

import floa_app


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    table = pd.concat(patients(400, k).assign(site=name) for k, name in enumerate(SITES))
    test = pd.concat(patients(150, 9 + k).assign(site=name) for k, name in enumerate(SITES))
    folder = tmp_path_factory.mktemp("conclusions") / "run"
    threat = {"attack": "label-flip", "attack_sites": "fir", "num_server_rounds": 25}
    data = {"dataset": table, "test_dataset": test, "label": "outcome", "site_column": "site"}
    result = floa_app.run(**data, **threat, output_dir=folder, progress=False)
    is_positive = test.outcome == (positive := result.summary["positive-class"])
    chances = result.predict(test, probabilities=True)[positive].to_numpy()
    said = succeeds("report", folder)
    return folder, said, is_positive.to_numpy(), chances, (result.predict(test) == positive)


def test_it_opens_with_the_suspect_the_cases_found_and_the_trivial_model(hospitals):
    _, said, actual, _, predicted = hospitals
    assert said.startswith("Suspects: The audit suspects 1 of 4 sites: fir.")
    assert f"finds {recall_score(actual, predicted):.0%} of the {actual.sum()} test cases" in said
    assert f"({100 * max(actual.mean(), 1 - actual.mean()):.1f}%)" in said
    assert "sites have a higher AUROC" in said and "The server saw each site's updates" in said


def test_the_curves_the_intervals_and_the_columns(hospitals):
    folder, _, actual, chances, predicted = hospitals
    roc = pd.read_csv(folder / "report/roc.csv")
    assert auc(*roc.to_numpy().T) == pytest.approx(roc_auc_score(actual, chances), abs=0.002)
    table = pd.read_csv(folder / "report/model.csv", index_col=0)["95% interval"]
    ours = {
        name: [*map(float, table[name].split(" to "))] for name in ("AUROC", "Test accuracy (%)")
    }
    theirs = bootstrap(
        (actual, chances),
        roc_auc_score,
        n_resamples=300,
        paired=True,
        vectorized=False,
        method="percentile",
        random_state=0,
    )
    assert ours["AUROC"] == pytest.approx([*theirs.confidence_interval], abs=0.012)
    wilson = binomtest(int((actual == predicted).sum()), len(actual)).proportion_ci(method="wilson")
    assert ours["Test accuracy (%)"] == pytest.approx([100 * own for own in wilson], abs=0.06)
    assert {*pd.read_csv(folder / "report/importance.csv").column[:3]} == {
        "age",
        "pressure",
        "smoker",
    }
    calibration = pd.read_csv(folder / "report/calibration.csv").to_numpy()
    assert np.mean(calibration[:, 1]) == pytest.approx(actual.mean(), abs=0.03)


def test_a_sites_report_has_nothing_about_the_others(hospitals):
    folder = hospitals[0]
    assert "this site" in succeeds("report", folder, "--site", "Elm")
    page = re.sub(r"base64,[^\"]*", "", (folder / "report-elm.html").read_text())
    texts = [page, *(own.read_text() for own in (folder / "report-elm").glob("*.csv"))]
    assert not re.search(r"\b(ash|fir|oak)\b", " ".join(texts))


def test_a_run_that_still_goes_on_has_a_report(floa):
    steps = floa_app.rounds(num_server_rounds=9, output_dir="going", progress=False)
    next(steps), next(steps)
    assert "still going, after 2 of 9 rounds" in succeeds("report", "going")
    steps.close()


@pytest.mark.browser
def test_the_conclusion_fills_a_phones_first_screen_and_no_table_scrolls(hospitals):
    with chromium() as (page, errors):
        page.goto((hospitals[0] / "report.html").as_uri())
        assert (flaws_of(page), errors) == ([], [])
        page.set_viewport_size(PHONE)
        box = page.locator("#conclusion").bounding_box()
        assert box["y"] + box["height"] < PHONE["height"]
        every = "[...document.querySelectorAll('.scroll')]"
        wide = f"{every}.filter(e => e.scrollWidth > e.clientWidth + 1)"
        assert page.evaluate(f"{wide}.map(e => e.firstChild.id)") == []
