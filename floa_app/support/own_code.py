"""Tell a failure in the user's own code from one in ours, and keep its traceback."""

import sys
import traceback
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

from floa_app.support.errors import InputError, RunError, describe

_OURS = ("floa_app", "strategies", "attacks")
_ON_THEIR_BEHALF = "floa_app.assembly.functions"

stops_at_own_errors = ContextVar("stops_at_own_errors", default=False)
"""Set in a call from Python, where a bug should be raised, and not pass for a party's crash."""


def survived(error: Exception) -> str:
    """Describe a failure that costs only one party's reply, or one cell of a sweep."""
    if stops_at_own_errors.get() and own_error(error):
        raise error
    return describe(error)


def own_error(error: BaseException) -> BaseException | None:
    """The error, or the one that ours wraps, if it came through the user's own code."""
    cause = error.__cause__
    if isinstance(error, InputError) and type(cause) is ValueError:
        return None  # which is how a rule or an attack refuses an option
    if isinstance(error, InputError | RunError):
        return own_error(cause) if cause else None
    modules = {
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    return error if _ON_THEIR_BEHALF in modules or own_frames(error) else None


def own_frames(error: BaseException) -> traceback.StackSummary:
    """From the first of the user's frames on; empty if there is none."""
    frames = list(traceback.walk_tb(error.__traceback__))
    first = next((k for k, (frame, _) in enumerate(frames) if _is_own(frame)), len(frames))
    return traceback.StackSummary.extract(iter(frames[first:]))


def _is_own(frame: FrameType) -> bool:
    """Neither this package, Python's library nor an installed one."""
    name = frame.f_globals.get("__name__") or ""
    package = name.partition(".")[0]
    if not name or package in _OURS or package in sys.stdlib_module_names:
        return False
    folders = Path(frame.f_globals.get("__file__") or "").parts
    return package == "__main__" or not {"site-packages", "dist-packages"} & set(folders)
