"""A run's figures in TensorBoard or MLflow. A tracker that is down never stops the run."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import Protocol

from floa_app.runs.folder import Line, RunFolder
from floa_app.settings.model import Settings
from floa_app.support.errors import describe, require_installed

_LAST_WAIT = 15.0  # seconds for a tracker to take what is left
_EXPERIMENT = "floa"

Send = Callable[[int, Line], None]
"""Takes a round's number and its line."""


class _Tracker(Protocol):
    def log(self, round_: int, figures: Mapping[str, float]) -> None: ...
    def close(self, is_finished: bool) -> None: ...


class _TensorBoard:
    """In the run's `tensorboard/`. Rounds after `after` are played again, so their figures go."""

    def __init__(self, settings: Settings, folder: RunFolder, after: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder.path / "tensorboard", purge_step=after + 1)

    def log(self, round_: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, round_)
        self._writer.flush()

    def close(self, is_finished: bool) -> None:
        self._writer.close()


class _MLflow:
    """Where `MLFLOW_TRACKING_URI` says. A run that resumes goes on in the same MLflow run."""

    def __init__(self, settings: Settings, folder: RunFolder, after: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        name, identity = os.environ.get("MLFLOW_EXPERIMENT_NAME", _EXPERIMENT), folder.experiment_id
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.floa_id = '{identity}'"):
            self._run = earlier[0].info.run_id
            client.update_run(self._run, status="RUNNING")
            return
        tags = {"floa_id": identity}
        self._run = client.create_run(experiment, tags=tags, run_name=folder.path.name).info.run_id
        chosen = settings.unusual() | settings.as_config(("strategy", "attack", "seed"))
        client.log_batch(self._run, params=[Param(key, str(own)) for key, own in chosen.items()])

    def log(self, round_: int, figures: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self._run, [Metric(k, v, now, round_) for k, v in figures.items()])

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._run, "FINISHED" if is_finished else "FAILED")


_TRACKERS: dict[str, Callable[[Settings, RunFolder, int], _Tracker]] = {
    "tensorboard": _TensorBoard,
    "mlflow": _MLflow,
}


def require_tracker(settings: Settings) -> None:
    """Name the extra to install, before any training."""
    if name := settings.run.track:
        require_installed(f"track={name}", name)


@contextmanager
def tracking(
    settings: Settings, folder: RunFolder, after: int, warn: Callable[[list[str]], None]
) -> Iterator[Send]:
    """The client works in a thread of its own. Its first failure ends it, with a warning."""
    if not (name := settings.run.track):
        yield lambda round_, line: None
        return
    waiting, failures = SimpleQueue[tuple[int, Line] | bool](), list[str]()

    def work() -> None:
        try:
            tracker = _TRACKERS[name](settings, folder, after)
            while not isinstance(item := waiting.get(), bool):
                tracker.log(item[0], _numbers(item[1]))
            tracker.close(item)
        except Exception as error:
            failures.append(describe(error))

    (thread := Thread(target=work, daemon=True)).start()
    is_finished = False
    try:
        yield lambda round_, line: waiting.put((round_, line))
        is_finished = True
    finally:
        waiting.put(is_finished)
        thread.join(_LAST_WAIT)
        causes = ["it does not answer"] if thread.is_alive() else failures
        warn([f"{name} lacks figures that metrics.jsonl has, since {own}." for own in causes])


def _numbers(line: Line) -> dict[str, float]:
    found = {key: own for key, own in line.items() if type(own) in (int, float) and key != "round"}
    return {key: float(own) for key, own in found.items() if math.isfinite(own)}
