"""Where the local engine keeps the devices' state."""

from pathlib import Path

from floa_app.parties.disk_store import BufferedStore, DiskStore
from floa_app.parties.experiment import Experiment
from floa_app.support.memory import memory_of
from floa_app.training.state import StateStore


def store_for(experiment: Experiment, folder: Path) -> StateStore:
    """Up to an eighth of the memory that trains, the GPU's or the host's; the rest in `folder`."""
    return BufferedStore(DiskStore(folder), memory_of(experiment.device) // 8)
