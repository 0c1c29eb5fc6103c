"""`finish.safetensors`: what validation added to the saved model, beside which it lies."""

import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor

from floa_app.finishing.calibration import Calibration
from floa_app.finishing.finish import Finish, SiteModel
from floa_app.runs.folder import FORMAT_VERSION, RunFolder
from floa_app.support.errors import InputError, blame
from floa_app.support.tensor_files import read_tensors, write_tensors
from floa_app.training.scores import Threshold
from strategies.protocol.packets import prefixed, under

FINISH = "finish.safetensors"


def write_finish(folder: RunFolder, finish: Finish) -> None:
    """Nothing is written if it leaves the model as it is."""
    if finish == Finish():
        return
    tensors: dict[str, Tensor] = {}
    sites = []
    for number, (name, own) in enumerate(finish.sites.items()):
        tensors |= prefixed(f"site-{number}", own.tensors)
        sites.append({"name": name, "kind": own.kind, "calibration": vars(own.calibration)})
    notes = {
        "model": file_hash(folder.saved_model()),
        "calibration": vars(finish.calibration),
        "threshold": finish.threshold and finish.threshold._asdict(),
        "sites": sites,
    }
    write_tensors(folder.path / FINISH, tensors, FORMAT_VERSION, True, **notes)


def read_finish(folder: RunFolder) -> Finish:
    """That of the folder's saved model."""
    if not (path := folder.path / FINISH).exists():
        return Finish()
    tensors, notes = read_tensors(path, FORMAT_VERSION)
    with blame(f"cannot use {path}"):
        if notes["model"] != file_hash(folder.saved_model()):
            raise InputError("it belongs to another model; resume the run, or delete the file")
        sites = {
            own["name"]: SiteModel(own["kind"], under(f"site-{k}", tensors), _calibration(own))
            for k, own in enumerate(notes["sites"])
        }
        threshold = notes["threshold"] and Threshold(**notes["threshold"])
        return Finish(_calibration(notes), threshold, sites)


def file_hash(path: Path) -> str:
    """Its SHA-256, by which the audit log names a model too."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _calibration(notes: dict[str, Any]) -> Calibration:
    return Calibration(notes["calibration"]["scale"], tuple(notes["calibration"]["offsets"]))
