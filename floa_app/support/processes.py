"""Helper processes that end with the command that started them."""

import os
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from floa_app.support import guardian
from floa_app.support.errors import RunError

_LONGEST_LINE = 10_000


def search_path() -> str:
    """PATH with this environment's scripts first: Flower starts its own programs by name."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int, host: str = "127.0.0.1") -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


@contextmanager
def running(
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Path | int | Callable[[str], None] | None = None,
    grace: float = 0,
) -> Iterator[subprocess.Popen[bytes]]:
    """The command and its children end with the block, or with this process if it is killed.

    A `log` that is a function gets each line. With `grace`, the command is first asked to end.
    """
    target = subprocess.PIPE if callable(log) else log
    with target.open("ab") if isinstance(target, Path) else nullcontext(target) as output:
        process = subprocess.Popen(
            [sys.executable, "-P", guardian.__file__, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT if isinstance(log, Path) or callable(log) else None,
            start_new_session=True,
        )
    reader = threading.Thread(target=_pass_lines, args=(process, log), daemon=True)
    with process:
        try:
            reader.start()
            yield process
        finally:
            if grace and process.poll() is None:
                _ask_to_end(process, grace)
            (guardian.end_tree if process.poll() is None else guardian.end_group)(process.pid)
            reader.join(5)


def _pass_lines(process: subprocess.Popen[bytes], log: object) -> None:
    if callable(log) and process.stdout:
        while line := process.stdout.readline(_LONGEST_LINE):
            log(line.decode(errors="replace"))


def _ask_to_end(process: subprocess.Popen[bytes], seconds: float) -> None:
    with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
        for command in psutil.Process(process.pid).children():
            command.terminate()
        process.wait(seconds)


def wait_for_port(
    port: int,
    process: subprocess.Popen[bytes],
    log: Path,
    timeout: float = 120,
    host: str = "127.0.0.1",
) -> None:
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        if is_listening(port, host):
            return
        time.sleep(0.05)
    time.sleep(0.2)  # for its last words to reach the log
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    ending = "\n".join(lines[-5:])
    raise RunError(f"nothing started to listen on port {port}:\n{ending}")
