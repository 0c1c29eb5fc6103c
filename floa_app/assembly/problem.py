"""The data, the model and the recipe, checked against each other."""

from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import Subset

from floa_app.assembly import given
from floa_app.assembly.capacity import require_room_for_model
from floa_app.assembly.plugins import Factory, create, find
from floa_app.assembly.tasks import for_plain_classes, has_target_columns, task_data
from floa_app.data.examples import Data, from_datasets
from floa_app.data.fields import unpack_for
from floa_app.data.holdout import hold_out
from floa_app.data.loading import is_table, load_data, require_known, with_own_root
from floa_app.data.schema import Schema
from floa_app.data.stored import initial_model_file, require_same_classes
from floa_app.models import MODELS
from floa_app.pretrained.inputs import adapted, converter
from floa_app.pretrained.modules import module_for, word_loss
from floa_app.pretrained.opening import check_pretrained, is_pretrained
from floa_app.settings.model import Settings
from floa_app.settings.options import parameters_of
from floa_app.support.errors import InputError, blame
from floa_app.task import Task
from floa_app.training.batches import Batch
from floa_app.training.evaluation import Metrics
from floa_app.training.network import Network, seeded
from floa_app.training.placement import on_device
from floa_app.training.recipe import Recipe
from strategies.sampling import round_size
from strategies.seeding import derive_seed


@dataclass(frozen=True)
class Problem:
    data: Data
    network: Network
    recipe: Recipe
    metrics: Metrics | None = None


def check_names(settings: Settings) -> None:
    """A misspelling should not wait for a download."""
    _check_sites(settings)
    check_pretrained(settings)
    if settings.task:
        _task_factory(settings)
        return
    if not is_pretrained(settings.model):
        find("model", settings.model, MODELS)
    if not given.is_given(settings.dataset):
        if settings.dataset.startswith(given.PREFIX) and not Path(settings.dataset).exists():
            raise given.gone("dataset", settings.dataset)
        require_known(settings.dataset)


def _check_sites(settings: Settings) -> None:
    if settings.task and settings.has_sites:
        raise InputError("a task brings its own data, so it takes neither sites nor site-column")
    if settings.sites and settings.site_column:
        raise InputError("set sites, for a file each, or site-column, for one table, but not both")
    if settings.sites and settings.dataset != Settings().dataset:
        raise InputError("sites takes the place of dataset; set only one of them")
    if settings.test_sites and not settings.has_sites:
        raise InputError("test-sites needs sites or site-column")


def load_problem(
    settings: Settings, device: torch.device, updates: int = 0, stored: Schema | None = None
) -> Problem:
    """`stored` is the `Data.description()` of the run that goes on, which the data must fit."""
    check_names(settings)
    if not settings.task:
        if (side := settings.image_size) and not is_table(settings.dataset):  # before decoding
            _size_up(settings, (1, side, side), 2, updates, device)
        data = _data(settings, stored)
        if is_pretrained(settings.model):
            data = adapted(data, settings, stored)
        data = with_own_root(data, settings, converter(data.description(), settings))
        if data.sites and updates:
            updates = round_size(len(data.sites.devices), settings.fraction_train)
        return problem_for(settings, data, device, None, updates)
    task = load_task(settings)
    with blame(f"task {settings.task}"), seeded(0):
        data = task_data(task, task.train, task.test)
    with seeded(0):
        data = with_own_root(data, settings)
    return problem_for(settings, data, device, task, updates)


def _data(settings: Settings, stored: Schema | None) -> Data:
    is_given = given.is_given(settings.dataset)
    data = _given_data(settings) if is_given else load_data(settings, stored)
    if stored:
        require_same_classes(data, stored)
    elif data.preprocessing.get("kind") == "table":
        from floa_app.data.tables.migration import fitting_detector  # pandas is slow to import

        data = fitting_detector(data, settings)
    return data


def _given_data(settings: Settings) -> Data:
    """From a `Dataset` that was handed over in Python."""
    if settings.has_sites or is_pretrained(settings.model):
        raise InputError("a Dataset takes neither sites nor a pretrained model; give a DataFrame")
    if settings.test_dataset and not given.is_given(settings.test_dataset):
        raise InputError("beside a Dataset, test-dataset has to be a Dataset too")
    objects = given.objects.get()
    train = objects[settings.dataset].value
    with blame(f"dataset {settings.dataset}"), seeded(0):
        if settings.test_dataset:
            return from_datasets(train, objects[settings.test_dataset].value)
        kept, held = (Subset(train, rows.tolist()) for rows in hold_out(len(train)))
        return from_datasets(kept, held)


def _task_factory(settings: Settings) -> Factory:
    if ":" not in settings.task:
        raise InputError(f"task = {settings.task!r}: expected module:factory")
    return find("task", settings.task, {})


def load_task(settings: Settings, data: str = "") -> Task:
    """`data` is a deployed party's own path."""
    factory = _task_factory(settings)
    with seeded(derive_seed(settings.seed, "task")):
        return create(
            "task",
            settings.task,
            factory,
            settings.task_options,
            Task,
            seed=settings.seed,
            data=data,
        )


def problem_for(
    settings: Settings, data: Data, device: torch.device, task: Task | None = None, updates: int = 0
) -> Problem:
    """`updates` is how many of a round's this party holds at once."""
    subject = f"task {settings.task}" if task else f"model {settings.model}"
    with seeded(0):  # a user's Dataset may draw
        shape = tuple((example := data.sample(1)[0]).shape[1:])
    if not task:
        if settings.model in MODELS and not example.is_floating_point():
            raise InputError(f"{subject} takes no whole numbers; scale the inputs to fractions")
        _size_up(settings, shape, data.num_outputs, updates, device)
    with seeded(derive_seed(settings.seed, "model")):
        if task:
            module = _task_module(task, subject)
        elif "backbone" in data.preprocessing:
            module = module_for(settings, data)
        else:
            module = _named_module(settings, shape, data.num_outputs)
    if fields := data.preprocessing.get("fields"):
        unpack_for(module, fields)
    _require_room(subject, module, updates, device)
    if settings.initial_model:
        _load_weights(module, initial_model_file(settings))
    if settings.augment and data.sample(1)[0].ndim != 4:
        raise InputError("augment needs images of shape (channels, height, width)")
    recipe = Recipe(
        settings.local_steps,
        settings.local_epochs,
        settings.batch_size,
        settings.learning_rate,
        settings.learning_rate_decay,
        settings.weight_decay,
        settings.clip_norm,
        settings.augment,
        word_loss if data.objective == "next-word" else None,
        task.optimizer if task else None,
        getattr(torch, settings.precision),
    )
    with blame(subject), seeded(0, device):
        network = Network(module.to(device, torch.float32))
        problem = Problem(data.to(device), network, recipe)
        if task:
            problem = _with_own_functions(problem, task, device)
        _try_one_batch(problem)
    return problem


def _with_own_functions(problem: Problem, task: Task, device: torch.device) -> Problem:
    task = replace(task, loss=on_device(task.loss, device), metrics=on_device(task.metrics, device))
    if problem.data.classes and has_target_columns(task):
        inputs, targets = problem.data.sample(2)
        with torch.no_grad():
            outputs = problem.network.predict(problem.network.initial, inputs)
        task = for_plain_classes(task, outputs, targets)
    return replace(problem, recipe=replace(problem.recipe, loss=task.loss), metrics=task.metrics)


def _require_room(subject: str, module: nn.Module, updates: int, device: torch.device) -> None:
    with blame(subject):
        require_room_for_model(module, updates, device)


def _size_up(
    settings: Settings, shape: tuple[int, ...], outputs: int, updates: int, device: torch.device
) -> None:
    """Merely building one of our models with that `hidden-size` could exhaust the memory."""
    if settings.model in MODELS and "hidden_size" in parameters_of(MODELS[settings.model]):
        with seeded(0), torch.device("meta"):
            outline = _named_module(settings, shape, outputs)
        _require_room(f"model {settings.model}", outline, updates, device)


def _named_module(settings: Settings, shape: tuple[int, ...], outputs: int) -> nn.Module:
    return create(
        "model",
        settings.model,
        find("model", settings.model, MODELS),
        settings.model_options,
        nn.Module,
        input_shape=shape,
        num_classes=outputs,
        hidden_size=settings.hidden_size,
    )


def _task_module(task: Task, subject: str) -> nn.Module:
    with blame(subject):
        return task.model if isinstance(task.model, nn.Module) else task.model()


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
