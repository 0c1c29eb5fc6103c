"""The reply by which a node reports a failure."""

from flwr.app import Error, Message

from strategies.flower_internals.hooks import hooking

with hooking():
    from flwr.common.constant import ErrorCode

    _APP_FAILED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION


def failure(request: Message, reason: str) -> Message:
    """An error reply with the code that Flower gives to an app that raised an exception."""
    return Message(Error(_APP_FAILED, reason), reply_to=request)
