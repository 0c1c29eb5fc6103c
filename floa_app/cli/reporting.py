"""How a command fails."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from floa_app.support.clashes import require_unshadowed
from floa_app.support.errors import InputError, describe
from floa_app.support.own_code import own_error, own_frames

SettingsArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[FILE.toml] [KEY=VALUE]...", show_default=False)
]


@contextmanager
def reporting(failure: int = 1) -> Iterator[None]:
    """Exit with 2 for bad input and `failure` for any other. FLOA_TRACEBACK=1 shows where."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that helper processes are ended
    try:
        require_unshadowed()
        yield
    except Exception as error:
        if os.environ.get("FLOA_TRACEBACK"):
            raise
        if (own := own_error(error)) and (frames := own_frames(own)):
            typer.echo("".join(["In your own code:\n", *frames.format()]), err=True, nl=False)
        typer.echo(f"Error: {describe(error)}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else failure) from None
