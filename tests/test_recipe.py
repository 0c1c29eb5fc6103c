"""The model, the inputs and the recipe that own data gets when the user gives none."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from federation import play
from helpers import assert_close, command, normal
from records import patients, saved
from sklearn.linear_model import LogisticRegression

import floa_app
from floa_app.assembly.experiment import resolved
from floa_app.data.split import SplitPlan
from floa_app.data.tables.shaping import knots_of
from floa_app.settings.model import validate
from floa_app.sweeps.identity import Keys
from strategies.protocol.global_model import GlobalModel
from strategies.rules import RULES, Layout
from strategies.server_optimizers import AnnealedAdam
from strategies.server_steps import About

BY_SITE = {"site-column": "clinic", "label": "label"}


def chosen(tmp_path, frame, **given):
    given = {key.replace("_", "-"): own for key, own in given.items()}
    return resolved(
        validate({"dataset": str(saved(frame, tmp_path / "t.csv")), **BY_SITE, **given})
    )


def waves(count=2400, seed=0):
    """A label that no linear model can learn, at three sites with ranges of their own."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(0, 9, count), rng.normal(size=count)
    label = 500 + 40 * np.sin(2 * x) + 20 * (z > 0.5) + rng.normal(size=count)
    return pd.DataFrame({"Clinic": (x // 3).astype(int), "x": x, "z": z, "Label": label})


@pytest.mark.parametrize(
    ("frame", "given", "model"),
    [
        (patients(), {}, "linear"),
        (patients(2000), {}, "tabular"),
        (waves(200), {}, "tabular"),
        (patients().assign(Label=lambda own: (own.Age > 60) ^ (own.Pressure > 130)), {}, "tabular"),
        (patients().assign(Label=np.random.default_rng(1).integers(3, size=300)), {}, "linear"),
        (patients(), {"hidden_size": 8}, "tabular"),
        (patients(), {"private": True}, "tabular"),
        (patients(), {"model": "mlp"}, "mlp"),
    ],
)
def test_the_model_follows_the_table_unless_it_is_given(tmp_path, frame, given, model):
    assert chosen(tmp_path, frame, **given)[0].training.model == model


def test_the_defaults_learn_what_is_not_linear_and_store_what_they_chose(floa):
    result = floa_app.run(dataset=waves(), **BY_SITE, adapt=False, output_dir="r", progress=False)
    assert result.summary["final"]["r2"] > 0.97
    stored = tomllib.loads(Path("r/settings.toml").read_text())
    assert (stored["model"], stored["server-optimizer"]) == ("tabular", "annealed-adam")
    again = floa("r/settings.toml", f"num-server-rounds={stored['num-server-rounds']}")
    assert (again.folder / "model.safetensors").read_bytes() == Path(
        "r/model.safetensors"
    ).read_bytes()


def test_a_small_table_whose_classes_need_two_columns_at_once_is_learnt():
    frame = patients(400).assign(Label=lambda own: (own.Age > 60) ^ (own.Pressure > 130))
    result = floa_app.run(dataset=frame, **BY_SITE, adapt=False, progress=False)
    assert result.summary["final"]["auroc"] > 0.95


def test_the_choices_are_printed_and_do_not_depend_on_the_test_set(floa):
    train = f"dataset={saved(patients(), Path('t.csv'))}", "site-column=clinic"
    saved(patients(50, 1), Path("a.csv")), saved(patients(900, 2).assign(Age=7), Path("b.csv"))
    first, second = (floa(*train, f"test-dataset={name}.csv") for name in "ab")
    assert "Chosen from the data: model=linear local-steps=1 batch-size=512" in first.output
    assert torch.equal(first.weights, second.weights)


@pytest.mark.parametrize(
    "given",
    [
        {"learning_rate": 0.1},
        {"local_steps": 5},
        {"batch_size": 50},
        {"trainer": "sgd"},
        {"server_optimizer": "sgd"},
        {"server_learning_rate": 1},
    ],
)
def test_one_part_of_a_recipe_leaves_the_rest_at_the_usual_defaults(tmp_path, given):
    settings = chosen(tmp_path, patients(), **given)[0]
    spec = settings.training
    assert (spec.local_steps, spec.batch_size, spec.server_optimizer) == (5, 50, "sgd")
    assert (spec.server_optimizer_options, settings.run.num_server_rounds) == ("", 60)


def test_a_benchmark_chooses_nothing_and_differential_privacy_only_by_rough_counts(tmp_path):
    assert resolved(validate({}))[0] == validate({})
    root = str(saved(patients(40, 1), tmp_path / "root.csv"))
    settings, experiment = chosen(tmp_path, patients(), privacy_epsilon=8, root_dataset=root)
    assert (settings.training.model, len(experiment.split.validation)) == ("linear", 0)
    fewer, _ = chosen(tmp_path, patients()[2:], privacy_epsilon=8, root_dataset=root)
    assert fewer == settings
    assert not any("knots" in own for own in experiment.data.preprocessing["features"])


def test_a_sweep_tells_a_given_default_from_a_setting_that_is_left_open(tmp_path):
    own = {"dataset": str(saved(patients(), tmp_path / "t.csv"))}
    given = {}, {"model": "mlp"}, {"learning-rate": 0.1}, {"keep-best": False}, {"root-size": 100}
    assert len({Keys().of(validate(own | more), "run") for more in given}) == len(given)


@pytest.mark.parametrize("model", ["linear", "tabular"])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_trains_both_models(floa, model, rule):
    frame = patients(400).assign(Clinic=np.arange(400) % 8)
    settings = f"dataset={saved(frame, Path('t.csv'))}", "site-column=clinic", "adapt=false"
    run = floa(*settings, f"model={model}", f"strategy={rule}", "num-server-rounds=6")
    assert run.code == 0, run.output
    assert run.summary["final"]["auroc"] > 0.8


def test_the_linear_model_is_a_logistic_regression_with_a_penalty_of_ten_rows(tmp_path):
    """Each of two logits has half of the difference, so the penalty on that is halved."""
    frame, plain = patients(600), {"validation_fraction": 0, "strategy": "fedavg"}
    data = chosen(tmp_path, frame, **plain)[1].data
    peer = LogisticRegression(C=2 / 10).fit(data.train.inputs, data.train.targets)
    result = floa_app.run(dataset=frame, **BY_SITE, **plain, progress=False)
    assert_close(result.model.weight.detach().diff(dim=0), peer.coef_, 0.03)


def test_annealed_adam_is_torchs_adam_with_a_falling_rate():
    layout = Layout(("weight", "bias"), ((2, 3), (2,)))
    ours, state, weights = AnnealedAdam(eta=0.1, tau=1e-12, rounds=6, decay=0.3), {}, normal(8)
    matrix, bias = (own.clone().requires_grad_() for own in weights.split([6, 2]))
    groups = [{"params": [matrix], "weight_decay": 0.3}, {"params": [bias]}]
    peer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12)
    for step, rate in zip(
        normal(8, 8, seed=1), [1, 1, 1, 2 / 3, 1 / 3, 0.05, 0.05, 0.05], strict=True
    ):
        moved, state = ours(step, About(GlobalModel(layout, weights, {}), 1), state)
        weights = weights + moved
        matrix.grad, bias.grad = (-step).split([6, 2])
        for group in peer.param_groups:
            group["lr"] = 0.1 * rate
        peer.step()
    assert_close(weights, torch.cat([matrix, bias]).detach())


@pytest.mark.parametrize(("rows", "decay"), [(0, 0.5), (50, 0.5), (1000, 0.05)])
def test_the_penalty_shrinks_for_a_federation_that_is_larger_than_its_sample(rows, decay):
    model = GlobalModel(Layout(("weight",), ((1, 1),)), torch.ones(1), {})
    state = AnnealedAdam(decay=0.5, rows=100)(torch.zeros(1), About(model, 1, rows), {})[1]
    assert_close(state["mean"], [-0.1 * decay])


@pytest.mark.parametrize("data", ["linear", "tabular", "arrays", "survival"])
def test_a_deployment_trains_by_the_chosen_recipe_and_predicts(floa, make_link, data):
    frame = patients(600)
    frame = frame.assign(Days=(300 - frame.Age - frame.Pressure).round(), Died=1)
    for name, own in frame.groupby("Clinic"):
        Path("sites").mkdir(exist_ok=True)
        inputs, targets = own[["Age", "Pressure"]].values, 1 * (own.Label == "Ill").values
        np.savez(f"sites/{name}.npz", inputs=inputs, targets=targets)
    table = f"dataset={saved(frame, Path('t.csv'))}", "site-column=clinic"
    settings = {
        "arrays": ["sites=sites"],
        "survival": [*table, "objective=survival", "label=days,died"],
    }.get(data, [*table, f"model={data}", "ignore-columns=days,died"])
    settings += ["num-server-rounds=8", "private=false"]
    done = command("deploy", "init", "f", *settings, "--split-data")
    assert done.exit_code == 0, done.output
    assert "annealed-adam" in Path("f/server/settings.toml").read_text()
    run = play(make_link, "f")
    final = run.summary["final"]
    assert final.get("auroc", final.get("c-index")) > 0.85
    assert not list(Path("f").rglob("finish.safetensors"))
    new = "sites/Ward 2.npz" if data == "arrays" else "t.csv"
    assert command("predict", "f/server", new).exit_code == 0
    if data == "arrays":
        assert (pd.read_csv("predictions.csv").prediction == np.load(new)["targets"]).mean() > 0.75


def test_a_number_becomes_centred_pieces_with_a_flag_for_a_missing_one(tmp_path):
    frame = waves(400)
    frame.loc[::10, "x"] = np.nan
    data = chosen(tmp_path, frame, test_dataset=str(tmp_path / "t.csv"))[1].data
    column, is_missing = data.preprocessing["features"][0], frame.x.isna().to_numpy()
    knots, inputs = column["knots"], data.train.inputs.numpy()
    pieces, flag = inputs[:, 1 : len(knots)], inputs[:, len(knots)]
    assert np.abs(inputs.mean(axis=0)).max() < 0.006
    assert flag == pytest.approx(is_missing - 0.1) and not pieces[is_missing].any()
    # The pieces, times their widths, add up to the number again.
    risen = (pieces + column["centres"][1:-1]) / column["height"]
    rebuilt = knots[0] + risen @ np.diff(knots)
    assert rebuilt[~is_missing] == pytest.approx(
        frame.x.dropna().clip(knots[0], knots[-1]), abs=1e-4
    )


@pytest.mark.parametrize("seed", range(5))
def test_no_knot_is_one_persons_value(seed):
    values = np.random.default_rng(seed).lognormal(10, 2, 300)
    knots = knots_of(values, 30)
    assert len(knots) > 20 and not {*knots} & {*values}
    assert np.sort(values)[0] <= knots[0] and knots[-1] <= np.sort(values)[-1]


def test_common_values_get_knots_where_nearly_all_rows_have_one():
    assert knots_of(np.array([0] * 980 + [3103] * 7 + [7298] * 12 + [99999.0]), 32)[:3] == [
        0,
        3103,
        7298,
    ]


def test_a_borrowed_root_has_every_site_and_enough_of_a_rare_class():
    owners, labels = np.repeat([0, 1, 2], [900, 70, 30]), np.arange(1000) % 10 == 0
    split = SplitPlan(3, root="borrowed", root_size=60).split(
        torch.tensor(labels).long(), 0, owners
    )
    assert pd.crosstab(labels[split.root], owners[split.root]).values.tolist() == [
        [10, 10, 10],
        [20, 7, 3],
    ]
    assert sorted(np.concatenate(split.devices)) == list(range(1000))


@pytest.mark.parametrize("kind", [np.float32, np.uint8])
def test_arrays_far_from_zero_are_centred_in_training_predicting_and_the_export(floa, kind):
    rng, targets = np.random.default_rng(0), np.arange(600) % 3
    inputs = (rng.normal(size=(600, 2, 4)) + 3 * np.eye(4)[targets][:, None]) * [[2], [9]] + 200
    np.savez("a.npz", inputs=inputs.astype(kind), targets=targets)
    run = floa("dataset=a.npz", "test-dataset=a.npz", "num-devices=3", "num-server-rounds=15")
    assert run.summary["final"]["accuracy"] > 97
    assert command("predict", run.folder, "a.npz").exit_code == 0
    assert command("export", run.folder, "m.pt2").exit_code == 0
    exported = torch.export.load("m.pt2").module()(torch.tensor(inputs.astype(kind)).float())
    assert_close(exported.detach().softmax(1), pd.read_csv("predictions.csv").iloc[:, 2:].values)


@pytest.mark.parametrize("attack", ["label-flip", "sign-flip"])
@pytest.mark.parametrize("is_regression", [False, True])
def test_the_audit_names_the_site_that_flips_and_the_others_keep_their_dues(attack, is_regression):
    frame = patients(1800).assign(Clinic=np.resize(list("aabbcd"), 1800))
    frame = frame.assign(Label=frame.Age * 2 + frame.Pressure + 0.5) if is_regression else frame
    threat = {"attack": attack, "attack_sites": "a", "num_server_rounds": 20, "adapt": False}
    devices = floa_app.run(dataset=frame, **BY_SITE, **threat, progress=False).devices
    assert devices.finding.tolist() == ["suspect", "ok", "ok", "ok"]
    assert devices.weight.tolist() == pytest.approx([0, 0.5, 0.25, 0.25], abs=0.03)
