"""Cells in parallel on Ray: this machine's cores and GPUs, or a cluster."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from floa_app.settings.model import Settings
from floa_app.simulation.cluster import Machine, connect, machines, require_shared
from floa_app.support.errors import InputError
from floa_app.support.telemetry import quiet_environment
from floa_app.sweeps.worker import CellJob, record_failure, run_job


@dataclass(frozen=True)
class Share:
    """What one cell gets. Ray gives it as many threads as CPUs."""

    cpus: int = 1
    gpus: float = 1.0

    def on(self, cluster: Sequence[Machine], accelerator: str) -> "Share":
        has_gpus = any(machine.gpus for machine in cluster)
        if accelerator == "cuda" and not (has_gpus and self.gpus):
            raise InputError("accelerator = 'cuda', but there is no GPU for a cell")
        share = Share(self.cpus, self.gpus if has_gpus and accelerator != "cpu" else 0)
        if not share.slots(cluster):  # Ray would wait for ever
            raise InputError(f"no machine has {share.cpus} CPUs and {share.gpus:g} GPUs for a cell")
        return share

    def slots(self, cluster: Sequence[Machine]) -> int:
        return sum(
            min(m.cpus // self.cpus, m.gpus * int(1 / self.gpus) if self.gpus else m.cpus)
            for m in cluster
        )


@dataclass(frozen=True)
class Pool:
    share: Share
    slots: int

    def run(self, jobs: Sequence[CellJob]) -> Iterator[CellJob]:
        """Each job as it ends."""
        import ray

        # Ray would end a GPU worker after each task, and the next would import PyTorch again.
        remote: Any = ray.remote(
            num_cpus=self.share.cpus, num_gpus=self.share.gpus, max_calls=0, max_retries=0
        )(run_job)
        waiting = list(reversed(jobs))
        running: dict[Any, CellJob] = {}
        while waiting or running:
            while waiting and len(running) < 2 * self.slots:
                job = waiting.pop()
                running[remote.remote(job)] = job
            (ended,), _ = ray.wait(list(running))
            job = running.pop(ended)
            try:
                ray.get(ended)
            except ray.exceptions.RayTaskError as error:
                record_failure(job, f"{type(error.cause).__name__}: {error.cause}")
            except ray.exceptions.RayError as error:
                record_failure(job, f"its process died ({type(error).__name__}); out of memory?")
            yield job


@contextmanager
def pool_for(settings: Settings, share: Share, shared: Sequence[Path]) -> Iterator[Pool]:
    """`shared` are the paths that each of a cluster's machines has to see."""
    if not settings.run.ray_address:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
    import ray

    # It concerns a later Ray than the one that Flower pins.
    warnings.filterwarnings("ignore", ".*accelerator visible devices", FutureWarning)
    with quiet_environment() as quiet:
        with patch.dict(os.environ, quiet):  # which Ray's processes inherit as they start
            _start_ray(settings.run.ray_address)
        try:
            for path in shared:
                require_shared(path)
            share = share.on(machines(), settings.run.accelerator)
            yield Pool(share, share.slots(machines()))
        finally:
            ray.shutdown()


def _start_ray(address: str | None) -> None:
    import ray

    if address:
        connect(address)
    else:
        ray.init(
            address="local",
            num_cpus=_own_cpus(),
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def _own_cpus() -> int:
    """Ray counts the machine's cores, though a job array's task may use only some."""
    from joblib import cpu_count

    return int(cpu_count())
