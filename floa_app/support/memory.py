"""How much memory there is, so that what cannot fit is refused before it is tried."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from floa_app.support.errors import InputError

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory_of(device: torch.device | None = None) -> int:
    """A GPU's bytes; or the machine's, as far as a container or `ulimit` lets us have them."""
    if device is not None and device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # not there, or "max"
            limits.append(int(Path(file).read_text()))
    if psutil.LINUX:
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: int, what: str, advice: str, device: torch.device | None = None) -> None:
    if needed > (there := memory_of(device)):
        where = "GPU" if device is not None and device.type == "cuda" else "machine"
        raise InputError(
            f"{what} would need {needed / 2**30:,.1f} GiB of memory, and this {where} has "
            f"{there / 2**30:,.1f} GiB; {advice}"
        )
