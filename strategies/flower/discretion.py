"""What a node tells the server of a failure: a fixed reason. The details stay in its own log."""

from collections.abc import Callable
from logging import ERROR

from flwr.app import ConfigRecord, Context, Error, Message
from flwr.common import log
from flwr.common.constant import ErrorCode

_CLEARED = "floa-cleared"


def failure(request: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=request)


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
        log(ERROR, "Cannot answer %s", request.metadata.message_type, exc_info=error)
        return failure(request, str(error) if isinstance(error, harmless) else reason)


def clear_to_leave(context: Context) -> None:
    """Tell `private_mod` that this package made the reply, and that it holds no device's data."""
    context.state[_CLEARED] = ConfigRecord()


def take_clearance(context: Context) -> bool:
    return context.state.pop(_CLEARED, None) is not None
