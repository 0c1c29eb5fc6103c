"""Helper processes that end with the command that started them."""

import os
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from floa_app import guardian
from floa_app.errors import RunError


def search_path() -> str:
    """PATH with this environment's scripts first: Flower starts its own programs by name."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], log: Path | int | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """The command and its children end with the block, or with this process if it is killed."""
    with log.open("ab") if isinstance(log, Path) else nullcontext(log) as output:
        process = subprocess.Popen(
            [sys.executable, "-P", guardian.__file__, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output if isinstance(log, Path) else None,
            start_new_session=True,
        )
    with process:
        try:
            yield process
        finally:
            (guardian.end_tree if process.poll() is None else guardian.end_group)(process.pid)


def wait_for_port(
    port: int, process: subprocess.Popen[bytes], log: Path, timeout: float = 120
) -> None:
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        if is_listening(port):
            return
        time.sleep(0.05)
    ending = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
    raise RunError(f"nothing started to listen on port {port}:\n{ending}")
