"""The bundle (FAB) in which Flower sends an app to the nodes."""

import hashlib
from pathlib import Path

from strategies.flower_internals.hooks import hooking


def hash_of(app: Path) -> str:
    """The SHA-256 of the bundle that `flwr run` makes of this folder, by which nodes approve it."""
    with hooking():
        from flwr.cli.build import build_fab_from_disk  # slow to import
    return hashlib.sha256(build_fab_from_disk(app)).hexdigest()
