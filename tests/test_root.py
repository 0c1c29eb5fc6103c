"""The root data, against gradient steps that are worked out here."""

import numpy as np
import pytest
import torch
from helpers import assert_close, normal
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, one_hot
from torch.utils.data import TensorDataset

from floa_app.assembly.experiment import assemble
from floa_app.parties.root_backend import LearnerBackend
from floa_app.settings.model import validate
from floa_app.training.state import MemoryStore
from strategies.audit.callbacks import CallbackRoot
from strategies.audit.grouping import class_groups
from strategies.audit.module_backend import ModuleBackend, RootRecipe
from strategies.audit.root import Root
from strategies.protocol.global_model import GlobalModel

INPUTS, LABELS = normal(12, 3), torch.tensor([0] * 8 + [2] * 4)
WEIGHT, BIAS = normal(4, 3, seed=1), normal(4, seed=2)
MODEL = GlobalModel.of({"weight": WEIGHT, "bias": BIAS})


def step(inputs, labels, weight=WEIGHT, bias=BIAS):
    """One step of 0.1 against the gradient of a linear model's cross-entropy."""
    errors = (inputs @ weight.T + bias).softmax(1) - one_hot(labels, len(bias))
    return -0.1 * torch.cat([(errors.T @ inputs).flatten(), errors.sum(0)]) / len(inputs)


def root_of(module=None, inputs=INPUTS, targets=LABELS, **recipe):
    model = GlobalModel.of(module.state_dict()) if module else MODEL
    data, recipe = TensorDataset(inputs, targets), RootRecipe(**{"steps": 1} | recipe)
    return Root(model, 1, {}, 0, "auditor", ModuleBackend(module or nn.Linear(3, 4), data, recipe))


def assert_same_rows(found, expected):
    assert len(found) == len(expected)
    assert torch.cdist(torch.stack(expected), found).amin(dim=1).max() < 1e-4


def test_the_update_and_the_references_are_training_on_the_classes():
    root = root_of(inputs=(alike := INPUTS[:1].repeat(12, 1)))
    assert_close(root_of().update(), step(INPUTS, LABELS))
    references = root.references(20)
    assert sorted(references.examples.tolist()) == [0, 0, 4, 8]
    each = [step(alike[:1], torch.tensor([label])) for label in range(4)]
    assert_same_rows(references.updates[references.known], each[::2])
    assert_same_rows(references.updates[~references.known], each[1::2])


def test_classes_share_groups_in_proportion():
    groups, stand_ins = class_groups(np.arange(30), np.arange(30, 40), 8, np.random.default_rng(0))
    assert [len(own) for own in groups + stand_ins] == [5] * 8
    assert set(np.concatenate(stand_ins)) == set(range(30, 40))


def test_a_balanced_loss_counts_each_class_the_same():
    losses = cross_entropy(INPUTS @ WEIGHT.T + BIAS, LABELS, reduction="none")
    assert_close(root_of().loss(MODEL.weights), losses.mean())
    balanced = root_of().loss(MODEL.weights, balanced=True)
    assert_close(balanced, losses[:8].mean() / 2 + losses[8:].mean() / 2)


def test_pretend_devices_train_on_examples_that_the_references_lack():
    # An example moves only its own column.
    rehearsal = root_of(nn.Linear(12, 3, bias=False), torch.eye(12)).rehearse(20, 8)
    used, pretended = (
        own.view(-1, 3, 12).abs().sum(dim=(0, 1)) > 0
        for own in (rehearsal.references.updates, rehearsal.updates)
    )
    assert (int(used.sum()), len(rehearsal.updates)) == (9, 8)
    assert pretended.any()
    assert not (used & pretended).any()
    assert torch.equal(rehearsal.layer[1].sum(dim=0) > 0, used)


@pytest.mark.parametrize("outputs", [1, 2])
def test_with_two_classes_it_knows_what_swapped_labels_do(outputs):
    def loss(found, wanted):
        return binary_cross_entropy_with_logits(found[:, -1], wanted.float())

    module, labels = nn.Linear(3, outputs, bias=False), LABELS // 2
    apart = INPUTS[8:].mean(0) - INPUTS[:8].mean(0)
    module.weight.data = torch.stack([0 * apart, 4 * apart / (apart @ apart)])[-outputs:]
    rehearsal = root_of(module, targets=labels, loss=loss).rehearse(20, 4)
    opposite = root_of(module, targets=1 - labels, loss=loss).rehearse(20, 4).references.updates
    assert_close(rehearsal.mislabelled.sum(dim=0), opposite.sum(dim=0))


@pytest.mark.parametrize(
    ("width", "targets", "recipe", "classes"),
    [
        (4, LABELS, {}, 4),
        (4, LABELS[:, None], {"loss": lambda found, own: cross_entropy(found, own[:, 0])}, 4),
        (9, LABELS, {"num_classes": 3}, 3),
        (1, INPUTS[:, :1], {"loss": mse_loss}, 0),
        (1, torch.arange(12), {"loss": lambda found, own: mse_loss(found[:, 0], 1.0 * own)}, 0),
    ],
)
def test_the_classes_follow_the_models_outputs(width, targets, recipe, classes):
    root = root_of(nn.Linear(3, width), targets=targets, **recipe)
    assert len(root.references(20).updates) == (classes or 10)
    assert root.loss(root.model.weights, balanced=True).isfinite()
    assert root.rehearse(20, 4).updates.any()


def test_a_model_may_give_its_loss_more_than_logits():
    class Two(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs), inputs

    (module := Two(3, 4)).load_state_dict(MODEL.state_dict())
    root = root_of(module, loss=lambda found, wanted: cross_entropy(found[0], wanted))
    assert_close(root.update(), step(INPUTS, LABELS))


def test_tied_weights_and_a_lone_example_under_batch_norm_are_no_obstacle():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    root = root_of(module, targets=torch.tensor([0] * 11 + [1]))
    assert root.rehearse(20, 4).references.updates.any(dim=1).all()
    assert root.loss(root.model.weights).isfinite()
    assert_close(root.buffers()["1.running_mean"], 0.1 * module[0](INPUTS).mean(0).detach())


def test_a_root_that_is_given_the_results_trains_no_second_time():
    first = root_of()
    expected = first.update(), first.rehearse(20, 4).updates
    second = root_of(inputs=-INPUTS)
    second.kept.update(first.kept)
    assert all(map(torch.equal, (second.update(), second.rehearse(20, 4).updates), expected))


@pytest.mark.parametrize("present", [[0, 2], [3], [0, 1, 2, 3]])
def test_callbacks_get_stand_ins_as_if_their_examples_were_relabelled(present):
    def train_classes(state, context):
        for label in present:
            moved = step(INPUTS[label][None], torch.tensor([label]), **state)
            yield MODEL.layout.views(MODEL.layout.flatten(state) + moved)

    root = CallbackRoot(MODEL, 1, {}, 0, "auditor", None, None, None, train_classes)
    missing, found = sorted({0, 1, 2, 3} - {*present}), root.references(20)
    pairs = zip(present * 4, present + missing, strict=False)
    assert_same_rows(found.updates, [step(INPUTS[k][None], torch.tensor([c])) for k, c in pairs])
    assert int(found.known.sum()) == len(present)


@pytest.mark.parametrize(("trainer", "keeps"), [("sgd", False), ("fl-oa", True)])
def test_the_root_of_a_run_keeps_its_trainers_state_from_its_own_update_alone(trainer, keeps):
    experiment, store = assemble(validate({"trainer": trainer})), MemoryStore()
    rows = experiment.split.root
    backend = LearnerBackend(experiment.learner, rows, experiment.words, store, "auditor")
    root = Root(experiment.initial_model, 1, {}, 0, "auditor", backend)
    assert (root.rehearse(20, 4).keeps_state, root.noisy_lengths()) == (keeps, None)
    assert not store.load("auditor", 1)
    root.update()
    assert bool(store.load("auditor", 1)) == keeps
