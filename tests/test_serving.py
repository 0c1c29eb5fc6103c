"""The saved model's figures, `floa predict`, the ONNX export, and the report of one run."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from conftest import PROJECT
from helpers import assert_close, command, normal
from PIL import Image
from records import PLAINLY, patients, saved
from safetensors.torch import load_file
from sklearn import metrics

from floa_app.training.scores import class_scores

CALM = ("attack=none", "strategy=fedavg", "root-size=10", "num-server-rounds=8")


def dated(count, seed):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(count) * 37 % 400, unit="D")
    frame = patients(count, seed).assign(Seen=days.strftime("%d/%m/%Y"))
    return frame.assign(Age=frame.Age.mask(np.arange(count) % 9 == 0))


@pytest.fixture
def trained(floa, tmp_path):
    train, test = (saved(dated(300, seed), tmp_path / f"{seed}.csv") for seed in (0, 1))
    data = f"dataset={train}", f"test-dataset={test}", "site-column=clinic"
    return floa(*data, "positive-class=Ill", *CALM)


def predicted(run, file):
    done = command("predict", run.folder, file, "--output", "out.csv")
    assert done.exit_code == 0, done.output
    return pd.read_csv("out.csv")


def figures(labels, said, chances):
    ill = np.asarray(labels) == "Ill"
    return {
        "accuracy": 100 * metrics.accuracy_score(labels, said),
        "auroc": metrics.roc_auc_score(ill, chances),
        "f1": metrics.f1_score(ill, np.asarray(said) == "Ill"),
    }


def assert_figures(found, reported):
    assert found == pytest.approx({key: reported[key] for key in found}, abs=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_auroc_and_f1_over_many_classes_with_ties_are_scikit_learns(seed):
    outputs, targets = normal(60, 4, seed=seed).round(), torch.arange(60) % 4
    found, chances = class_scores(outputs, targets, 4), outputs.double().softmax(1)
    assert found["auroc"] == pytest.approx(
        metrics.roc_auc_score(targets, chances, multi_class="ovr")
    )
    assert found["f1"] == pytest.approx(
        metrics.f1_score(targets, outputs.argmax(1), average="macro")
    )
    assert class_scores(outputs[:, :2], 0 * targets, 2)["auroc"] is None


def test_predictions_on_the_test_file_have_the_figures_of_final_and_of_each_site(trained):
    out, summary = predicted(trained, "1.csv"), trained.summary
    assert list(out)[:4] == ["row", "Clinic", "Label", "prediction"]
    assert_figures(figures(out.Label, out.prediction, out["probability Ill"]), summary["final"])
    for site in summary["sites"]:
        own = out[out.Clinic == site["name"]]
        assert_figures(figures(own.Label, own.prediction, own["probability Ill"]), site)
    assert summary["final"].keys() <= summary.keys()
    assert summary["final"]["loss"] < summary["loss"]
    first = re.search(r"Finished.*?accuracy ([\d.]+)", trained.output)[1]
    assert first == f"{summary['final']['accuracy']:.1f}"


def test_columns_match_by_name_in_a_file_that_is_saved_another_way(trained):
    wanted, frame = predicted(trained, "1.csv"), pd.read_csv("1.csv").drop(columns="Label")
    frame = frame.iloc[:, ::-1].rename(columns=str.upper).assign(SMOKES=frame.Smokes.str.upper())
    frame.to_csv("other.csv", sep=";", decimal=",", index=False)
    assert predicted(trained, "other.csv")["probability Ill"].equals(wanted["probability Ill"])
    # Alone, 07/02/2024 could be in July. The training data's order settles it.
    saved(frame[1:2], Path("one.csv"))
    assert_close(predicted(trained, "one.csv")["probability Ill"][0], wanted["probability Ill"][1])


def test_a_missing_column_is_named_and_an_unseen_category_is_unknown(trained):
    frame = pd.read_csv("1.csv")
    done = command(
        "predict", trained.folder, saved(frame.rename(columns={"Age": "Ages"}), Path("x"))
    )
    assert (done.exit_code, "lacks the column 'age'; is 'ages'" in done.output) == (2, True)
    frame.loc[:1] = frame.loc[[5, 5]].assign(Smokes=["Pipe", "Cigars"]).to_numpy()
    done = command("predict", trained.folder, saved(frame, Path("x.csv")))
    assert "row 2, column 'smokes': 'Pipe' is a category that training lacks" in done.output
    chances = pd.read_csv("predictions.csv")["probability Ill"]
    assert chances[0] == pytest.approx(chances[1])
    assert chances[0] != pytest.approx(chances[5])


def test_copied_text_stays_text_and_no_other_file_is_overwritten(floa, tmp_path):
    frame = patients().replace({"Ill": "=1+1", "Fit": "@x"})
    run = floa(f"dataset={saved(frame, tmp_path / 't.csv')}", *CALM)
    out = predicted(run, saved(frame.assign(**{"=A1": "-cmd", "prediction": 1}), Path("n.csv")))
    assert set(out.prediction) == {"'=1+1", "'@x"}
    assert (set(out["'=A1"]), set(out["input prediction"])) == ({"'-cmd"}, {1})
    before = Path("t.csv").read_bytes()
    assert command("predict", run.folder, "n.csv", "--output", "t.csv").exit_code == 2
    assert Path("t.csv").read_bytes() == before


def test_onnx_takes_raw_columns_and_has_the_figures_of_final(trained):
    assert command("export", trained.folder, "m.onnx").exit_code == 0
    assert str(PROJECT).encode() not in Path("m.onnx").read_bytes()
    session, frame = onnxruntime.InferenceSession("m.onnx"), pd.read_csv("1.csv")
    days = (pd.to_datetime(frame.Seen, dayfirst=True) - pd.Timestamp(0)).dt.days.astype(float)
    frame = frame.assign(Seen=days, Smokes=frame.Smokes.replace("Never", " NEVER."))
    inputs = {own.name: frame[own.name].to_numpy() for own in session.get_inputs()}
    assert list(inputs) == ["Age", "Pressure", "Seen", "Smokes"]
    said, chances = session.run(["prediction", "probabilities"], inputs)
    assert_figures(figures(frame.Label, said, chances[:, 1]), trained.summary["final"])
    assert_close(chances[:, 1], predicted(trained, "1.csv")["probability Ill"].to_numpy().copy())


def test_the_readmes_commands_and_the_guides_onnx_code_run_as_written(floa):
    saved(
        patients().rename(columns={"Clinic": "hospital", "Label": "outcome"}), Path("patients.csv")
    )
    saved(patients(9, seed=1)[["Age", "Pressure", "Smokes"]], Path("new-patients.csv"))
    block = re.search(r"your own data.*?```\n(.*?)```", (PROJECT / "README.md").read_text(), re.S)
    codes = [command(*line.split()[1:]).exit_code for line in block[1].splitlines()]
    assert (codes, Path("runs/mine/report.html").exists()) == ([0, 0, 0], True)
    command("export", "runs/mine", "model.onnx")
    Path("new-patients.csv").rename("new.csv")
    guide = (PROJECT / "docs/predicting.md").read_text()
    exec(re.search(r"```python\n(.*?)```", guide, re.S)[1], found := {})
    assert found["labels"].tolist() == pd.read_csv("predictions.csv").prediction.tolist()


def by_the_guide():
    """What the guide's ONNX code gives for model.onnx and new.csv, whatever the outputs are."""
    code = re.search(r"```python\n(.*?)```", (PROJECT / "docs/predicting.md").read_text(), re.S)[1]
    exec(code.rsplit("\n", 2)[0], found := {})
    return found["model"].run(None, found["columns"])


def by_every_way(run, frame, raw):
    """The last output of `floa predict` and of both exports. `raw` is what PyTorch takes."""
    wanted = predicted(run, saved(frame, Path("new.csv"))).iloc[:, -1].to_numpy()
    for file in map(Path, ("model.onnx", "model.pt2")):
        if not file.exists():
            assert command("export", run.folder, file).exit_code == 0
    outputs = torch.export.load("model.pt2").module()(torch.tensor(raw)).detach()
    outputs = outputs.softmax(1) if outputs.shape[1] > 1 else outputs
    return wanted, by_the_guide()[-1][:, -1], outputs[:, -1].numpy()


def test_the_guides_onnx_code_reads_a_file_as_predict_does(floa):
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=40, freq="9D")
    columns = {
        " Pain\nlevel": ["None", "NA", "", "Mild", "null", "Straße"],
        "code": ["1.1", "1.10", "01", "1"],
        "zip": ["007", "7.5", "12", ""],
        "flag": ["TRUE", "false", ""],
        "dose": ["1.5", "?", "-", "2", "N/A", " 4 ", "7", "9"],
        "mass": ["5 kg", "7.5KG", "", "9 kg"],
        "price": ["$3", "$4.50"],
        "seen": days.strftime("%d/%m/%Y"),
        "born": days.strftime("%d.%m.%Y"),
        "left": [*days.strftime("%Y-%m-%d %H:30"), ""],
    }
    frame = pd.DataFrame({name: rng.choice(own, 200) for name, own in columns.items()})
    data = saved(frame.assign(label=rng.choice(["None", "Some"], 200)), Path("t.csv"))
    run = floa(f"dataset={data}", "categorical-columns=code,zip", *CALM)
    frame.loc[:3, "zip"], frame.loc[4] = ["7", "+07.0", "7.50", "99"], ""
    wanted = predicted(run, saved(frame.rename(columns=str.upper), Path("new.csv")))
    assert command("export", run.folder, "model.onnx").exit_code == 0
    assert by_the_guide()[1][:, 1] == pytest.approx(wanted["probability Some"], abs=1e-5)


def test_what_never_varied_in_training_has_no_effect(floa):
    frame = patients()[["Age", "Label"]].assign(
        volts=14.62, spare="", plant="north", sum=np.resize([0.3, 0.1 + 0.2], 300)
    )
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(300) % 20 * 7, unit="D")
    frame = frame.assign(built="2020-05-17", monday=days)
    run = floa(f"dataset={saved(frame, Path('t.csv'))}", *CALM)
    assert "'built', 'plant', 'spare', 'sum', 'volts'" in run.summary["warnings"][0]
    raw = np.c_[frame.Age, (days - pd.Timestamp(0)).days]
    before = by_every_way(run, frame, raw)[0]
    later = frame.assign(volts=14.63, spare=250, plant="south", sum=9, built="2031-01-01")
    for found in by_every_way(run, later, raw):
        assert found == pytest.approx(before, abs=1e-5)


def test_a_part_of_a_date_that_never_varied_and_a_rare_category_have_no_input(floa):
    """Always at 6 or at 18 o'clock, where the day's cosine is 0."""
    times = pd.Timestamp("2024-01-01 06:00") + pd.to_timedelta(np.arange(300) % 2 * 12, unit="h")
    frame = patients()[["Smokes", "Label"]].assign(at=times)
    frame.loc[:2, "Smokes"] = "Pipe"
    run = floa(f"dataset={saved(frame, Path('t.csv'))}", "test-dataset=t.csv", *CALM, *PLAINLY)
    new = pd.DataFrame({"at": "2024-01-01 12:00", "Smokes": ["Pipe", "Cigars", "Never"]})
    wanted, *others = by_every_way(run, new, np.c_[[19723.5] * 3, [-1, -1, 1]])
    assert wanted[0] == pytest.approx(wanted[1])
    # At noon the date is its mean, and the sine 0: only the third row has an input that is not 0.
    weights = list(load_file(run.folder / "model.safetensors").items())
    first, last = (tensor for name, tensor in sorted(weights) if name.endswith("weight"))
    first_bias, last_bias = (tensor for name, tensor in sorted(weights) if name.endswith("bias"))
    assert first.shape[1] == 2 + 2
    assert wanted[0] == pytest.approx(float((last @ first_bias.relu() + last_bias).softmax(0)[1]))
    for found in others:
        assert found == pytest.approx(wanted, abs=1e-5)


def test_numbers_near_two_billion_keep_their_digits(floa):
    start = 1.7e9 + np.random.default_rng(0).uniform(0, 100, 300)
    frame = pd.DataFrame({"start": start, "label": start + 20.5})
    run = floa(f"dataset={saved(frame, Path('t.csv'))}", *CALM)
    wanted, *others = by_every_way(run, frame, start[:, None])
    assert np.corrcoef(wanted, frame.label)[0, 1] > 0.9
    for found in others:
        assert found == pytest.approx(wanted, abs=1e-3, rel=0)


def test_a_regression_is_predicted_and_exported_in_its_own_units(floa, tmp_path):
    frame = patients().assign(Label=lambda own: 1000 + 3 * own.Age)
    data = saved(frame, tmp_path / "t.csv")
    run = floa(f"dataset={data}", f"test-dataset={data}", *CALM)
    out = predicted(run, data)
    assert metrics.r2_score(frame.Label, out.prediction) == pytest.approx(
        run.summary["final"]["r2"]
    )
    command("export", run.folder, "m.onnx")
    inputs = {name: frame[name].to_numpy() for name in frame if name != "Label"}
    (values,) = onnxruntime.InferenceSession("m.onnx").run(None, inputs)
    assert values[:, 0] == pytest.approx(out.prediction.to_numpy(), rel=1e-5)
    assert command("report", run.folder).exit_code == 0
    (error,) = pd.read_csv(run.folder / "report/errors.csv")["mean error"]
    assert error == pytest.approx(metrics.mean_absolute_error(frame.Label, out.prediction), 1e-4)


def test_a_folder_of_images(floa, tmp_path):
    rng, pixels = np.random.default_rng(0), {}
    for part in ("train", "test"):
        for name, shade in (("Dark", 100), ("Light", 125)):
            (folder := tmp_path / "images" / part / name).mkdir(parents=True)
            for k in range(25):
                own = pixels[f"{name}/{k}.png"] = rng.integers(shade, shade + 130, (6, 6), "u1")
                Image.fromarray(own).save(folder / f"{k}.png")
    run = floa("dataset=images", "model=cnn", "num-devices=2", *CALM)
    out = predicted(run, "images/test")
    auroc = metrics.roc_auc_score(out.file.str.startswith("Light"), out["probability Light"])
    assert auroc == pytest.approx(run.summary["final"]["auroc"])
    command("export", run.folder, "m.onnx")
    inputs = np.stack([pixels[name][None] for name in out.file]).astype("f4")
    said, chances = onnxruntime.InferenceSession("m.onnx").run(None, {"inputs": inputs})
    assert said.tolist() == out.prediction.tolist()
    assert chances[:, 1] == pytest.approx(out["probability Light"].to_numpy(), abs=1e-4)
    Image.open("images/test/Dark/0.png").convert("RGB").save("colour.png")
    assert predicted(run, "colour.png").prediction[0] == out.prediction[0]
    assert "takes images" in command("predict", run.folder, saved(patients(), Path("t.csv"))).output


def test_the_report_of_a_run_answers_an_engineers_questions(trained):
    out = predicted(trained, "1.csv")
    assert command("report", trained.folder).exit_code == 0
    page = (trained.folder / "report.html").read_text()
    assert re.findall(r"<h2.*?>(\w+ \w+)", page) == [
        "How good",
        "Where does",
        "Which columns",
        "How does",
        "How do",
        "Who was",
    ]

    def table(name):
        return pd.read_csv(trained.folder / f"report/{name}.csv", index_col=0)

    assert table("model").loc["AUROC", "saved model"] == trained.summary["final"]["auroc"]
    missed = ((out.Label == "Ill") & (out.prediction == "Fit")).sum()
    assert table("mistakes").loc["Ill", "examples"] == missed
    precision = metrics.precision_score(out.Label, out.prediction, pos_label="Ill")
    assert table("classes").loc["Ill"].iloc[-1] == pytest.approx(100 * precision)
    assert table("sites")["tested on"].to_dict() == out.Clinic.value_counts().to_dict()
    assert set(table("devices")["name"]) == set(out.Clinic)
    assert table("accuracy").iloc[0, 0] == trained.summary["accuracy"]


def test_the_report_of_a_run_that_stalled_says_why_each_device_was_refused(floa):
    run = floa("attack=nan", "attack-fraction=1")
    assert command("report", run.folder).exit_code == 0
    assert (
        "NaN" in pd.read_csv(run.folder / "report/devices.csv")["refused because"].dropna().iloc[0]
    )
