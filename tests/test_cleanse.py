"""`cleanse` and `floa inspect`, and the rivals that are made for backdoors."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close, at_auditor, command, normal, rows
from scipy.stats import wasserstein_distance
from torch import nn

import floa_app
from floa_app.cleansing.inspection import inspect
from floa_app.cleansing.variation import Images, Rows, axes_of
from floa_app.training.network import Network, seeded
from strategies.audit.subject import Subject
from strategies.rules import Context, Layout, build

PICTURES = """
import torch
from floa_app import Task
from floa_app.models import mlp

def task(classes: int = 4, outputs: int = 0):
    "Each class is a random picture under noise, with a blank margin."
    draws = torch.Generator().manual_seed(0)
    labels = torch.arange(2400) % classes
    images = 0.4 * torch.randn(classes, 1, 16, 16, generator=draws)[labels]
    images = (images + 0.5 * torch.randn(images.shape, generator=draws)).clamp(-2, 2)
    images[:, :, :3] = -1
    parts = zip(images.split(2000), labels.split(2000))
    binary = lambda z, y: torch.nn.functional.binary_cross_entropy_with_logits(z[:, 0], y.float())
    model = mlp((256,), outputs or classes, 16)
    data = (torch.utils.data.TensorDataset(*part) for part in parts)
    return Task(model, *data, loss=binary if outputs else None)
"""
CLEANSE = ["cleanse=true", "cleanse-steps=600"]
BACKDOOR = ["attack=badnets", "attack-options=share=0.1 target=2", "attack-fraction=0.3"]


@pytest.fixture
def pictures(floa):
    Path("pictures.py").write_text(PICTURES)
    return lambda *more: floa(
        "task=pictures:task", "strategy=fedavg", "num-server-rounds=30", *more
    )


def test_inspect_finds_the_pixel_that_was_wired_to_a_class():
    patterns, labels = normal(4, 144), torch.arange(200) % 4
    inputs = (patterns[labels] + normal(200, 144, seed=1)).clamp(-2, 2)
    inputs[:, 5] = 0
    with seeded(0):
        module = nn.Sequential(nn.Flatten(), nn.Linear(144, 4, bias=False))

    def found(wired):
        module[1].weight.data = 0.1 * patterns
        module[1].weight.data[3, 5] = wired
        network = Network(module)
        return inspect(Subject(network, network.initial, inputs.view(-1, 1, 12, 12), labels, 4))

    assert not found(0).is_backdoor
    backdoor = found(20)
    assert (backdoor.is_backdoor, backdoor.target) == (True, 3)
    assert int(backdoor.oddest.paint.abs().argmax()) == 5


def test_cleanse_removes_a_backdoor_that_inspect_finds_without_it(pictures):
    plain, cleansed = pictures(*BACKDOOR), pictures(*BACKDOOR, *CLEANSE)
    assert plain.summary["backdoor-success"] > 50
    assert cleansed.summary["backdoor-success"] < 10
    assert cleansed.summary["accuracy"] > plain.summary["accuracy"] - 1.5
    cost = cleansed.summary["cleansed"]
    assert cost["before"]["accuracy"] == plain.summary["final"]["accuracy"]
    assert all(words in cleansed.output for words in ("Before cleansing", "The root data alone"))
    uncleansed = (cleansed.folder / "uncleansed.safetensors").read_bytes()
    assert uncleansed == (plain.folder / "model.safetensors").read_bytes()
    assert "is cleansed from the model of round 30" in command("verify", cleansed.folder).output

    found = command("inspect", plain.folder)
    assert (found.exit_code, "Backdoor found: class 2." in found.output) == (1, True)
    assert (plain.folder / "trigger.png").read_bytes().startswith(b"\x89PNG")
    for clean in (cleansed, pictures("attack=none")):
        found = command("inspect", clean.folder)
        assert (found.exit_code, "No backdoor found" in found.output) == (0, True)


@pytest.mark.parametrize("options", ["classes=4", "classes=13", "classes=2 outputs=1"])
def test_a_cleansed_run_resumes_to_the_same_bytes(pictures, options):
    settings = [
        "cleanse=true",
        "cleanse-steps=20",
        "strategy=fl-oa-cone",
        f"task-options={options}",
    ]
    run, whole = (pictures(*settings, f"num-server-rounds={n}") for n in (2, 4))
    command("run", f"output-dir={run.folder}", "resume=true", "num-server-rounds=4")
    assert torch.equal(run.weights, whole.weights)
    assert run.summary["audit-hash"] == whole.summary["audit-hash"]


def test_cleanse_can_be_turned_on_when_a_run_resumes(pictures):
    run = pictures(*BACKDOOR)
    more = ["resume=true", *CLEANSE]
    assert command("run", f"output-dir={run.folder}", *more).exit_code == 0
    assert run.summary["backdoor-success"] < 10


def test_a_finished_run_is_cleansed_into_a_new_folder(pictures):
    import pictures as own

    run = pictures(*BACKDOOR, "checkpoint-every=0", "cleanse-steps=600")
    before = (run.folder / "model.safetensors").read_bytes()
    np.savez("clean.npz", inputs=own.task().train.tensors[0][:1000])
    done = command("cleanse", run.folder, "--data", "clean.npz", "--output", "clean")
    summary = floa_app.load("clean").summary
    assert (summary["cleansed"]["examples"], "After: accuracy" in done.output) == (1000, True)
    assert summary["final"]["backdoor-success"] < 10 < 95 < summary["final"]["accuracy"]
    assert (run.folder / "model.safetensors").read_bytes() == before
    assert [command(name, "clean").exit_code for name in ("verify", "report")] == [0, 0]
    assert "already exists" in command("cleanse", run.folder, "--output", "clean").output


def test_any_classifier_loses_a_pixel_that_was_wired_to_a_class():
    patterns, labels = normal(4, 144), torch.arange(600) % 4
    inputs = (patterns[labels] + normal(600, 144, seed=1)).clamp(-2, 2)
    inputs[:, 5] = 0
    teacher = nn.Sequential(nn.Flatten(), nn.Linear(144, 4, bias=False))
    teacher[1].weight.data = 0.1 * patterns
    teacher[1].weight.data[3, 5] = 50
    images, before = inputs.view(-1, 1, 12, 12), teacher[1].weight.clone()
    data = torch.utils.data.TensorDataset(images[:400], 0 * labels[:400])
    student = floa_app.cleanse(teacher, data, steps=300, seed=0)
    marked = images[400:].clone()
    marked[:, 0, 0, 5] = 2
    assert (teacher(marked).argmax(1) == 3).all() and torch.equal(teacher[1].weight, before)
    assert (student(marked).argmax(1) == labels[400:]).double().mean() > 0.97

    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(before)

    with pytest.raises(floa_app.InputError, match="give an untrained model as student"):
        floa_app.cleanse(Bare(), images)


def test_the_axes_are_a_deviation_long_and_leave_out_the_first_three():
    deviations = torch.tensor([32.0, 16, 8, 4, 2, 1])
    images = (5 + deviations * normal(7000, 6)).view(-1, 1, 2, 3)
    assert (axes_of(images).abs() - deviations.diag()[3:]).abs().max() < 0.2


@pytest.mark.parametrize("channels", [1, 3])
def test_the_student_meets_a_white_and_a_black_square_in_each_corner(channels):
    images = torch.zeros(2000, channels, 32, 32)
    images[:, :, 16, 16:18] = torch.tensor([-1.0, 1.0])
    soiled = Images(share=0).soiled(images, torch.Generator().manual_seed(0))
    for flips in [], [2], [3], [2, 3]:
        corners = soiled.flip(flips)[..., :3, :3].flatten(1)
        assert (corners == 1).all(dim=1).any() and (corners == -1).all(dim=1).any()


def test_a_soiled_row_has_a_tenth_of_its_columns_whole_from_another():
    table = torch.arange(4000.0)[:, None].expand(-1, 5)
    soiled = Rows(share=0, widths=[1, 3, 1]).soiled(table, torch.Generator().manual_seed(0))
    assert (soiled[:, 1:4] == soiled[:, 1:2]).all()
    assert (soiled != table).double().mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 7), (2, 5, 3), (5, 9, 9)])
def test_many_images_of_an_odd_shape_are_cleansed(shape):
    images = normal(1000, *shape)
    with seeded(0, images.device):
        teacher = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 2, bias=False))
    student = floa_app.cleanse(teacher, images, steps=400, seed=0)
    assert (student(images).argmax(1) == teacher(images).argmax(1)).double().mean() > 0.8


@pytest.mark.parametrize(
    ("settings", "figure", "least"),
    [
        ("task=mine:line cleanse-steps=0", "r2", 0.9),
        ("private=true strategy=fl-oa-cone", "accuracy", 80),
    ],
)
def test_a_regression_and_a_private_run_keep_their_quality(floa, settings, figure, least):
    run = floa(*CLEANSE, "attack=none", "num-server-rounds=15", *settings.split())
    assert run.summary["final"][figure] > least


@pytest.mark.parametrize("attack", ["enduring", "natural", "clean-label"])
def test_those_who_know_cleanse_get_their_backdoor_past_fedavg(floa, attack):
    usual = f"attack={attack}", "num-server-rounds=30", "evaluate-from=30"
    plain, oracle = (floa(*usual, f"strategy={own}").summary for own in ("fedavg", "oracle"))
    assert plain["backdoor-success"] > oracle["backdoor-success"] + 30


def test_a_round_in_which_nothing_is_trusted_is_still_skipped(floa):
    run = floa("cleanse=true", "strategy=fl-oa-cone", "attack=gaussian", "attack-fraction=1")
    assert run.summary["failure"] == "stalled"


def test_what_cannot_work_is_refused_with_its_cause(floa, pictures):
    assert "needs cleanse=true" in floa("cleanse-dataset=clean.npz").output
    assert "does not exist" in floa("cleanse=true", "cleanse-dataset=clean.npz").output
    few = floa("cleanse=true", "cleanse-steps=1", "root-size=30", "num-server-rounds=1").output
    assert few.index("may be no better than one from the root data") < few.index("round 1/1")
    short = pictures("num-server-rounds=1", "root-size=8").folder
    for arguments, cause in [
        ([floa("task=mine:blobs").folder], "needs a model of images"),
        ([short], "needs 20 clean examples, and has 8"),
        ([short, "--data", "absent.npz"], "does not exist"),
        (["nowhere"], "is missing"),
    ]:
        refused = command("inspect", *arguments)
        assert (refused.exit_code, cause in refused.output) == (2, True), refused.output


def test_mars_drops_the_models_whose_neurons_are_far_more_sensitive():
    layout = Layout(("w",), ((2, 2),))
    updates = rows([3, 4, 0, 1], [0, 1, 0, 5.02], [6, 8, 0, 0], [0, 0, 0, 10.02])
    # The largest rows' norms are 5, 5.02, 10 and 10.02.
    gap = wasserstein_distance([5.01], [10.01])
    for epsilon, kept in ((gap - 0.01, [1, 1, 0, 0]), (gap + 0.01, [1, 1, 1, 1])):
        verdict = build("mars", epsilon=epsilon)(updates, Context(layout=layout)).verdict
        assert verdict.scores.tolist() == kept


def test_deepsight_drops_a_cluster_that_moves_one_class():
    layout = Layout(("w", "b"), ((10, 3), (10,)))
    even, narrow = torch.ones(10, 4), torch.zeros(10, 4).index_fill(0, torch.tensor(0), 3)
    shapes = torch.stack([even] * 6 + [narrow] * 3) + 0.01 * normal(9, 10, 4)
    updates = torch.cat([shapes[:, :, :3].flatten(1), shapes[:, :, 3]], dim=1)
    verdict = build("deepsight")(updates, at_auditor(updates[0], layout=layout)).verdict
    assert verdict.scores.tolist() == [1] * 6 + [0] * 3


def test_clipped_fine_tuning_moves_by_its_rates_in_its_round_alone():
    rule, goal = (
        build("clipped-fine-tuning", every=5, steps=40, rate=0.1, clip=2),
        rows([100, 0])[0],
    )
    updates = rows([0, 0], [0, 0])
    assert not rule(updates, at_auditor(goal, round=4)).step.any()
    # Each gradient is clipped to 2. A triangle of 20 steps sums to 10 peaks: 0.1, then 0.001.
    assert_close(rule(updates, at_auditor(goal, round=5)).step, [2 * 10 * 0.101, 0])
