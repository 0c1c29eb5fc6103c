"""Federated learning that keeps working when devices lie or fail, as a library.

The functions load on first use, so that importing this package does not import PyTorch.
"""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from floa_app.support.clashes import require_unshadowed
from floa_app.support.errors import InputError, RunError
from floa_app.task import Task

if TYPE_CHECKING:
    from floa_app.api.cleansing import cleanse
    from floa_app.api.results import Result, Round, SweepResult, load
    from floa_app.api.running import rounds, run
    from floa_app.api.sweeping import sweep

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "Result",
    "Round",
    "RunError",
    "SweepResult",
    "Task",
    "cleanse",
    "load",
    "rounds",
    "run",
    "sweep",
]

_MODULES = {
    **dict.fromkeys(["Result", "Round", "SweepResult", "load"], "results"),
    **dict.fromkeys(["rounds", "run"], "running"),
    "sweep": "sweeping",
    "cleanse": "cleansing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_unshadowed()
    draws = random.getstate()  # from which some libraries draw as they are imported
    module = import_module(f"{__name__}.api.{_MODULES[name]}")
    random.setstate(draws)
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
