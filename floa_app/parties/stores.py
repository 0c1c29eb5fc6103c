"""Where the local engine keeps the devices' state."""

from pathlib import Path

import psutil
import torch

from floa_app.parties.disk_store import BufferedStore, DiskStore
from floa_app.parties.experiment import Experiment
from floa_app.training.state import StateStore


def store_for(experiment: Experiment, folder: Path) -> StateStore:
    """In memory while every device's state fits in an eighth of it, and else in `folder`."""
    weights = experiment.initial_model.weights
    memory = psutil.virtual_memory().total
    if weights.is_cuda:
        memory = torch.cuda.get_device_properties(weights.device).total_memory
    fits = weights.nbytes * len(experiment.split.devices) < memory / 8
    return BufferedStore(DiskStore(folder)) if fits else DiskStore(folder)
