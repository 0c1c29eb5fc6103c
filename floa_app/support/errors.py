"""Failures that are explained to the user in a sentence, without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_NOT_ON_A_NODE = ("matplotlib", "openpyxl", "pyarrow", "torchvision")
_EXTRA = {name: name for name in _NOT_ON_A_NODE} | {"sklearn": "scikit-learn"}


class InputError(ValueError):
    """Bad settings or data, found before training. A command prints it, and exits with 2."""


class RunError(RuntimeError):
    """A run that started and could not finish. A command prints it, and exits with 1."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    names = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5):
        return InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    choices = f"choose from {', '.join(names)}" if names else "there are none"
    return InputError(f"unknown {kind} {name!r}; {choices}")


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full, writing {error.filename or 'a log'}; free some space to go on"
    if isinstance(error, ModuleNotFoundError) and (
        package := _EXTRA.get(str(error.name).partition(".")[0])
    ):
        return f"this needs a package that a node's small install lacks: pip install {package}"
    plain = isinstance(error, InputError | RunError) or type(error) is ValueError
    return str(error) if plain else f"{type(error).__name__}: {error}"


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Report whatever fails inside, in a user's file or code, as bad input."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{subject}: {describe(error)}") from error
