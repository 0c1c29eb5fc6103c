"""Run on Flower from the command line, with workers that suit the hardware."""

import time
from pathlib import Path

from floa_app.settings.fields import Scalar
from floa_app.settings.model import Settings
from floa_app.settings.specs import RunSpec
from floa_app.simulation.launcher import private_superlink
from floa_app.support.errors import InputError, RunError


def run_on_flower(settings: Settings) -> Path:
    if settings.run.num_supernodes == 1:
        raise InputError("num-supernodes must be at least 2: the auditor, and one for the devices")
    with private_superlink(settings.run.ray_address) as superlink:
        # Imported and checked while the SuperLink starts.
        from floa_app.runs.display import Display
        from floa_app.runs.summary import summarise
        from floa_app.simulation import starting

        checked = starting.prepare(settings, Display())
        folder, devices = checked.folder, len(checked.experiment.split.devices)
        federation = _federation(checked.settings.changed(num_devices=devices).run)
        del checked
        began = time.time()
        settings = settings.changed(output_dir=str(folder.path))
        superlink.run(settings.as_config(settings.given), federation)
    summary = folder.path / "summary.json"
    if not summary.exists() or summary.stat().st_mtime < began:
        cause = "Flower ended before the run did; its log above has the cause"
        if not summary.exists():
            folder.write_summary(summarise([], 0, cause))
        raise RunError(cause)
    if error := folder.read_json("summary.json")["error"]:
        raise RunError(error)
    return folder.path


def _federation(spec: RunSpec) -> dict[str, Scalar]:
    import joblib
    import torch

    from floa_app.simulation.cluster import Machine, machines_at, plan_workers
    from strategies.sampling import round_size

    here = Machine(joblib.cpu_count(), torch.cuda.device_count())
    machines = machines_at(spec.ray_address) if spec.ray_address else [here]
    if spec.accelerator == "cpu":
        machines = [Machine(machine.cpus) for machine in machines]
    count = round_size(spec.num_devices, spec.fraction_train)
    plan = plan_workers(machines, min(count, (spec.num_supernodes or count + 1) - 1))
    return {
        "num-supernodes": spec.num_supernodes or min(plan.workers, count) + 1,
        "client-resources-num-cpus": plan.cpus_each,
        "client-resources-num-gpus": float(plan.gpus_each),
        # Ray refuses these for a cluster that already runs.
        **({} if spec.ray_address else {"init-args-num-cpus": here.cpus}),
    }
