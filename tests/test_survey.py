"""The survey: what leaves a site, which faults it names, and that a difference is none."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from consortium import SITES, patients
from helpers import command
from hypothesis import given
from hypothesis import strategies as st

from floa_app.data.survey.answer import Counts
from floa_app.data.survey.counting import Counting, NoisyCounting
from floa_app.data.survey.spread import Spread
from strategies.private.keystream import Keystream, repeatable_seed

SETTINGS = "sites=sites", "label=outcome"
FAULTS = {
    "another unit": ("weight", lambda t: t.assign(weight=(t.weight * 2.2).round(1))),
    "swapped with": ("age", lambda t: t.rename(columns={"age": "pressure", "pressure": "age"})),
    "another spelling": ("ward", lambda t: t.replace({"North": "Nord"})),
    "another coding": ("smoker", lambda t: t.assign(smoker=(t.smoker == "Yes").astype(int))),
    "stand-in for missing": ("age", lambda t: t.assign(age=t.age.mask(t.index % 20 == 0, 999))),
}


def write_sites(change=lambda table: table, **options):
    Path("sites").mkdir()
    for k, name in enumerate(SITES):
        table = patients(300, k)
        (change(table) if name == "fir" else table).to_csv(
            f"sites/{name}.csv", index=False, **options
        )


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named_and_its_site_does_not_train_until_it_is_confirmed(floa, words):
    column, change = FAULTS[words]
    write_sites(change, sep=";", decimal=",")
    shown = command("survey", *SETTINGS)
    (line,) = [own for own in shown.output.splitlines() if "held back" in own]
    assert shown.exit_code == 1 and line.startswith(f"fir is held back: the column '{column}'")
    assert words in line
    run = floa(*SETTINGS, "num-server-rounds=1")
    assert run.output.index("fir is held back") < run.output.index("round 1/1")
    assert [own["name"] for own in run.summary["sites"]] == ["ash", "elm", "oak"]
    assert command("survey", *SETTINGS, f"confirmed=ash:{column}").exit_code == 1
    assert command("survey", *SETTINGS, f"confirmed=FIR:{column}, pressure").exit_code == 0


def test_age_bands_and_a_site_of_smokers_are_no_faults(floa):
    table = patients(3000, 0)
    table["site"] = pd.cut(table.age, [0, 40, 55, 70, 200], labels=SITES)
    table.loc[table.site == "elm", "smoker"] = "Yes"
    table.to_csv("all.csv", index=False)
    shown = command("survey", "dataset=all.csv", "label=outcome", "site-column=site")
    assert (shown.exit_code, "No site is held back" in shown.output) == (0, True)


def test_a_childrens_hospital_has_no_other_unit(floa):
    write_sites(lambda table: table.assign(age=1 + table.index % 17))
    assert command("survey", *SETTINGS).exit_code == 0


def test_a_run_without_its_faulty_site_resumes(floa):
    table = pd.concat(patients(200, k).assign(site=name) for k, name in enumerate(SITES))
    table.assign(weight=table.weight.mask(table.site == "ash", table.weight * 1000)).to_csv(
        "all.csv", index=False
    )
    run = floa("dataset=all.csv", "label=outcome", "site-column=site")
    assert (
        command("run", f"output-dir={run.folder}", "resume=true", "num-server-rounds=4").exit_code
        == 0
    )
    assert len(run.summary["sites"]) == 3 and command("survey", run.folder).exit_code == 1


@given(
    st.lists(st.integers(-30, 30).map(lambda own: 1.7**own) | st.floats(-1e6, 1e6), max_size=300)
)
def test_every_cell_has_five_values_and_tells_their_number_roughly(values):
    values = np.array(values)
    for low, high, count in Counting().cells(values):
        rounded = values if low == high else values.astype(np.float32)
        assert count % 5 == 0 and ((rounded >= low) & (rounded <= high)).sum() >= max(5, count - 2)


def test_the_cells_give_the_quartiles():
    values = np.random.default_rng(0).normal(2013, 3, 2000)
    points = Spread(Counts(name="year", kind="number", cells=Counting().cells(values))).points
    ranks = [0.25, 0.5, 0.75]
    assert np.quantile(points, ranks) == pytest.approx(np.quantile(values, ranks), abs=0.2)


def test_a_rare_category_is_not_told_with_noise_or_without():
    values = ["common"] * 1000 + [f"rare {k}" for k in range(2000) for _ in range(k % 4 + 1)]
    assert Counting().categories(values) == {"common": 1000}
    told = [
        NoisyCounting(20, 1e-9, Keystream(repeatable_seed(k))).categories(values[:1100])
        for k in range(60)
    ]
    assert all(own.keys() == {"common"} for own in told)
    assert np.std([own["common"] for own in told]) == pytest.approx(20, rel=0.25)


def test_one_persons_many_visits_make_no_value_common(floa):
    from floa_app.assembly.survey import describe
    from floa_app.settings.model import validate

    table = patients(100, 0).assign(patient=range(100))
    table.loc[0, ["ward", "weight"]] = "Isolation", 191.5
    pd.concat([table, *[table[:1]] * 30]).to_csv("visits.csv", index=False)
    told = describe(validate({"label": "outcome", "group-column": "patient"}), Path("visits.csv"))
    assert not any(mark in told.model_dump_json().lower() for mark in ("isolation", "191"))
