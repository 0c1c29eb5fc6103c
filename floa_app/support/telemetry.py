"""The environment in which Flower and Ray report to nobody."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

SWITCHED_OFF = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}

_CLUSTER_FILE = "ray_bootstrap_config.yaml"


@contextmanager
def quiet_environment() -> Iterator[dict[str, str]]:
    """The variables to add for processes that start Flower or Ray.

    Ray asks the clouds' metadata addresses at its start, even with usage statistics off, unless
    the home folder has a cluster's file. So those processes get a temporary home with that file
    and a link to all that the real one holds. Anything that they add moves to the real one.
    """
    real = Path.home()
    with tempfile.TemporaryDirectory(prefix="floa-home-") as folder:
        home = Path(folder)
        (home / _CLUSTER_FILE).write_text("{}", encoding="utf-8")
        for entry in real.glob("*"):
            if entry.name != _CLUSTER_FILE:
                (home / entry.name).symlink_to(entry)
        # Runs store the paths of cached files, which have to outlast this home.
        cache = os.environ.get("FLOA_CACHE_DIR") or str(user_cache_path("floa"))
        try:
            yield SWITCHED_OFF | {"HOME": folder, "FLOA_CACHE_DIR": cache}
        finally:
            for entry in home.iterdir():
                if not (entry.is_symlink() or entry.name == _CLUSTER_FILE):
                    with suppress(OSError):  # a home that is missing or read-only
                        shutil.move(entry, real)
