"""Why a node gives no answer, in the fixed words that may leave it.

An error's own text may quote a cell or a path, so it stays in the node's log.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

import torch

from floa_app.parties import accounts
from floa_app.support.errors import describe
from strategies.audit import divergence
from strategies.private import exposure, questions
from strategies.protocol.packets import RefusedError
from strategies.rules import CannotAggregateError

_SEE_LOG = "; its own log has the details"


class Trouble(StrEnum):
    """Every reason that a device or an auditor can send."""

    NOT_STARTED = "it was not started by `floa deploy start`"
    IS_A_DEVICE = "its config says device, and the server's roster auditor"
    IS_AN_AUDITOR = "its config says auditor, and the server's roster device"
    RELEASE = "its release of floa differs from the server's; upgrade all parties together"
    AGREEMENT = "its settings.toml or schema.json differs from the server's"
    MODEL = "the server sent another model than its settings describe"
    ENVELOPE = "the request's experiment, round or checkpoints are malformed"
    STALE = "the request is from before the server's last restart"
    PIECES = "it lacks earlier pieces of the request; was it restarted?"
    CHANGED = "its data has changed since the survey"
    PROPOSAL = f"it cannot follow the server's proposal{_SEE_LOG}"
    UNSIGNED = f"the model lacks the signatures of the auditors that it knows{_SEE_LOG}"
    VERSION = "it has another model under that version's number"
    NOT_CLEANSED = "it signs only the model that it has cleansed"
    DELIVERY = f"it cannot store or evaluate the model{_SEE_LOG}"
    SPENT = accounts.SPENT
    EXPOSED = exposure.EXPOSED + _SEE_LOG
    ROUNDS_SPENT = questions.ROUNDS_SPENT
    OTHER_MODEL = questions.OTHER_MODEL
    FILES = f"it cannot read its party.toml, settings.toml or schema.json{_SEE_LOG}"
    DATA = f"it cannot load its data or its model{_SEE_LOG}"
    KEYS = f"a key in its folder is missing or damaged{_SEE_LOG}"
    STATE = f"it cannot use its stored state or its privacy account{_SEE_LOG}"
    TRAINING = f"its training failed{_SEE_LOG}"
    UNMASKABLE = "it cannot mask its update, which is zero or not finite"
    AUDIT = f"its audit failed{_SEE_LOG}"
    DIVERGED = divergence.DIVERGED
    TOO_FEW = f"its rule cannot work with this round's updates{_SEE_LOG}"
    EVALUATION = f"its evaluation failed{_SEE_LOG}"
    DISK = "its disk is full (No space left on device)"
    MEMORY = "it ran out of memory"
    PACKAGE = f"it lacks a Python package{_SEE_LOG}"
    PERMISSION = f"it may not read or write one of its files{_SEE_LOG}"
    APP = f"it cannot run the server's app{_SEE_LOG}"


class TroubleError(RefusedError):
    """Its text is a fixed reason. The error behind it, if there is one, is its `__cause__`."""

    def __init__(self, trouble: Trouble) -> None:
        super().__init__(trouble.value)

    @property
    def details(self) -> str:
        """For the node's own log and status alone."""
        return describe(self.__cause__) if self.__cause__ else str(self)


@contextmanager
def told_as(trouble: Trouble) -> Iterator[None]:
    """Raise any failure inside as a `TroubleError`: that one, unless its kind says more."""
    try:
        yield
    except TroubleError:
        raise
    except Exception as error:
        raise TroubleError(_kind_of(error) or trouble) from error


def _kind_of(error: BaseException) -> Trouble | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Trouble.DISK
    for kind, trouble in (
        (MemoryError | torch.OutOfMemoryError, Trouble.MEMORY),
        (ModuleNotFoundError, Trouble.PACKAGE),
        (PermissionError, Trouble.PERMISSION),
        (divergence.DivergedError, Trouble.DIVERGED),
        (exposure.ExposedError, Trouble.EXPOSED),
        (questions.RoundsSpentError, Trouble.ROUNDS_SPENT),
        (questions.OtherModelError, Trouble.OTHER_MODEL),
        (CannotAggregateError, Trouble.TOO_FEW),
    ):
        if isinstance(error, kind):
            return trouble
    return _kind_of(error.__cause__) if error.__cause__ else None
