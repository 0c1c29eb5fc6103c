"""Tables as people save them, and the presets' layouts."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import safetensors
from helpers import assert_close

from floa_app.data.loading import load_data
from floa_app.data.tables import files, pruning
from floa_app.settings.model import validate
from floa_app.support.errors import InputError
from strategies.rules import RULES

CLEAN = "speed,site,state\n1.5,north,ok\n1000.5,south,bad\n?,north,ok\n-0.5,,bad\n"
MEAN, STD = np.mean([1.5, 1000.5, -0.5]), np.std([1.5, 1000.5, -0.5])
# Columns in the order of their names: site as (missing, north, south), and speed.
INPUTS = [
    [0, 1, 0, (1.5 - MEAN) / STD],
    [0, 0, 1, (1000.5 - MEAN) / STD],
    [0, 1, 0, 0],
    [1, 0, 0, (-0.5 - MEAN) / STD],
]


def load(**settings):
    return load_data(
        validate({"model": "mlp"} | {k.replace("_", "-"): str(v) for k, v in settings.items()})
    )


@pytest.fixture(autouse=True)
def _no_category_is_rare(monkeypatch):
    monkeypatch.setattr(pruning, "FEWEST_ROWS", 1)


@pytest.fixture
def table(tmp_path):
    def read(text, test=None, **settings):
        for name, content in (("train.csv", text), ("test.csv", test or text)):
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return load(
            **{
                "dataset": tmp_path / "train.csv",
                "test_dataset": tmp_path / "test.csv",
                "label": "State",
                **settings,
            }
        )

    return read


def assert_clean(data):
    assert_close(data.train.inputs, INPUTS)
    assert (data.classes, data.train.targets.tolist()) == (("bad", "ok"), [1, 0, 1, 0])


SEMICOLONS = CLEAN.replace(",", ";")
VARIANTS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": SEMICOLONS.replace(".", ",").replace("1000", "1.000"),
    "quoted thousands": CLEAN.replace("1000.5", '"1,000.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", "\u00a0\n"),
    "letter case": CLEAN.replace("north", "NORTH", 1)
    .replace("ok", "Ok", 1)
    .replace("speed", "SPEED"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "a title": "Pump readings, March\n\n" + CLEAN,
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "row numbers": "".join(f"{k or ''},{line}\n" for k, line in enumerate(CLEAN.splitlines())),
    "other columns first": "".join(
        ",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()
    ),
    "full stops and wide letters": CLEAN.replace("ok", "ok.", 1).replace("bad", "ｂａｄ", 1),
    "other spellings": CLEAN.replace("?", "N/A").replace("-0.5", "−5E-1"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_as_the_clean_file(table, variant):
    assert_clean(table(VARIANTS[variant]))


def test_workbooks_parquet_and_gzip(tmp_path):
    frame = pd.DataFrame(
        {
            "speed": [1.5, 1000.5, None, -0.5],
            "site": ["north", "south", "north", None],
            "state": ["ok", "bad"] * 2,
        }
    )
    frame.astype({"site": "category"}).to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="About")
        frame.assign(speed=["1,5", 1000.5, None, -0.5]).to_excel(book, startrow=2, startcol=1)
    (tmp_path / "T.CSV.gz").write_bytes(gzip.compress(CLEAN.encode()))
    for name in ("t.parquet", "t.xlsx", "T.CSV.gz"):
        assert_clean(load(dataset=tmp_path / name, test_dataset=tmp_path / name, label="state"))


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (CLEAN.split("\n", 1)[1], {}, "no header"),
        (CLEAN, {"label": "stat"}, "did you mean 'state'"),
        (CLEAN, {"label": ""}, "set label.*speed, site, state"),
        (CLEAN, {"ignore_columns": "sped"}, "did you mean 'speed'"),
        (
            CLEAN,
            {"test": CLEAN.replace("bad", "worse")},
            "row 3.*'worse' is a label that the training data lacks",
        ),
        (CLEAN, {"test": CLEAN.replace("speed", "pace")}, "lacks the column 'speed'"),
        (CLEAN.replace("1.5", "1.5 m/s"), {}, "row 2, column 'speed'"),
        (CLEAN.replace(".5", "%").replace("0%", "0$", 1), {}, "row 3.*not a number of '%'"),
        (CLEAN.replace("1.5", "1e99"), {}, "not a usable number"),
        (CLEAN.replace("1.5", "1,5"), {}, "row 2: it has 4 cells for 3 columns"),
        (CLEAN + "7,nor", {}, "row 6: it has 2 cells"),
        (CLEAN + '7,"north,ok\n', {}, "row 6"),
        (CLEAN + "7,east,\n", {}, "row 6.*no label"),
        (CLEAN.replace("site", "Speed"), {}, "two columns"),
        ("speed;state\n1,234;ok\n2,500;bad\n", {}, "row 2.*set decimal"),
        (CLEAN.replace("bad", "ok"), {}, "only the value"),
        (CLEAN.replace("north", "nörth").encode("cp1252"), {}, "save the file as UTF-8"),
        ("\n", {}, "empty"),
        ("speed,state\n", {}, "no rows"),
        ("id,state\n" + "".join(f"x{k},{k % 2}\n" for k in range(99)), {}, "text: 'id'"),
        ("speed,state\n" + "".join(f"1,{k}\n" for k in range(99)), {}, "set objective"),
    ],
    ids=range(21),
)
def test_what_is_ambiguous_or_wrong_names_its_cause(table, text, settings, cause):
    with pytest.raises(InputError, match=cause):
        table(text, **settings)


@pytest.mark.parametrize(("mark", "mean"), [(",", 1.867), (".", 1867)])
def test_the_decimal_setting_settles_doubt(table, mark, mean):
    assert table("speed;state\n1,234;ok\n2,500;bad\n", decimal=mark).preprocessing["features"][0][
        "mean"
    ] == pytest.approx(mean)


def test_a_table_past_the_limit_is_refused_even_if_it_is_compressed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 8000)
    frame = pd.DataFrame({"speed": [1.5] * 900, "label": ["fine"] * 900})
    for name, write in (
        ("t.csv", frame.to_csv),
        ("t.csv.gz", frame.to_csv),
        ("t.xlsx", frame.to_excel),
    ):
        write(tmp_path / name)
        with pytest.raises(InputError, match="at most"):
            load(dataset=tmp_path / name)


def test_preprocessing_is_fitted_on_training_rows_alone(table, tmp_path):
    data = table(CLEAN, "speed,site,state\n1e6,east,ok\n")
    assert_close(data.test.inputs, [[0, 0, 0, (1e6 - MEAN) / STD]])
    pd.DataFrame({"x": np.arange(50) ** 3, "target": np.arange(50) / 4}).to_csv(tmp_path / "r.csv")
    data = load(dataset=tmp_path / "r.csv")
    assert (len(data.test.targets), data.classes) == (10, ())
    for values in (data.train.inputs, data.train.targets):
        assert (float(values.mean()), float(values.std(correction=0))) == pytest.approx(
            (0, 1), abs=1e-5
        )


@pytest.fixture
def sensors(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": rng.normal(size=900), "b": rng.normal(size=900), "site": rng.choice(["x", "y"], 900)}
    )
    frame["sum"], frame["gap"] = 100 + frame.a + frame.b, frame.a - frame.b + (frame.site == "x")
    frame.assign(state=np.where(frame.gap > 0, "high", "low")).to_csv(
        tmp_path / "sensors.csv", index=False
    )
    return f"dataset={tmp_path}/sensors.csv"


def test_several_targets_and_the_saved_preprocessing(floa, sensors):
    run = floa(sensors, "label=sum, gap", "ignore-columns=state", "num-server-rounds=25")
    assert run.summary["r2"] > 0.9
    with safetensors.safe_open(run.folder / "model.safetensors", "pt") as file:
        saved = json.loads(file.metadata()["floa"])["preprocessing"]
    assert [column["name"] for column in saved["features"]] == ["a", "b", "site"]
    assert saved["targets"][0]["mean"] == pytest.approx(100, abs=0.2)


@pytest.mark.parametrize("label", ["state", "gap"])
@pytest.mark.parametrize("strategy", RULES)
def test_every_strategy_works_on_tables(floa, sensors, strategy, label):
    run = floa(
        sensors,
        f"label={label}",
        f"strategy={strategy}",
        "attack=none",
        "num-server-rounds=4",
        "partition=dirichlet",
    )
    losses = [line["loss"] for line in run.lines("metrics")]
    assert run.summary["status"] == "finished", run.output
    assert losses[-1] < losses[0]


def test_ucis_adult_and_shuttle(tmp_path):
    row = "{}, Private, 7, HS-grad, 9, Divorced, ?, Wife, White, Female, 0, 0, 40, Cuba, {}\n"
    (tmp_path / "adult.data").write_text(row.format(30, "<=50K") + row.format(50, ">50K") + "\n")
    (tmp_path / "adult.test").write_text("|1x3 Cross validator\n" + row.format(60, ">50K."))
    data = load(dataset="adult", data_dir=tmp_path)
    assert (data.test.targets.tolist(), float(data.test.inputs[0, 0])) == ([1], 2)
    (tmp_path / "shuttle.trn").write_text("50 21 77 0 28 0 27 48 22 2\n55 0 92 0 0 26 36 92 56 4\n")
    (tmp_path / "shuttle.tst").write_text("55 0 81 0 -6 11 25 88 64 4\n")
    data = load(dataset="shuttle", data_dir=tmp_path)
    assert (data.classes, data.test.inputs.shape, data.test.targets.tolist()) == (
        ("2", "4"),
        (1, 9),
        [1],
    )


def test_ucis_energy_sports_and_uav(tmp_path):
    import h5py

    values = np.random.default_rng(0).random((20, 10))
    pd.DataFrame(values, columns=[*(f"X{k}" for k in range(1, 9)), "Y1", "Y2"]).to_excel(
        tmp_path / "ENB2012_data.xlsx", index=False
    )
    data = load(dataset="energy", data_dir=tmp_path)
    assert (data.train.inputs.shape, data.train.targets.shape) == ((16, 8), (16, 2))

    for activity in (1, 2):
        (tmp_path / f"data/a0{activity}/p1").mkdir(parents=True)
        for segment in range(1, 6):
            np.savetxt(
                tmp_path / f"data/a0{activity}/p1/s0{segment}.txt",
                np.full((125, 45), activity),
                delimiter=",",
            )
    data = load(dataset="sports", data_dir=tmp_path)
    assert_close(data.test.inputs, [[-1] * 45 + [0] * 45, [1] * 45 + [0] * 45])

    with h5py.File(tmp_path / "pub_dataset1.mat", "w", userblock_size=512) as file:
        file["data_tr"], file["data_te"] = [[1.0, 3.0], [0, 1]], [[4.0], [1]]
    data = load(dataset="uav", data_dir=tmp_path)
    assert (data.test.inputs.tolist(), data.test.targets.tolist()) == ([[2]], [1])


def test_a_row_may_be_longer_than_the_longest_cell(table):
    long = "x" * 100_000
    text = f"speed,a,b,state\n1,{long},{long},ok\n3,{long},{long},bad\n"
    assert_close(table(text, ignore_columns="a,b").train.inputs, [[-1.0], [1.0]])
