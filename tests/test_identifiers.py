"""Names, ids and row numbers are no inputs, and one person's rows stay together."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import command
from records import saved

from floa_app.assembly.experiment import assemble
from floa_app.data.loading import load_data
from floa_app.settings.model import validate
from floa_app.support.errors import InputError

PEOPLE, VISITS = 60, 6
ROWS = PEOPLE * VISITS
WORDS = [a + b + c for a in ("Ka", "Lo", "Mi", "Nu") for b in "bdgrs" for c in ("an", "el", "is")]
DRAWN = np.random.default_rng(1)
FORMS = {
    "names": [f"{WORDS[k % 9]} {WORDS[k]}son" for k in range(PEOPLE)],
    "first names": WORDS,
    "addresses": [f"{word.lower()}@example.org" for word in WORDS],
    "serial codes": [f"P-{7 * k}" for k in range(PEOPLE)],
    "hashes": [DRAWN.bytes(6).hex() for _ in range(PEOPLE)],
    "phones": [f"555-01{k:02}-{k * 37 % 90 + 10}" for k in range(PEOPLE)],
    "counted": list(range(1, PEOPLE + 1)),
    "long numbers": DRAWN.integers(10**8, 10**9, PEOPLE).tolist(),
}


def settings_of(**given):
    plain = {"model": "mlp", "root": "iid"}  # so that a person can be read from the inputs
    return validate(plain | {k.replace("_", "-"): str(v) for k, v in given.items()})


def visits(seed=0, each=VISITS, **columns):
    """Each person's label is a coin flip. `weight` tells who a row is, so tests can follow it."""
    rng, person = np.random.default_rng(seed), np.repeat(np.arange(PEOPLE), each)
    return pd.DataFrame(
        {name: np.array(values, object)[person] for name, values in columns.items()}
        | {"pulse": rng.normal(size=len(person)), "weight": person + rng.random(len(person)) / 4}
        | {"label": rng.choice(["yes", "no"], PEOPLE)[person]}
    )


@pytest.fixture
def read(tmp_path):
    def load(frame, **given):
        return load_data(settings_of(dataset=saved(frame, tmp_path / "t.csv"), **given))

    return load


def inputs_of(data):
    return [own["name"] for own in data.preprocessing["features"]]


def people_in(inputs, preprocessing):
    weight = preprocessing["features"][-1]
    return set(np.round(np.asarray(inputs)[:, -1] * weight["std"] + weight["mean"]).astype(int))


def assert_apart(*sides):
    assert all(sides)
    assert sorted(person for side in sides for person in side) == list(range(PEOPLE))


def sides_of(data):
    return [people_in(part.inputs, data.preprocessing) for part in (data.train, data.test)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("title", "order"),
    [("Patient", "by person"), ("c3", "by person"), ("c3", "shuffled"), ("c3", "by label")],
)
def test_people_are_no_input_and_are_tested_or_trained(read, form, title, order):
    frame = visits(**{title: FORMS[form]})
    orders = {
        "shuffled": frame.sample(frac=1, random_state=0),
        "by label": frame.sort_values("label"),
    }
    data = read(orders.get(order, frame))
    assert inputs_of(data) == ["pulse", "weight"]
    assert_apart(*sides_of(data))
    assert len(data.test.targets) == ROWS / 5


@pytest.mark.parametrize("form", ["first names", "counted"])
@pytest.mark.parametrize("title", ["CustomerID", "e-mail", "subject_no", "Name"])
@pytest.mark.parametrize("each", [1, VISITS])
def test_a_telling_name_is_enough_when_the_label_changes_from_row_to_row(read, form, title, each):
    frame = visits(each=each, **{title: FORMS[form]})
    data = read(frame.assign(label=np.resize(["yes", "no"], len(frame))))
    assert inputs_of(data) == ["pulse", "weight"]
    assert_apart(*sides_of(data))


def test_ids_are_found_for_a_regression_and_when_they_are_sorted_by_class(read):
    frame = visits(c3=FORMS["counted"])
    own = np.random.default_rng(0).normal(size=PEOPLE)[frame.c3.astype(int) - 1]
    for label in (own + frame.pulse / 5, np.where(frame.c3 <= 30, "case", "control")):
        assert_apart(*sides_of(read(frame.assign(label=label))))


def test_every_column_of_a_person_goes_and_a_name_in_parts_groups_the_rows(read):
    first, last = [WORDS[k % 6] for k in range(PEOPLE)], [WORDS[k // 6] for k in range(PEOPLE)]
    income = (DRAWN.integers(20_000, 90_000, PEOPLE)).tolist()
    data = read(visits(first_name=first, Surname=last, c1=FORMS["counted"], c2=income))
    assert inputs_of(data) == ["c2", "pulse", "weight"]
    assert (data.preprocessing["groups"], len(sides_of(data)[1])) == (["first_name", "surname"], 12)


def test_a_person_is_one_however_spelt_and_rows_without_one_are_no_group(read):
    frame = visits(patient=[f"{k:03}" for k in range(PEOPLE)])
    frame.loc[::2, "patient"] = frame.patient[::2].astype(int).astype(str)
    assert_apart(*sides_of(read(frame)))
    frame.loc[:119, "patient"] = ["", "unknown"] * 60
    assert np.bincount(read(frame).row_groups).max() == VISITS


def real_columns(seed):
    rng = np.random.default_rng(seed)
    return {
        "country": rng.choice(WORDS[:40], ROWS),
        "Diagnosis code": rng.choice([f"D{k:03}" for k in range(40)], ROWS),
        "job title": rng.choice(FORMS["names"][:30], ROWS),
        "product_id": rng.integers(1, 40, ROWS),
        "customer": rng.choice(["new", "returning"], ROWS),
        "age": rng.integers(18, 90, ROWS),
        "year": np.repeat(np.arange(1960, 2020), 6),
        "timestamp": 1_700_000_000 + 60 * np.arange(ROWS),
        "c1": rng.integers(18, 90, ROWS),
        "c2": rng.lognormal(10, 1, ROWS).round(),
        "c3": rng.normal(size=ROWS),
        "c4": np.resize(np.arange(3, 26), ROWS),
        "c5": rng.choice(WORDS[:8], ROWS),
    }


@pytest.mark.parametrize("name", real_columns(0))
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_real_input_stays_even_if_it_decides_the_label(read, name, is_sorted):
    frame = pd.DataFrame(real_columns(0))
    frame["label"] = frame[name].rank(method="dense") > frame[name].nunique() / 2
    data = read(frame.sort_values(name) if is_sorted else frame)
    assert inputs_of(data) == sorted(own.lower() for own in real_columns(0))
    assert data.row_groups is None


def test_of_a_thousand_counts_none_is_taken_for_ids(read):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(4, 2, 1000).clip(1) * rng.gamma(4, 0.25, (200, 1000)))
    frame = pd.DataFrame(counts).add_prefix("g").assign(label=np.arange(200) < 20)
    assert len(inputs_of(read(frame))) == 1000


@pytest.mark.parametrize("setting", ["keep_columns", "categorical_columns"])
def test_a_column_that_is_asked_for_is_an_input(read, setting):
    data = read(visits(patient=FORMS["names"]), **{setting: "Patient"})
    assert (inputs_of(data), data.row_groups) == (["patient", "pulse", "weight"], None)


def built(tmp_path, frame, **given):
    return assemble(settings_of(dataset=saved(frame, tmp_path / "t.csv"), attack="none", **given))


def parts_of(experiment, *parts):
    data = experiment.data
    return [people_in(data.train.inputs[rows], data.preprocessing) for rows in parts]


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "two-class"])
@pytest.mark.parametrize("root", ["iid", "partition", "all-class", "two-class"])
def test_a_named_group_is_on_one_side_of_every_split(tmp_path, partition, root):
    frame = visits(ward=[k + 0.5 for k in range(PEOPLE)]).sample(frac=0.8, random_state=0)
    given = {"partition": partition, "root": root, "validation_fraction": 0.2, "num_devices": 8}
    experiment = built(tmp_path, frame, group_column="ward", root_size=50, **given)
    split = experiment.split
    parts = split.root, split.validation, *split.devices
    assert_apart(sides_of(experiment.data)[1], *parts_of(experiment, *parts))
    assert sum(map(len, parts)) + len(experiment.data.test.targets) == len(frame)


@pytest.mark.parametrize("as_files", [False, True])
def test_a_person_at_two_sites_is_on_one_side_and_each_row_at_its_site(tmp_path, as_files):
    frame = visits(patient=FORMS["names"])
    frame["pulse"] = site = (frame.weight // 20 + (frame.index % 6 == 5)) % 3
    for name, own in frame.groupby(site):
        saved(own, tmp_path / f"sites/{name:.0f}.csv")
    given = {"validation_fraction": 0.1, "root_size": 30}
    experiment = (
        assemble(settings_of(sites=tmp_path / "sites", **given))
        if as_files
        else built(tmp_path, frame.assign(site=site), site_column="site", **given)
    )
    split, data = experiment.split, experiment.data
    parts = split.root, split.validation, np.concatenate(split.devices)
    assert_apart(sides_of(data)[1], *parts_of(experiment, *parts))
    assert [len(data.train.inputs[rows, 0].unique()) for rows in split.devices] == [1, 1, 1]
    assert (len(split.root), set(data.sites.of_test)) == (30, {0, 1, 2})


def test_where_each_site_is_one_person_it_is_tested_on_its_own_rows(read):
    frame = visits(site=FORMS["counted"], name=FORMS["names"])
    data = read(frame, site_column="site")
    assert (inputs_of(data), len(sides_of(data)[1])) == (["pulse", "weight"], PEOPLE)
    assert_apart(*sides_of(read(frame, site_column="site", group_column="site")))


def test_too_few_people_or_a_contradiction_is_named(tmp_path):
    frame = visits(patient=FORMS["names"])
    assert len(built(tmp_path, frame, num_devices=47).split.root) == VISITS
    with pytest.raises(InputError, match=r"48 people or groups.*lower num-devices"):
        built(tmp_path, frame, num_devices=48)
    with pytest.raises(InputError, match="2 people or groups, too few"):
        built(tmp_path, frame, group_column="label")
    with pytest.raises(InputError, match="in both keep-columns and group-column"):
        built(tmp_path, frame, group_column="patient", keep_columns="patient")
    with pytest.raises(InputError, match="did you mean 'patient'"):
        built(tmp_path, frame, keep_columns="patent")


def test_a_test_set_of_known_people_is_pointed_out(read, tmp_path):
    frame = visits(patient=FORMS["names"])
    data = read(frame[:300], test_dataset=saved(frame[297:], tmp_path / "test.csv"))
    assert "3 of the 63 rows that you gave for testing" in data.warnings[-1]


def test_no_name_is_in_anything_that_is_written(floa, tmp_path):
    frame = visits(patient=FORMS["names"])
    frame.insert(0, "job", np.resize(["Nurse", "Baker"], ROWS))
    frame.loc[0:200:50, "job"] = ["Astronaut", "Astronaut", "Falconer", "Falconer", "Falconer"]
    frame.loc[frame.weight // 1 % 20 == 9, "job"] = "Mayor"  # 18 rows, but of three people
    data = f"dataset={saved(frame, tmp_path / 'in/t.csv')}"
    run = floa(data, "num-devices=4", "strategy=fedavg")
    for file in ("model.pt2", "model.onnx"):
        assert command("export", run.folder, run.folder / file).exit_code == 0
    assert command("report", run.folder).exit_code == 0
    federation = "num-devices=4", "private=false", "--split-data"
    assert command("deploy", "init", "f", data, *federation).exit_code == 0
    files = [own for top in (run.folder, Path("f")) for own in top.rglob("*") if own.is_file()]
    written = b"".join(own.read_bytes() for own in files).lower() + run.output.lower().encode()
    assert b"baker" in written
    for name in [*FORMS["names"], "Astronaut", "Falconer", "Mayor"]:
        assert name.lower().encode() not in written
    how = json.loads(Path("f/server/schema.json").read_text())["preprocessing"]
    assert_apart(*(people_in(np.load(own)["inputs"], how) for own in Path("f").glob("*/*.npz")))


def test_stored_ids_that_are_too_long_for_a_float_are_kept_apart(tmp_path):
    frame = visits(user_id=[10**17 + k for k in range(PEOPLE)]).astype({"user_id": "int64"})
    frame.to_parquet(path := tmp_path / "t.parquet")
    data = load_data(settings_of(dataset=path))
    assert inputs_of(data) == ["pulse", "weight"]
    assert_apart(*sides_of(data))


COUNT = 300
GAPS = 40_000 + np.random.default_rng(2).integers(1, 25, COUNT).cumsum()
NUMBERS = {
    "from 0": np.arange(COUNT),
    "with gaps": GAPS,
    "descending": GAPS[::-1],
    "as floats": np.arange(COUNT) + 1.0,
    "in tens": 10 * np.arange(COUNT),
    "in batches": np.arange(COUNT) % 100 + 10_000 * (np.arange(COUNT) // 100),
    "with a prefix": [f"R-{k}" for k in GAPS],
    "with blanks": np.where(np.arange(COUNT) % 9, np.arange(COUNT), np.nan),
}


def sorted_noise(**columns):
    noise = np.random.default_rng(0).normal(size=COUNT)
    return pd.DataFrame({"a": noise, **columns, "label": np.arange(COUNT) < COUNT / 2})


@pytest.mark.parametrize("form", NUMBERS)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_row_numbers_are_left_out(read, form, is_shuffled):
    frame = sorted_noise(c1=NUMBERS[form], **{"Unnamed: 0": range(COUNT)})
    data = read(frame.sample(frac=1, random_state=0) if is_shuffled else frame)
    assert (inputs_of(data), "'c1'" in data.warnings[0]) == (["a"], True)


def test_row_numbers_by_their_name_and_when_they_are_asked_for(read):
    frame = sorted_noise(RecordNo=np.arange(COUNT) ** 3).sample(frac=1, random_state=0)
    assert inputs_of(read(frame)) == ["a"]
    assert inputs_of(read(frame, keep_columns="recordno")) == ["a", "recordno"]


@pytest.mark.parametrize("sites", [3, 15])
def test_row_numbers_that_start_again_at_each_site(read, tmp_path, sites):
    frame = sorted_noise(c1=np.arange(COUNT) // sites, site=np.arange(COUNT) % sites)
    assert inputs_of(read(frame, site_column="site")) == ["a"]
    for name, own in frame.sample(frac=1, random_state=0).groupby("site"):
        saved(own.drop(columns="site"), tmp_path / f"sites/{name}.csv")
    assert inputs_of(load_data(settings_of(sites=tmp_path / "sites"))) == ["a"]


def test_a_benchmark_keeps_all_of_its_inputs(tmp_path):
    frame = sorted_noise(id=range(COUNT), unit=1, country=["x"] + ["y", "z"] * 149 + ["y"])
    saved(frame.rename(columns={"label": "target"}), tmp_path / "adult.csv")
    data = load_data(
        settings_of(dataset="adult", data_dir=tmp_path, test_dataset=tmp_path / "adult.csv")
    )
    assert data.train.inputs.shape == (COUNT, 1 + 3 + 1 + 1)
