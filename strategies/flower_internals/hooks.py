"""Checks that Flower has the internals that we use, and that a patch of one takes effect."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from types import ModuleType

NEEDED = "1.42"
"""The release of Flower that this package is written for, as pinned in `pyproject.toml`."""


class HookError(RuntimeError):
    """The installed Flower lacks an internal that we use, or would ignore our patch of it."""

    def __init__(self, cause: object) -> None:
        found = f"cannot hook into Flower {version('flwr')}: {cause}"
        super().__init__(f'{found}; this needs Flower {NEEDED}: pip install "flwr=={NEEDED}.*"')


@contextmanager
def hooking() -> Iterator[None]:
    """Raise `HookError` if an import or an attribute inside is missing."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise HookError(error) from error


def require(owner: object, *names: str) -> None:
    """Raise `HookError` now for a missing attribute, which would otherwise fail in mid-run."""
    with hooking():
        for name in names:
            getattr(owner, name)


def patch(module: ModuleType, name: str, new: object, user: Callable[..., object]) -> None:
    """Replace a name in a module, after checking that Flower's function `user` looks it up there.

    A plain assignment succeeds even if Flower has renamed it, or has bound it by `from … import`.
    """
    require(module, name)
    function = inspect.unwrap(user)
    names, scope = function.__code__.co_names, function.__globals__
    if name not in names or not (scope is vars(module) or module in map(scope.get, names)):
        raise HookError(f"{function.__name__} does not use {module.__name__}.{name}")
    setattr(module, name, new)
