"""The cells of the sweep `resnet` at the paper's scale, as ordinary runs that stop and resume."""

import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.slices import Slice
from floa_app.parties.disk_store import DiskStore
from floa_app.runs.display import Display
from floa_app.runs.loop import Run
from floa_app.runs.summary import is_result
from floa_app.settings.model import Settings
from floa_app.simulation.starting import engine_of, prepare
from floa_app.support.errors import InputError, RunError
from floa_app.sweeps.cells import settings_at
from floa_app.sweeps.grid import points
from floa_app.sweeps.plan import read_plan, with_arguments

SWEEP = Path(__file__).parent / "sweeps/resnet.toml"
PAPERS_SCALE = "num-devices=100", "num-server-rounds=500", "evaluate-every=5"

_PAPERS_ACCURACY = {
    ("none", "fl-oa"): 84.55,
    ("gaussian", "fl-oa"): 71.19,
    ("gaussian", "fltrust"): 46.25,
    ("focused-flip", "fl-oa"): 72.73,
}
"""From its Tables I and III, for CIFAR-10 under Dirichlet(0.6), by the attack and the rule."""

_MEASURES = "accuracy", "attacker-weight", "false-alarm-rate", "error"
_OF_THE_MACHINE = "data-dir", "accelerator"


def advance(now: Slice) -> bool:
    """Train the unfinished cells in turn until the slice is over, and print the table."""
    for name, settings in (table := cells(now)).items():
        earlier = now.found("table").get(name, {})
        _require_same(name, earlier.get("settings"), settings)
        if not earlier.get("finished") and now.may_start():
            folder = now.folder / name.replace("/", "-")
            run = prepare(settings.changed(output_dir=str(folder), resume=True), Display())
            _train(run, now)
            now.note("table", name, row := _row(run, settings, now.machine))
            if row["finished"]:  # its state has a model for each device
                run.folder.remove_state()
                shutil.rmtree(folder / "checkpoints", ignore_errors=True)
            print(_line(name, settings, row), flush=True)
    print("Accuracy is the mean of the last ten evaluations, and seconds leave them out.")
    for name, settings in table.items():
        print(_line(name, settings, now.found("table").get(name)))
    return True


def cells(now: Slice) -> dict[str, Settings]:
    """Each cell's settings, by its name."""
    # A checkpoint takes gigabytes, so the only one is that which ends a slice.
    own = f"accelerator={now.device.type}", "checkpoint-every=0"
    plan = with_arguments(read_plan(SWEEP), [*PAPERS_SCALE, *now.settings, *own])
    places = (settings_at(plan, point) for point in points(plan.grid))
    return {"/".join(labels.values()): settings for labels, settings in places}


def _train(run: Run, now: Slice) -> None:
    """To the end, or for one round after the deadline, which is then checkpointed."""
    last = run.settings.run.num_server_rounds
    try:
        with closing(run.stepwise(partial(engine_of, run))) as rounds:
            for _ in rounds:
                if run.settings.run.checkpoint_every and len(run.lines) < last:
                    DiskStore(run.folder.parties).prune(len(run.lines))
                    now.was_cut_short = True
                    return
                if now.is_over:
                    run.settings = run.settings.changed(checkpoint_every=1)
    except RunError:
        if not is_result(run.folder.summary()):  # a run that stalls or diverges is one
            raise


def _row(run: Run, settings: Settings, machine: str) -> dict[str, Any]:
    summary = run.folder.summary()
    return {
        "finished": is_result(summary),
        "rounds": len(run.lines),
        "seconds": sum(line["seconds"] for line in run.lines),
        **{name: summary[name] for name in _MEASURES},
        "curve": {line["round"]: line["accuracy"] for line in run.lines if "accuracy" in line},
        "machine": machine,
        "settings": _compared(settings),
    }


def _compared(settings: Settings) -> dict[str, Any]:
    return {key: own for key, own in settings.unusual().items() if key not in _OF_THE_MACHINE}


def _require_same(name: str, earlier: dict[str, Any] | None, settings: Settings) -> None:
    """So that a rehearsal's figure never stands in the real table."""
    if earlier is not None and (changed := earlier.items() ^ _compared(settings).items()):
        keys = ", ".join(sorted({key for key, _ in changed}))
        raise InputError(f"{name} was run with another {keys}; give a new --folder")


def _line(name: str, settings: Settings, row: dict[str, Any] | None) -> str:
    if row is None:
        return f"{name}: not begun"
    said = [f"{row['rounds']} of {settings.run.num_server_rounds} rounds in {row['seconds']:.0f} s"]
    if row["accuracy"] is not None:
        said.append(f"accuracy {row['accuracy']:.1f}%")
    if paper := _PAPERS_ACCURACY.get((str(settings.threat.attack), str(settings.defence.strategy))):
        said.append(f"the paper's {paper:.1f}%")
    said += [f"{key} {row[key]:.1%}" for key in _MEASURES[1:3] if row[key] is not None]
    if row["finished"] and row["error"]:
        said.append(row["error"])
    return f"{name}: {', '.join(said)}"
