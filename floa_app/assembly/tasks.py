"""A user's task: what its targets mean, and in which shape its own functions take them."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from floa_app.assembly.plugins import Factory, create, find
from floa_app.data.examples import Data, from_datasets
from floa_app.settings.given import Given
from floa_app.settings.model import Settings
from floa_app.settings.options import parameters_of
from floa_app.support.errors import InputError
from floa_app.task import Task
from floa_app.training.network import seeded
from strategies.seeding import derive_seed

Result = TypeVar("Result")


def task_factory(task: str | Given) -> Factory:
    """What makes the `Task` that the setting names or holds."""
    if isinstance(task, str) and ":" not in task:
        raise InputError(f"task = {task!r}: expected module:factory")
    return find("task", task, {})


def load_task(settings: Settings, data: str = "") -> Task | None:
    """The run's task, if it has one. `data` is a deployed party's own path."""
    spec, seed = settings.training, settings.run.seed
    if not spec.task:
        return None
    factory = task_factory(spec.task)
    with seeded(derive_seed(seed, "task")):
        return create("task", spec.task, factory, spec.task_options, Task, seed=seed, data=data)


def task_module(task: Task, **offered: Any) -> nn.Module:
    """The task's model. A factory gets those of `offered` that it names without a default."""
    if isinstance(task.model, nn.Module):
        return task.model
    wanted = [n for n, own in parameters_of(task.model).items() if own.default is own.empty]
    return task.model(**{name: offered[name] for name in wanted if name in offered})


def task_data(task: Task, train: Any, test: Any) -> Data:
    """The examples in a task's two data sets."""
    if test is None:
        raise InputError("it has train but no test; give both, or neither")
    return from_datasets(train, test, several_labels=_is_binary_cross_entropy(task, train))


def _is_binary_cross_entropy(task: Task, train: Any) -> bool:
    """By its type, or by what it gives, since it may be wrapped in a function."""
    if task.loss is None or isinstance(task.loss, nn.BCEWithLogitsLoss):
        return task.loss is not None
    # A loss of any other kind may fail in any way on outputs of the targets' shape.
    with suppress(Exception), seeded(0), warnings.catch_warnings(action="ignore"):
        targets = torch.as_tensor(train[0][1]).float()[None]
        outputs = torch.randn_like(targets)
        wanted = binary_cross_entropy_with_logits(outputs, targets)
        return bool(torch.isclose(task.loss(outputs, targets), wanted))
    return False


def has_target_columns(task: Task) -> bool:
    """A deployed party's task may lack either set."""
    sets: list[Any] = [task.train, task.test]
    return any(torch.as_tensor(own[0][1]).ndim for own in sets if own is not None and len(own))


def for_plain_classes(task: Task, outputs: Tensor, targets: Tensor) -> Task:
    """Classes of shape (n, 1) are kept as (n,). A function that needs its own shape gets it."""

    def fitted(own: Callable[[Tensor, Tensor], Result] | None) -> Any:
        if own is None:
            return None
        try:
            with warnings.catch_warnings(action="error"):  # broadcasting only warns
                own(outputs, targets)
        except (RuntimeError, ValueError, IndexError, UserWarning):
            return lambda found, wanted: own(found, wanted[:, None])
        return own

    return replace(task, loss=fitted(task.loss), metrics=fitted(task.metrics))
