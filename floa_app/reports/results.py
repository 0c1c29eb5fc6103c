"""What a run's or a sweep's folder holds, in one form."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from floa_app.deploy.party import Party
from floa_app.runs.devices import device_rows, read_devices
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.summary import RESUMED, is_result, summarise
from floa_app.runs.versions import folder_of
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame
from floa_app.sweeps.folder import SweepFolder


@dataclass
class Reported:
    labels: dict[str, str]
    settings: Settings
    folder: RunFolder | None
    """None while the cell waits for the tuning."""
    summary: Line
    paper: float | None = None

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "missing"))

    @property
    def has_result(self) -> bool:
        return is_result(self.summary)

    @property
    def is_deployed(self) -> bool:
        """Whether its sites were real."""
        return bool(self.stored("run.json").keys() & {"auditor-keys", "site"})

    @property
    def attacked(self) -> bool:
        return self.settings.threat.attack != "none" and bool(
            self.settings.threat.attack_fraction or self.settings.threat.attack_sites
        )

    @cached_property
    def rounds(self) -> list[Line]:
        return self.lines("metrics.jsonl")

    @cached_property
    def devices(self) -> list[Line]:
        if not (self.folder and self.rounds):
            return []
        if self.status != "unfinished":
            return read_devices(self.folder)
        names, server = (
            dict(enumerate(self.stored("run.json").get("device-names", ()))),
            self.folder.path.parent,
        )
        names |= Party(server).roster().device_names() if (server / "roster.json").exists() else {}
        return device_rows(self.lines("audit.jsonl"), names, None)

    def stored(self, name: str) -> Line:
        """A JSON file that not every run has."""
        is_there = self.folder and (self.folder.path / name).exists()
        return self.folder.read_json(name) if self.folder and is_there else {}

    def lines(self, name: str) -> list[Line]:
        return self.folder.read_lines(name) if self.folder and self.summary else []


@dataclass
class Results:
    title: str
    axes: dict[str, list[str]]
    all: list[Reported]
    study: str = "run"
    layout: dict[str, Any] = field(default_factory=dict)
    paper: dict[str, Any] | None = None
    tuning: list[Line] = field(default_factory=list)
    is_one_run: bool = False

    @property
    def folded(self) -> list[str]:
        """The axes of which only the worst case is shown."""
        return [name for name in self.layout.get("worst", []) if name in self.axes]


def read_results(path: Path) -> Results:
    if SweepFolder(path).manifest.exists():
        return _of_sweep(SweepFolder(path))
    for folder in map(
        RunFolder, (path, path / "run") if (path / "party.toml").exists() else (path,)
    ):
        if folder.exists():
            return _of_run(folder, path)
    if (path / "party.toml").exists():
        return _of_run(folder_of(path), path)
    raise InputError(f"{path} is not the folder of a run, a sweep or a party")


def _of_sweep(folder: SweepFolder) -> Results:
    manifest = folder.read()
    with blame(f"cannot read {folder.manifest}"):
        results = [
            Reported(
                cell["labels"],
                Settings().changed(**cell["settings"]),  # no default follows the data
                folder.cell(cell["key"]) if cell["key"] else None,
                (cell["key"] and folder.summary(cell["key"])) or {},
                cell["paper"],
            )
            for cell in manifest["cells"]
        ]
        kept = (manifest[key] for key in ("study", "report", "paper", "tuning"))
        return Results(manifest["title"], manifest["axes"], results, *kept)


def _of_run(folder: RunFolder, named: Path) -> Results:
    """One that is stopped or still going is summed up as far as it has come."""
    if (summary := folder.summary()).get("status", RESUMED) == RESUMED:
        if not (lines := folder.read_lines("metrics.jsonl")):
            raise InputError(f"the run in {folder.path} has not finished a round yet")
        summary = summarise(lines, sum(own["seconds"] for own in lines)) | {"status": "unfinished"}
    settings = folder.settings()
    labels = {"strategy": str(settings.defence.strategy)}
    if summary.get("attacker-weight") is None:  # a deployment does not know who attacks
        settings = settings.changed(attack="none")
    else:
        labels["attack"] = str(settings.threat.attack)
    axes = {name: [label] for name, label in labels.items()}
    result = Reported(labels, settings, folder, summary)
    return Results(named.resolve().name, axes, [result], is_one_run=True)
