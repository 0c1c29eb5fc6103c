"""`privacy-epsilon`, against Google's accountant and against gradients taken one by one."""

import json

import dp_accounting
import numpy as np
import pytest
import torch
from federation import edit, play, refusals
from helpers import assert_close, command, normal
from records import patients, saved

from floa_app import InputError
from floa_app.assembly.experiment import assemble
from floa_app.data.examples import DatasetExamples, TensorExamples
from floa_app.deploy.checking import parties_in
from floa_app.deploy.trial import loopback_copy
from floa_app.parties.accounts import AccountFile, pay, rounds_left
from floa_app.settings.model import validate
from floa_app.training.batches import Job, Noise
from floa_app.training.budget import Budget, Spending
from floa_app.training.learner import Learner
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from floa_app.training.state import MemoryStore
from floa_app.training.trainers.sgd import SGD
from strategies.private.keystream import repeatable_seed


def independently(spent, delta=1e-5):
    accountant = dp_accounting.rdp.RdpAccountant()
    for rate, multiplier, steps in spent:
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
        accountant.compose(step, steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize("epsilon", [0.5, 2, 8])
@pytest.mark.parametrize("rate", [0.01, 0.1, 1])
def test_the_account_agrees_with_another_and_lasts_for_the_planned_rounds(tmp_path, epsilon, rate):
    budget, paid = Budget(epsilon, 1e-5, 1, rounds=10), []
    cost = budget.for_a_round(rate, 5)
    foreseen = rounds_left(AccountFile(tmp_path / "account"), budget, cost, 1000)
    while (spent := pay(AccountFile(tmp_path / "account"), budget, cost)) is not None:
        paid.append(spent)
    assert foreseen == len(paid) in (10, 11)  # the search for the noise stops within 1%
    for rounds in (1, 10):
        expected = independently([cost._replace(steps=5 * rounds)])
        assert paid[rounds - 1] == pytest.approx(expected, rel=0.01)
    assert 0.98 * epsilon < paid[9] <= paid[-1] <= epsilon


def one_step(settings, rows, noise, seed=0):
    """The gradient that a device takes one step along."""
    own = {"strategy": "fedavg", "attack": "none", "local-steps": 1, "learning-rate": 1}
    experiment = assemble(validate(own | {"privacy-epsilon": 8} | settings))
    job = Job(rows, 0, noise=Noise(noise, repeatable_seed(seed)))
    (trained,) = experiment.learner.train(experiment.initial_model, 1, [job], MemoryStore())
    return -trained.update, experiment


@pytest.mark.parametrize(("model", "clip"), [("mlp", 0.1), ("mlp", 3), ("cnn", 1)])
def test_each_examples_gradient_is_clipped_on_its_own(model, clip):
    settings = {"model": model, "privacy-clip": clip, "batch-size": 20}
    found, experiment = one_step(settings, np.arange(12), Spending(1, 0, 1))
    module, expected = experiment.learner.network.module, 0
    train = experiment.data.train
    for inputs, target in zip(train.inputs_at(torch.arange(12)), train.targets[:12], strict=True):
        loss = torch.nn.functional.cross_entropy(module(inputs[None]), target[None])
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, module.parameters())])
        expected += gradient * min(1, clip / gradient.norm()) / 20
    assert_close(found, expected, 1e-3)


class Jittered(torch.utils.data.Dataset):
    """Images with a random transform."""

    def __init__(self, images):
        self.images = images

    def __getitem__(self, row):
        return self.images[row] + torch.randn(1, 8, 8), 0


@pytest.mark.parametrize("draws", ["augment", "dropout", "augment dropout", "transform dropout"])
@pytest.mark.parametrize("left_out", [0, 17, 39])
def test_one_example_moves_the_sum_by_the_clip_at_most_whatever_is_drawn(draws, left_out):
    images, targets, clip = normal(40, 1, 8, 8), torch.arange(40) % 3, 0.1
    with seeded(0):
        dropout = [torch.nn.Dropout(0.5)] * ("dropout" in draws)
        layers = torch.nn.Flatten(), torch.nn.Linear(64, 16), *dropout, torch.nn.Linear(16, 3)
    network = Network(torch.nn.Sequential(*layers))
    recipe = Recipe(steps=1, batch_size=1, learning_rate=1, augment="augment" in draws)

    def summed(rows, secret=0):
        if "transform" in draws:
            examples = DatasetExamples(Jittered(images), targets)
        else:  # as in a device's own file, the later rows move up
            examples, rows = TensorExamples(images[rows], targets[rows]), np.arange(len(rows))
        learner = Learner(network, examples, recipe, SGD(), Budget(8, 1e-5, clip, 1))
        job = Job(rows, 0, noise=Noise(Spending(1, 0, 1), repeatable_seed(secret)))
        return learner.train(network.initial, 1, [job], MemoryStore())[0].update

    everyone = np.arange(40)
    moved = (summed(everyone) - summed(np.delete(everyone, left_out))).norm()
    assert moved == pytest.approx(clip, rel=1e-3)
    # They do draw, and not from the job's seed, which every party knows.
    assert (summed(everyone) - summed(everyone, secret=1)).norm() > 2 * clip


def test_the_noise_is_as_booked_even_when_the_sample_is_empty():
    settings = {"privacy-clip": 2, "batch-size": 10}
    first, second = (one_step(settings, np.arange(9), Spending(1e-9, 3, 1), s)[0] for s in (0, 1))
    assert first.std() == pytest.approx(3 * 2 / 10, rel=0.04)
    assert abs(first.mean()) < 0.03
    assert (first.abs() > 2 * 0.6).float().mean() == pytest.approx(0.0455, abs=0.01)
    assert abs(torch.cosine_similarity(first, second, 0)) < 0.05


def test_examples_are_sampled_one_by_one_at_the_booked_rate():
    settings, same = {"privacy-clip": 0.01, "batch-size": 1}, np.zeros(40, int)
    counts = np.array(
        [one_step(settings, same, Spending(0.25, 0, 1), s)[0].norm() / 0.01 for s in range(40)]
    )
    assert counts.mean() == pytest.approx(40 * 0.25, rel=0.15)
    assert counts.var() == pytest.approx(40 * 0.25 * 0.75, rel=0.5)


@pytest.mark.parametrize("private", ["false", "true"])
def test_the_audit_tells_noise_from_attack(floa, private):
    settings = "strategy=fl-oa-cone num-devices=8 fraction-train=1 num-server-rounds=12"
    run = floa(*settings.split(), "privacy-epsilon=8", "privacy-clip=2", f"private={private}")
    summary = run.summary
    assert 7.9 < summary["epsilon"] <= 8
    assert "ε = 7.9" in run.output
    assert summary["final"]["accuracy"] > 40
    assert summary["sidelined-rate"] < 0.1
    assert summary["attacker-weight"] < 0.2


def test_a_real_device_pays_for_repeated_rounds_and_new_runs_and_then_stops(init, make_link):
    settings = "privacy-epsilon=2 strategy=fedavg fraction-train=1 checkpoint-every=1"
    folder = init(*settings.split(), "num-server-rounds=3")
    edit(folder / "server/settings.toml", "num-server-rounds = 3", "num-server-rounds = 2")
    first = play(make_link, folder)
    epsilon, weights = first.summary["epsilon"], first.weights
    again = play(make_link, folder, resume_from=1)
    assert epsilon < again.summary["epsilon"] <= 2
    assert not torch.allclose(again.weights, weights, atol=1e-3)  # the noise is not from `seed`
    accounts = [json.loads(path.read_text()) for path in folder.glob("*/privacy-account.json")]
    assert [[own["steps"] for own in account["spent"]] for account in accounts] == [[15]] * 4
    most = max(independently(own.values() for own in account["spent"]) for account in accounts)
    assert again.summary["epsilon"] == pytest.approx(most, rel=0.01)

    edit(folder / "server/settings.toml", "num-server-rounds = 2", "num-server-rounds = 1")
    assert play(make_link, folder, resume_from=1).summary["epsilon"] == pytest.approx(most, 0.01)

    # Neither more rounds nor a new run start, and the finished run stays as it is.
    before = {path: path.read_bytes() for path in again.folder.rglob("*") if path.is_file()}
    edit(folder / "server/settings.toml", "num-server-rounds = 1", "num-server-rounds = 3")
    with pytest.raises(InputError, match=r"budget is spent: .* lasts for 0 of the 2 rounds"):
        play(make_link, folder)
    assert {path: path.read_bytes() for path in again.folder.rglob("*") if path.is_file()} == before
    again.folder.rename(folder / "old-run")
    with pytest.raises(InputError, match="lasts for 0 of the 3 rounds"):
        play(make_link, folder)
    assert not again.folder.exists()

    # One device with new data, and so a new account, is enough for this rule.
    (folder / "device-2/privacy-account.json").unlink()
    reasons = refusals(play(make_link, folder), 1)
    assert reasons == dict.fromkeys([0, 1, 3], "the node failed: its privacy budget is spent")


def test_a_server_with_more_rounds_than_its_devices_plan_for_does_not_start(init, make_link):
    folder = init("privacy-epsilon=2", "strategy=fedavg", "fraction-train=1")
    edit(folder / "server/settings.toml", "num-server-rounds = 2", "num-server-rounds = 9")
    with pytest.raises(InputError, match="lasts for 2 of the 9 rounds"):
        play(make_link, folder)
    assert not list(folder.glob("*/privacy-account.json"))


def test_a_trial_spends_nothing_as_its_devices_get_the_root_data(init, make_link, tmp_path):
    folder = init("privacy-epsilon=8", "strategy=fedavg", "fraction-train=1")
    assert command("deploy", "check", folder / "device-0").exit_code == 0
    loopback_copy(parties_in(folder), tmp_path / "trial", 2)
    for path in folder.glob("device-*/data.npz"):
        path.unlink()
    assert list((tmp_path / "trial").rglob("*.npz")) == []
    run = play(make_link, tmp_path / "trial")
    assert [line["admitted"] for line in run.lines("metrics")] == [4, 4]
    assert not list(folder.glob("*/privacy-account.json"))


def test_sites_rows_are_not_handed_to_an_auditor(floa, tmp_path):
    settings = f"dataset={saved(patients(), tmp_path / 't.csv')}", "privacy-epsilon=8"
    done = command("deploy", "init", "f", *settings, "--split-data")
    assert (done.exit_code, "needs root-dataset" in done.output) == (2, True)
    assert command("deploy", "init", "f", *settings, "--server-only").exit_code == 0


@pytest.mark.parametrize("content", ["", "{}", '{"format-version": 1, "spent": [{"rate": 1}]}'])
def test_a_damaged_account_is_not_taken_for_an_empty_one(tmp_path, content):
    (path := tmp_path / "account.json").write_text(content)
    with pytest.raises(ValueError, match=r"account\.json"):
        pay(AccountFile(path), Budget(1, 1e-5, 1, 1), Spending(0.1, 9, 1))
    assert path.read_text() == content


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("model=mine:with_batchnorm", "cannot cover BatchNorm"),
        ("privacy-epsilon=1e-9", "privacy-epsilon = 1e-09"),
        ("privacy-delta=1", "privacy-delta"),
    ],
)
def test_a_budget_that_cannot_hold_is_refused(floa, settings, cause):
    run = floa("privacy-epsilon=8", settings)
    assert (run.code, cause in run.output) == (2, True), run.output


@pytest.mark.parametrize("trainer", ["fl-oa", "fedspeed", "feddyn"])
def test_the_trainers_keep_within_the_budget(floa, trainer):
    run = floa("privacy-epsilon=8", f"trainer={trainer}", "strategy=fltrust", "num-devices=4")
    assert 0 < run.summary["epsilon"] <= 8
    assert all(line["admitted"] == line["selected"] for line in run.lines("metrics"))


@pytest.mark.parametrize("private", ["false", "true"])
def test_the_auditor_trains_the_first_model_for_free(floa, private):
    usual = "strategy=fl-oa-cone", "attack=none", "privacy-epsilon=8", "num-server-rounds=1"
    started, cold = (floa(*usual, f"private={private}", *own) for own in ((), ("root-start=0",)))
    assert "root-start=30" in started.output
    assert started.summary["accuracy"] > cold.summary["accuracy"] + 30
    assert started.summary["epsilon"] == cold.summary["epsilon"]


def test_root_start_is_what_root_only_would_have_learnt(floa):
    usual = "strategy=root-only", "attack=none", "batch-size=100"  # every batch is the whole root
    started = floa(*usual, "root-start=2", "num-server-rounds=1", "trainer=sgd")
    torch.testing.assert_close(started.weights, floa(*usual, "trainer=sgd").weights)
    assert "root-start needs an auditor" in floa("strategy=fedavg", "root-start=2").output
