"""What the functions return, and `load`, which reads the same from a folder."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from floa_app.api.isolation import Scope
from floa_app.api.keywords import code_for
from floa_app.api.predicting import Predictor
from floa_app.reports import results as stored
from floa_app.runs.devices import read_devices
from floa_app.runs.folder import Line, RunFolder
from floa_app.serving.saved import SavedModel
from floa_app.sweeps.grid import label_of

_MAIN_FIGURES = (
    "accuracy",
    "r2",
    "c-index",
    "perplexity",
    "root-accuracy",
    "root-r2",
    "root-perplexity",
)


class _HasModel:
    def __init__(self, make_predictor: Callable[[], Predictor]) -> None:
        self._make_predictor = make_predictor

    @cached_property
    def _predictor(self) -> Predictor:
        return self._make_predictor()

    @cached_property
    def model(self) -> nn.Module:
        """The shared module, on the CPU and in evaluation mode.

        It takes inputs after their preprocessing, where `predict` takes them as they came, and
        its outputs are not calibrated. Changing it does not change `predict`.
        """
        return copy.deepcopy(self._predictor.saved.network.module).eval()

    def predict(
        self,
        data: Any,
        *,
        probabilities: bool = False,
        site: Any = None,
        threshold: float | None = None,
    ) -> Any:
        """A label for each row, a regression's value in the target's own units, or a risk score.

        Args:
            data: A DataFrame with the columns that the model was trained on, an array, a tensor,
                a `Dataset`, or the path of a table, an .npz file or a folder of images. For a
                model of images, arrays are taken to be standardised already.
            probabilities: Give each class's probability, in a column of its own.
            site: Use this site's own model for every row. Without it, a row that names its site
                gets that site's model, and any other row the shared one.
            threshold: Predict the positive class above this probability, and not the saved one.

        Returns:
            For a DataFrame or a path, a Series with its index, or a DataFrame if there are
            several columns. For anything else, a NumPy array.

        Raises:
            InputError: The data does not fit the model.
        """
        return self._predictor(data, probabilities, site, threshold)


class Result(_HasModel):
    """A run that has ended, from `run` or `load`.

    Attributes:
        summary: `summary.json` as a dict. `summary["final"]` evaluates the trained model, and the
            other figures are means over the last evaluations.
        history: A row for each round, with the keys of `metrics.jsonl` as its columns.
        devices: A row for each device, as in `devices.csv`: its weight, its finding, and why.
        folder: The run's folder, or None if it has none.
    """

    def __init__(
        self, folder: RunFolder, is_kept: bool, make_predictor: Callable[[], Predictor]
    ) -> None:
        super().__init__(make_predictor)
        self.summary: dict[str, Any] = folder.read_json("summary.json")
        self.history: pd.DataFrame = table_of(folder.lines("metrics.jsonl"), "round")
        self.devices: pd.DataFrame = table_of(read_devices(folder), "device")
        self.folder: Path | None = folder.path if is_kept else None

    def __repr__(self) -> str:
        facts = f"{self.summary['status']} after {self.summary['rounds']} rounds"
        return f"<Result: {facts}{_quality(self.summary.get('final') or self.summary)}>"


class Round(_HasModel):
    """One round, from `rounds`. Its `model` and `predict` are those after the round.

    Attributes:
        number: Counted from 1.
        metrics: The round's line of `metrics.jsonl`, with its evaluation if one was due.
        devices: A row for each selected device, as in `audit.jsonl`: its score, its weight, and
            the reason for a refusal.
    """

    def __init__(
        self, metrics: Line, audit: Iterable[Line], make_predictor: Callable[[], Predictor]
    ) -> None:
        super().__init__(make_predictor)
        self.number: int = metrics["round"]
        self.metrics: dict[str, Any] = copy.deepcopy(metrics)
        self.devices: pd.DataFrame = table_of(audit, "device")

    def __repr__(self) -> str:
        return f"<Round {self.number}{_quality(self.metrics)}>"


class SweepResult:
    """A grid of runs, from `sweep` or `load`. Each table starts with a column for each axis.

    Attributes:
        summary: A row for each cell, with the keys of its `summary.json`. Those of the trained
            model begin with `final-`. A cell that failed has its `status` and its `error`.
        history: A row for each round of each cell.
        devices: A row for each device of each cell.
        folder: The sweep's folder, or None if it has none. If it has one, the column `folder` of
            `summary` has each cell's, for `load`.
    """

    def __init__(self, path: Path, is_kept: bool) -> None:
        cells = [(_place(cell), cell) for cell in stored.read_results(path).all]
        self.summary: pd.DataFrame = pd.json_normalize(
            [place | _outcome(cell, is_kept) | place for place, cell in cells], sep="-"
        ).drop(columns=["format-version", "final"], errors="ignore")
        self.history: pd.DataFrame = pd.DataFrame(
            [place | {"round": 0} | line | place for place, cell in cells for line in cell.rounds]
        )
        self.devices: pd.DataFrame = pd.DataFrame(
            [place | row | place for place, cell in cells for row in cell.devices]
        )
        self.folder: Path | None = path if is_kept else None

    def __repr__(self) -> str:
        finished = (self.summary["status"] == "finished").sum()
        return f"<SweepResult: {finished} of {len(self.summary)} cells finished>"


def load(
    folder: str | os.PathLike[str], *, model: Any = None, task: Any = None
) -> Result | SweepResult:
    """Open the folder of a run that has ended, of a deployment's server, or of a sweep.

    Args:
        folder: As a command or a function of any release wrote it.
        model: The module or its factory, if the run was given one that cannot be imported. A
            folder keeps weights, and never code. Only `Result.model` and `predict` need it.
        task: Likewise, the `Task` or its factory.

    Raises:
        InputError: It is no such folder, or is damaged.
    """
    path = Path(folder).expanduser().absolute()
    run = RunFolder(path / "run" if (path / "party.toml").exists() else path)
    if not stored.read_results(run.path).is_one_run:
        return SweepResult(path, is_kept=True)
    given = {"model": model, "task": task}
    code = {key: code_for(key, own) for key, own in given.items() if own is not None}

    def make_predictor() -> Predictor:
        with Scope().entered():
            return Predictor(SavedModel.open(path, **code))

    return Result(run, True, make_predictor)


def table_of(lines: Iterable[Line], first: str) -> pd.DataFrame:
    table = pd.DataFrame([{first: line[first], **line} for line in lines])
    return table if len(table) else pd.DataFrame(columns=[first])


def _place(cell: stored.Reported) -> Line:
    """A label that is a setting's value comes in that value's type."""
    values = cell.settings.as_config()
    return {
        axis: values[axis] if axis in values and label_of(values[axis]) == label else label
        for axis, label in cell.labels.items()
    }


def _outcome(cell: stored.Reported, is_kept: bool) -> Line:
    where = {"folder": cell.folder.path if cell.folder else None} if is_kept else {}
    return {"status": cell.status, **cell.summary, **where}


def _quality(figures: Mapping[str, Any]) -> str:
    names = [own for own in _MAIN_FIGURES if figures.get(own) is not None]
    return "".join(f", {name} {figures[name]:.4g}" for name in names)
