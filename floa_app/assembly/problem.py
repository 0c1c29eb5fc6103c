"""The data, the model and the recipe, checked against each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import Dataset, Subset

from floa_app.assembly.capacity import require_room_for_model
from floa_app.assembly.choices import Choices, choices_for
from floa_app.assembly.plugins import create, find, require_kept
from floa_app.assembly.tasks import (
    for_plain_classes,
    has_target_columns,
    load_task,
    task_data,
    task_factory,
    task_module,
)
from floa_app.cleansing.distillation import afresh
from floa_app.data.examples import OWN_LOSS, SURVIVAL, Data, from_datasets
from floa_app.data.fields import unpack_for
from floa_app.data.holdout import hold_out
from floa_app.data.loading import is_table, load_data, require_known, with_own_root
from floa_app.data.schema import Schema, base_rates, with_raw_targets
from floa_app.data.stored import initial_description, model_file_in, require_same_classes
from floa_app.models import MODELS
from floa_app.pretrained.inputs import adapted, converter
from floa_app.pretrained.modules import module_for, word_loss
from floa_app.pretrained.opening import check_pretrained, is_pretrained
from floa_app.settings.given import Given
from floa_app.settings.model import Settings
from floa_app.settings.options import parameters_of
from floa_app.settings.specs import DataSpec, TrainingSpec
from floa_app.support.errors import InputError, blame
from floa_app.task import Task
from floa_app.training.batches import Batch
from floa_app.training.evaluation import Metrics
from floa_app.training.network import Network, seeded
from floa_app.training.placement import on_device
from floa_app.training.recipe import Loss, Recipe
from floa_app.training.survival import cox_loss
from strategies.protocol.global_model import GlobalModel
from strategies.sampling import round_size
from strategies.seeding import derive_seed

_LOSSES: dict[str, Loss] = {"next-word": word_loss, SURVIVAL: cox_loss}


@dataclass(frozen=True)
class Problem:
    data: Data
    network: Network
    recipe: Recipe
    fresh: Callable[[int], GlobalModel]
    """Makes an untrained model from a seed."""
    metrics: Metrics | None = None
    chosen: Choices = field(default_factory=dict)
    """The defaults that suit this data, with which the rest was made."""


def check_names(settings: Settings) -> None:
    """Refuse what is wrong with the names alone. A misspelling should not wait for a download."""
    data, training = settings.data, settings.training
    if data.sites and data.site_column:
        raise InputError("set sites, for a file each, or site-column, for one table, but not both")
    if data.sites and data.dataset != DataSpec().dataset:
        raise InputError("sites takes the place of dataset; set only one of them")
    if data.test_sites and not data.has_sites:
        raise InputError("test-sites needs sites or site-column")
    check_pretrained(settings)
    if training.task:
        task_factory(training.task)
        return
    if not is_pretrained(training.model):
        find("model", training.model, MODELS)
    if isinstance(data.dataset, str):
        require_kept("dataset", data.dataset)
        require_known(data.dataset)


def load_problem(
    settings: Settings, device: torch.device, updates: int = 0, stored: Schema | None = None
) -> Problem:
    """Read the data, and build the model for it.

    `updates` is how many of a round's this party holds at once. `stored` is the
    `Data.description()` of the run that goes on, which the data must fit.
    """
    check_names(settings)
    task, spec = load_task(settings), settings.data
    if task and task.train is not None:
        if spec.has_sites:
            raise InputError("this task brings its own data; for sites, leave train and test out")
        with blame(f"task {settings.training.task}"), seeded(0):
            data = task_data(task, task.train, task.test)
    else:
        if spec.image_size and not task and not is_table(spec):  # before decoding
            _size_up(settings.training, (1, spec.image_size, spec.image_size), 2, updates, device)
        data = _data(settings, stored, task)
    with seeded(0):
        data = with_own_root(data, spec, converter(data.description(), settings))
    if data.sites and updates:
        updates = round_size(len(data.sites.devices), settings.run.fraction_train)
    chosen = choices_for(settings, data)
    problem = problem_for(settings.with_defaults(chosen), data, device, task, updates)
    return replace(problem, chosen=chosen)


def _data(settings: Settings, stored: Schema | None, task: Task | None) -> Data:
    """Own data is scaled as `initial-model`'s was, since its weights expect that."""
    initial = None if stored or settings.data.benchmark else initial_description(settings.training)
    how = initial["preprocessing"] if initial else {}
    if isinstance(given := settings.data.dataset, Given) and isinstance(given.value, Dataset):
        data = _from_a_dataset(settings, given.value)
    else:
        data = load_data(settings, stored or _at_any_size(how, settings.data))
    if stored:
        require_same_classes(data, stored)
    elif data.preprocessing.get("kind") == "table":
        from floa_app.data.tables.migration import fitting_detector  # pandas is slow to import

        data = fitting_detector(data, settings)
        if task and task.loss and not (data.classes or data.objective == SURVIVAL):
            as_written = load_data(settings, with_raw_targets(data.description()))
            data = replace(as_written, warnings=data.warnings)
    if task or not is_pretrained(settings.training.model):
        return data
    return adapted(data, settings, initial if "backbone" in how else stored)


def _at_any_size(how: Schema, spec: DataSpec) -> Schema | None:
    """How images were read, their size aside: many models take any."""
    if how.get("kind") != "image" or is_table(spec):
        return None
    scale = {name: how[name] for name in ("mean", "std", "ranges") if name in how}
    return {"preprocessing": scale | {"shape": how["shape"][:1]}}


def _from_a_dataset(settings: Settings, train: Any) -> Data:
    test = settings.data.test_dataset
    if settings.data.has_sites or is_pretrained(settings.training.model):
        raise InputError("a Dataset takes neither sites nor a pretrained model; give a DataFrame")
    if test and not (isinstance(test, Given) and isinstance(test.value, Dataset)):
        raise InputError("beside a Dataset, test-dataset has to be a Dataset too")
    with blame(f"dataset {settings.data.dataset}"), seeded(0):
        if isinstance(test, Given):
            return from_datasets(train, test.value)
        kept, held = (Subset(train, rows.tolist()) for rows in hold_out(len(train)))
        return from_datasets(kept, held)


def problem_for(
    settings: Settings, data: Data, device: torch.device, task: Task | None = None, updates: int = 0
) -> Problem:
    """Build the model for this data. `updates` is how many of a round's the party holds at once."""
    spec = settings.training
    subject = f"task {spec.task}" if task else f"model {spec.model}"
    with seeded(0):  # a user's Dataset may draw
        shape = tuple((example := data.sample(1)[0]).shape[1:])
    if not task:
        if spec.model in MODELS and not example.is_floating_point():
            raise InputError(
                f"{subject} takes no whole numbers; set standardise=true, or scale them"
            )
        _size_up(spec, shape, data.num_outputs, updates, device)
    make = partial(_new_module, settings, data, task, shape)
    module = make(derive_seed(settings.run.seed, "model"))
    if fields := data.preprocessing.get("fields"):
        unpack_for(module, fields)

    def fresh(seed: int) -> GlobalModel:
        """A task's module is one object, which starts as it came unless weights were loaded."""
        if (new := make(seed)) is module and spec.initial_model:
            with blame(subject), seeded(seed, device):
                new = afresh(module)
        return network.initial.with_state(new.state_dict()).to(device)

    with blame(subject):
        require_room_for_model(module, updates, device)
    if spec.initial_model:
        _load_weights(module, model_file_in(spec.initial_model))
    if spec.augment and example.ndim != 4:
        raise InputError("augment needs images of shape (channels, height, width)")
    recipe = Recipe(
        spec.local_steps,
        spec.local_epochs or 0,
        spec.batch_size,
        spec.learning_rate,
        spec.learning_rate_decay,
        spec.weight_decay,
        spec.clip_norm or 0.0,
        spec.augment,
        _LOSSES.get(data.objective),
        task.optimizer if task else None,
        getattr(torch, spec.precision),
    )
    with blame(subject), seeded(0, device):
        network = Network(module.to(device, torch.float32))
        problem = Problem(data.to(device), network, recipe, fresh)
        if task:
            problem = _with_own_functions(problem, task, device)
        _try_one_batch(problem)
    return problem


def _new_module(
    settings: Settings, data: Data, task: Task | None, shape: tuple[int, ...], seed: int
) -> nn.Module:
    with seeded(seed):
        if task:
            with blame(f"task {settings.training.task}"):
                return task_module(task, input_shape=shape, num_classes=data.num_outputs)
        if "backbone" in data.preprocessing:
            return module_for(settings, data)
        rates = base_rates(data.preprocessing)
        return _named_module(settings.training, shape, data.num_outputs, rates)


def _with_own_functions(problem: Problem, task: Task, device: torch.device) -> Problem:
    task = replace(task, loss=on_device(task.loss, device), metrics=on_device(task.metrics, device))
    data, (inputs, targets) = problem.data, problem.data.sample(2)
    with torch.no_grad():
        outputs = problem.network.predict(problem.network.initial, inputs)
    if data.classes and has_target_columns(task):
        task = for_plain_classes(task, outputs, targets)
    elif task.loss and not (data.classes or data.objective) and outputs.numel() != targets.numel():
        data = replace(data, objective=OWN_LOSS)
    recipe = replace(problem.recipe, loss=task.loss or problem.recipe.loss)
    return replace(problem, data=data, recipe=recipe, metrics=task.metrics)


def _size_up(
    spec: TrainingSpec, shape: tuple[int, ...], outputs: int, updates: int, device: torch.device
) -> None:
    """Merely building one of our models with that `hidden-size` could exhaust the memory."""
    if spec.model in MODELS and "hidden_size" in parameters_of(MODELS[str(spec.model)]):
        with seeded(0), torch.device("meta"):
            outline = _named_module(spec, shape, outputs)
        with blame(f"model {spec.model}"):
            require_room_for_model(outline, updates, device)


def _named_module(
    spec: TrainingSpec, shape: tuple[int, ...], outputs: int, rates: Sequence[float] = ()
) -> nn.Module:
    offered = {"input_shape": shape, "num_classes": outputs, "hidden_size": spec.hidden_size}
    offered |= {"base_rates": rates} if spec.model in MODELS else {}
    factory = find("model", spec.model, MODELS)
    return create("model", spec.model, factory, spec.model_options, nn.Module, **offered)


def _load_weights(module: nn.Module, path: Path) -> None:
    with blame(f"initial-model {path}"):
        state = safetensors.torch.load_file(path)
        module.load_state_dict(state)
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise InputError("it holds NaN or infinity")


def _try_one_batch(problem: Problem) -> None:
    """So that a model that does not fit the data fails here, and not on every device."""
    inputs, targets = problem.data.sample(2)
    model, classes = problem.network.initial, len(problem.data.classes)
    with torch.no_grad():
        outputs = problem.network.predict(model, inputs)
    if problem.recipe.loss is None and classes and outputs.shape[-1] < classes:
        raise InputError(f"the model has {outputs.shape[-1]} outputs for {classes} classes")
    batch = Batch(inputs[None], targets[None], model.weights.new_ones(1, len(targets)))
    buffers = {name: buffer.clone() for name, buffer in model.buffers.items()}
    problem.network.gradients(model.weights[None], buffers, batch, problem.recipe)
