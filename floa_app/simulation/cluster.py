"""What the run needs to know about the Ray cluster under Flower's simulation."""

import logging
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from floa_app.simulation.workspace import NOT_SHARED
from floa_app.support.errors import InputError, blame

_CPUS_FOR_A_WORKER = 2


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int = 0


@dataclass(frozen=True)
class WorkerPlan:
    """Ray gives each worker as many threads as it has CPUs, so nothing is oversubscribed."""

    workers: int
    cpus_each: int
    gpus_each: int


def plan_workers(machines: list[Machine], round_size: int) -> WorkerPlan:
    """One worker for each GPU. Without GPUs, all the cores, in no more workers than devices."""
    machines = [machine for machine in machines if machine.cpus]
    if not machines:
        raise InputError("the Ray cluster has no CPUs")
    if with_gpus := [machine for machine in machines if machine.gpus]:
        cpus = max(1, min(machine.cpus // machine.gpus for machine in with_gpus))
        return WorkerPlan(sum(min(machine.gpus, machine.cpus) for machine in with_gpus), cpus, 1)
    smallest = min(machine.cpus for machine in machines)

    def plan(cpus: int) -> WorkerPlan:
        return WorkerPlan(sum(machine.cpus // cpus for machine in machines), cpus, 0)

    plans = [plan(cpus) for cpus in range(min(_CPUS_FOR_A_WORKER, smallest), smallest + 1)]
    return max(plans, key=lambda p: (min(p.workers, round_size) * p.cpus_each, -p.cpus_each))


def connect(address: str) -> None:
    import ray

    with blame(f"cannot reach the Ray cluster at {address}"):
        host, _, port = address.rpartition(":")
        if port.isdecimal():  # Ray itself would retry for minutes
            socket.create_connection((host, int(port)), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)


def machines() -> list[Machine]:
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Machine(int(r.get("CPU", 0)), int(r.get("GPU", 0))) for r in resources]


def machines_at(address: str) -> list[Machine]:
    import ray

    connect(address)
    try:
        return machines()
    finally:
        ray.shutdown()


def require_shared(file: Path) -> int:
    """Refuse a cluster in which some machine cannot see `file`. Returns the cluster's CPUs."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if len(nodes) > 1 or os.environ.get("RAY_ADDRESS", "local") != "local":
        sees: Any = ray.remote(num_cpus=0)(lambda path: os.path.exists(path))
        for node in nodes:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            if not ray.get(sees.options(scheduling_strategy=there).remote(str(file))):
                raise InputError(
                    f"{node['NodeManagerAddress']} cannot see {file.parent}; {NOT_SHARED}"
                )
    return int(sum(node["Resources"]["CPU"] for node in nodes))
