"""What a node tells the server of a failure: a fixed reason. The details stay in its own log."""

from collections.abc import Callable
from logging import ERROR

from flwr.app import ConfigRecord, Context, Message
from flwr.common import log

from strategies.flower_internals.failures import failure

_CLEARED = "floa-cleared"


def discreetly(
    answer: Callable[[], Message],
    request: Message,
    reason: str,
    harmless: tuple[type[Exception], ...] = (),
) -> Message:
    """The answer, or an error that gives `reason`.

    Flower would send the text of an exception, which may quote a cell or name a file.

    Args:
        harmless: Exceptions whose own text is sent, since it holds nothing of the node's.
    """
    try:
        return answer()
    except (Exception, SystemExit) as error:
        log(ERROR, "Cannot answer %s: %s", request.metadata.message_type, error, exc_info=error)
        return failure(request, str(error) if isinstance(error, harmless) else reason)


def clear_to_leave(context: Context) -> None:
    """Tell `private_mod` that this package made the reply, and that it holds no device's data."""
    context.state[_CLEARED] = ConfigRecord()


def take_clearance(context: Context) -> bool:
    """Whether `clear_to_leave` was called for this reply. That holds only once."""
    return context.state.pop(_CLEARED, None) is not None
