"""Runs a command, and ends it and all its children once standard input closes.

That happens when the process that started this one is gone, however it went.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil


def end_tree(pid: int) -> None:
    """Kill a guardian's descendants, its process group, which has the orphans too, and itself."""
    with suppress(psutil.NoSuchProcess):
        for member in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    end_group(pid)


def end_group(pid: int) -> None:
    """Kill the process group that this guardian leads, if any of it is left."""
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _end_with_parent(ending: threading.Event) -> None:
    os.read(0, 1)
    ending.set()
    end_tree(os.getpid())


if __name__ == "__main__":
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    ending = threading.Event()
    watcher = threading.Thread(target=_end_with_parent, args=[ending], daemon=True)
    watcher.start()
    status = command.wait()
    if ending.wait(0.1):  # the command was only the first to go, and its children must follow
        watcher.join()
    sys.exit(status)
