"""A table is read by the preprocessing that a run or a model stored, or the change is named."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import assert_close
from records import patients, saved

from floa_app.assembly.problem import load_problem
from floa_app.data.loading import load_data
from floa_app.data.tables.migration import released_schema
from floa_app.settings.model import validate
from floa_app.support.errors import InputError
from floa_app.support.tensor_files import write_tensors

V1 = Path(__file__).parent / "release/v1"
FRAME = patients().assign(Patient=[f"P{k // 5}" for k in range(300)])


@pytest.fixture
def settings(tmp_path):
    def of(frame, **given):
        given = {"dataset": saved(frame, tmp_path / "t.csv"), **given}
        return validate({k.replace("_", "-"): str(v) for k, v in given.items()})

    return of


@pytest.fixture
def stored(settings):
    return json.loads(json.dumps(load_data(settings(FRAME)).description()))


@pytest.mark.parametrize("given", [{}, {"site_column": "clinic"}, {"label": "age"}])
def test_the_same_table_gives_the_same_inputs_and_split(settings, given):
    first = load_data(own := settings(FRAME, **given))
    again = load_data(own, json.loads(json.dumps(first.description())))
    assert again.description() == first.description()
    assert again.row_groups.tolist() == first.row_groups.tolist()
    assert torch.equal(again.train.inputs, first.train.inputs)
    assert torch.equal(again.test.targets, first.test.targets)


@pytest.mark.parametrize(
    ("frame", "given", "cause"),
    [
        (FRAME.replace("Ill", "Ailing"), {}, "now has 'Ailing', and it no longer has 'Ill'"),
        (FRAME.replace("Ill", "Fit"), {}, "no longer has 'Ill'"),
        (FRAME.replace("Never", "No"), {}, "'smokes'.*now has 'no', and it no longer has 'Never'"),
        (FRAME.drop(columns="Age"), {}, "lacks the column 'age'"),
        (FRAME.drop(columns="Patient"), {}, "lacks the column 'patient'"),
        (FRAME.assign(Age=12 * FRAME.Age), {}, "'age' has another scale"),
        (FRAME.assign(Age="old"), {}, "column 'age': 'old' is not a usable number"),
        (FRAME, {"label": "smokes"}, "the label is 'smokes', and the stored run has 'label'"),
        (FRAME, {"ignore_columns": "age"}, "needs 'age'"),
    ],
)
def test_what_changed_is_named(settings, stored, frame, given, cause):
    with pytest.raises(InputError, match=cause):
        load_data(settings(frame, **given), stored)


def test_other_data_must_keep_its_classes():
    own = validate({})
    stored = load_data(own).description() | {"classes": [*"012345678", "nine"]}
    with pytest.raises(InputError, match="'9', 'nine' came or went"):
        load_problem(own, torch.device("cpu"), stored=stored)


def test_an_initial_model_reads_a_new_table_by_its_own_preprocessing(settings, stored, tmp_path):
    write_tensors(model := tmp_path / "m.safetensors", {}, 1, **stored)
    new = FRAME.assign(Age=FRAME.Age + 100, Label="Ill").replace("Every day", "Pipe")
    new = new.rename(columns={"Patient": "Customer"})
    data = load_data(settings(new, initial_model=model, test_dataset=tmp_path / "t.csv"))
    age = stored["preprocessing"]["features"][0]
    assert_close(data.train.inputs[:, 0], ((new.Age - age["mean"]) / age["std"]).tolist())
    centres = stored["preprocessing"]["features"][-1]["centres"]
    expected = torch.tensor([[0, own == "Never"] for own in new.Smokes]) - torch.tensor(centres)
    assert_close(data.train.inputs[:, -2:], expected)
    assert (data.classes, set(data.train.targets.tolist())) == (("fit", "ill"), {1})
    assert (data.preprocessing["groups"], "'smokes'" in data.warnings[0]) == (["customer"], True)
    with pytest.raises(InputError, match="initial model: it now has 'Dead'"):
        load_data(settings(FRAME.replace("Ill", "Dead"), initial_model=model))
    safetensors.torch.save_file({"weight": torch.ones(1)}, model)
    assert load_data(settings(FRAME, initial_model=model)).description() == stored


def test_the_first_releases_schema_is_fitted_again_to_the_digit():
    released = json.loads((V1 / "federation/server/schema.json").read_text())["preprocessing"]
    found = released_schema(validate({"dataset": str(V1 / "visits.csv"), "label": "outcome"}), 1)
    for part in ("features", "targets"):
        for own, wanted in zip(found["preprocessing"][part], released[part], strict=True):
            assert {key: own[key] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("version", "width", "rows"), [(1, 3 + 60 + 2 + 2, 301), (2, 3 + 60 + 1 + 2, 300)]
)
def test_a_release_kept_names_and_constants_and_the_first_also_totals(
    settings, version, width, rows
):
    frame = FRAME[["Clinic", "Patient", "Label"]].assign(n=range(300), one=1)
    frame = frame.assign(dose=np.resize(["5 mg", "9 mg"], 300))
    total = frame[:1].assign(Clinic="Ward 2", n=frame.n.sum(), one=300)
    own = settings(pd.concat([frame, total]))
    data = load_data(own, released_schema(own, version))
    assert data.train.inputs.shape[1] == width
    assert (len(data.train.targets) + len(data.test.targets), data.row_groups) == (rows, None)


def test_a_released_detector_brings_back_its_reading_but_no_names(settings, tmp_path):
    detector = shutil.copy(V1 / "detector.safetensors", tmp_path)
    frame = pd.read_csv(V1 / "visits.csv")
    # The detector's model takes 17 inputs, 12 of them for the days in `admitted`.
    named = frame.rename(columns={"admitted": "patient id"})
    widths = [
        load_problem(
            settings(own, label="outcome", detector=detector), torch.device("cpu")
        ).data.train.inputs.shape[1]
        for own in (frame, named)
    ]
    assert widths == [17, 17 - 12]
