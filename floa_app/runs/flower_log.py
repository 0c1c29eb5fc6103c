"""A run's progress and failure in Flower's log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.common import log

from floa_app.runs.display import LogDisplay
from floa_app.support.errors import InputError, RunError, describe
from strategies.audit.judge import AuditorLostError

_EXPLAINED = (InputError, RunError, AuditorLostError, OSError)


def log_display() -> LogDisplay:
    return LogDisplay(lambda text: log(logging.INFO, "%s", text))


@contextmanager
def failures_logged() -> Iterator[None]:
    """`flwr run` exits 0 whatever happens, so the log has to be plain about a failure."""
    logging.getLogger("flwr").addFilter(_without_traceback)
    try:
        yield
    except Exception as error:
        log(logging.ERROR, "RUN FAILED: %s", describe(error))
        raise


def _without_traceback(record: logging.LogRecord) -> bool:
    """Flower marks the run as failed when the app raises, and would add a traceback."""
    if record.exc_info and isinstance(record.exc_info[1], _EXPLAINED):
        record.exc_info = None
    return True
