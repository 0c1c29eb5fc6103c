"""Failures that are explained to the user in a sentence, without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_EXTRAS = {"h5py": "hdf5", "onnx": "onnx", "onnxscript": "onnx"}
_EXTRAS |= {name: name for name in ("mlflow", "tensorboard")}
_EXTRAS |= dict.fromkeys(("peft", "timm", "transformers"), "pretrained")
_NOT_ON_A_NODE = ("matplotlib", "opacus", "openpyxl", "pyarrow", "torchvision")
_INSTALL = {name: f'in the clone, run: pip install ".[{own}]"' for name, own in _EXTRAS.items()}
_INSTALL |= {name: f"run: pip install {name}" for name in _NOT_ON_A_NODE}
_INSTALL["sklearn"] = "run: pip install scikit-learn"
"""How to get each module that an extra brings, or that a node's small install leaves out."""


class InputError(ValueError):
    """Bad settings or data, found before training. A command prints it, and exits with 2."""


class RunError(RuntimeError):
    """A run that started and could not finish. A command prints it, and exits with 1."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not `known`, which suggests the nearest or lists them all."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5):
        return InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    choices = f"choose from {', '.join(names)}" if names else "there are none"
    return InputError(f"unknown {kind} {name!r}; {choices}")


def require_installed(feature: str, *modules: str) -> None:
    """Raise `InputError`, with the command that installs it, if an optional module is missing."""
    for module in modules:
        if find_spec(module) is None:
            raise InputError(_needs(feature, module))


def _needs(feature: str, module: str) -> str:
    return f"{feature} needs {module}, which is not installed; {_INSTALL[module]}"


def describe(error: BaseException) -> str:
    """An error as one message for the user, with the remedy for a full disk or a missing module."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full, writing {error.filename or 'a log'}; free some space to go on"
    # pandas raises an ImportError of its own from the one that has the name.
    own = error.__cause__ if type(error) is ImportError else error
    if isinstance(own, ModuleNotFoundError) and (top := str(own.name).split(".")[0]) in _INSTALL:
        return _needs("this", top)
    plain = isinstance(error, InputError | RunError) or type(error) is ValueError
    return str(error) if plain else f"{type(error).__name__}: {error}"


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Report whatever fails inside, in a user's file or code, as bad input."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{subject}: {describe(error)}") from error
