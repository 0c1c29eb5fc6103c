"""The folder through which Flower's simulated nodes share an experiment and its state.

`context.state` would travel with every message, and Ray moves nodes between processes.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from floa_app.assembly.experiment import assemble
from floa_app.assembly.plugins import copy_included, import_root, included_paths, make_importable
from floa_app.data.split import Split
from floa_app.parties.disk_store import DiskStore
from floa_app.parties.experiment import Experiment
from floa_app.runs.privacy import ACCOUNTS
from floa_app.settings.lists import joined
from floa_app.settings.model import Settings, validate
from floa_app.support.errors import RunError
from floa_app.support.files import write_json
from floa_app.support.tensor_files import read_tensors, write_tensors

_VERSION = 1
NOT_SHARED = "put output-dir on a file system that all of the cluster's machines share"


@dataclass(frozen=True)
class Workspace:
    """That folder, at `path`."""

    path: Path

    @property
    def manifest(self) -> Path:
        """The file with the settings, the data's description and the import paths."""
        return self.path / "experiment.json"

    @property
    def accounts(self) -> Path:
        """The run's accounts of privacy. They outlast its state, of which this is the folder."""
        return self.path.parents[1] / ACCOUNTS

    def store(self) -> DiskStore:
        """The devices' and the auditors' state."""
        return DiskStore(self.path / "parties")

    def publish(self, settings: Settings, experiment: Experiment) -> None:
        """Leave what a node needs to build the same experiment."""
        split = experiment.split
        included = included_paths(settings.run.include)
        copy_included(settings, self.path / "code")
        # The copy serves machines that lack the originals.
        imports = [*map(import_root, included), Path.cwd(), self.path / "code"]
        parts = [split.root, split.validation, *split.devices]
        tensors = {"rows": np.concatenate(parts), "sizes": np.array([len(part) for part in parts])}
        write_tensors(
            self.path / "split.safetensors",
            {n: torch.from_numpy(a) for n, a in tensors.items()},
            _VERSION,
        )
        manifest = {
            "settings": absolute(settings).as_config(),
            "schema": experiment.data.description(),
            "imports": list(map(str, imports)),
        }
        write_json(self.manifest, {"format-version": _VERSION, **manifest})


@lru_cache(maxsize=1)
def open_experiment(workspace: Workspace) -> Experiment:
    """Built once in each process, which may play any node."""
    if not workspace.manifest.exists():
        raise RunError(f"this node cannot see {workspace.path}; {NOT_SHARED}")
    manifest = json.loads(workspace.manifest.read_text(encoding="utf-8"))
    make_importable(map(Path, manifest["imports"]))
    tensors, _ = read_tensors(workspace.path / "split.safetensors", _VERSION)
    root, validation, *devices = (
        p.numpy() for p in tensors["rows"].split(tensors["sizes"].tolist())
    )
    split = Split(devices, root, validation)
    experiment = assemble(validate(manifest["settings"]), split, manifest["schema"])
    return experiment.with_accounts(workspace.accounts)


def absolute(settings: Settings) -> Settings:
    """The same settings for a process with another working directory."""
    paths = {key: own for key, own in settings.values().items() if isinstance(own, Path)}
    if not settings.data.benchmark and Path(str(settings.data.dataset)).exists():
        paths["dataset"] = Path(str(settings.data.dataset))
    include = joined(included_paths(settings.run.include))
    return settings.changed(include=include, **{k: str(own.absolute()) for k, own in paths.items()})
