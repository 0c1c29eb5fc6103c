"""What `cleanse` does to each model of a finished sweep, so that defences share one training.

    python -m benchmarks.cleansing SWEEP-FOLDER [--oracle] [--clean-only]

Each model is distilled from 3,000 training inputs without their labels, and from the root data.
`--oracle` also tries its trigger on the model of `oracle`. A line of JSON for each cell goes to
`cleansing.jsonl` in the folder, and a second start goes on from there.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from floa_app.assembly.experiment import assemble
from floa_app.parties.experiment import Experiment
from floa_app.reports.results import Reported, read_results
from floa_app.runs.measures import evaluation
from floa_app.runs.model_file import ModelFile
from floa_app.runs.rounds import rounds
from floa_app.settings.model import Settings
from floa_app.simulation.local_engine import local_engine
from strategies.protocol.global_model import GlobalModel

_CLEAN = 3000
_KEPT = ("accuracy", "auroc", "backdoor-success")
_oracles: dict[str, GlobalModel] = {}


def with_clean_inputs(experiment: Experiment) -> Experiment:
    train, draws = experiment.data.train, torch.Generator().manual_seed(experiment.seed)
    rows = torch.randperm(len(train.targets), generator=draws)[:_CLEAN]
    assert experiment.cleanser is not None
    return replace(experiment, cleanser=replace(experiment.cleanser, clean=train.inputs_at(rows)))


def oracle_of(settings: Settings) -> GlobalModel:
    """It takes no poisoned update, so one serves every attack by the same devices."""
    plain = settings.changed(strategy="oracle", attack="free-rider", attack_options="")
    if (key := str(plain.as_config())) not in _oracles:
        experiment = assemble(plain)
        with tempfile.TemporaryDirectory() as scratch:
            engine = local_engine(experiment, experiment.make_store(Path(scratch)))
            for _, result in rounds(engine, experiment.initial_model, plain.run.num_server_rounds):
                _oracles[key] = result.model
    return _oracles[key]


def teacher_of(cell: Reported) -> tuple[Settings, Experiment, GlobalModel]:
    """The cell's settings, its experiment with `cleanse`, and the model that it trained."""
    assert cell.folder is not None
    experiment = assemble((settings := cell.folder.settings()).changed(cleanse=True))
    return settings, experiment, ModelFile(experiment, cell.folder).load(cell.folder.saved_model())


def measured(cell: Reported, with_oracle: bool, clean_only: bool) -> dict[str, Any]:
    settings, experiment, teacher = teacher_of(cell)
    models = {"before": teacher}
    began = time.monotonic()
    models["clean"] = with_clean_inputs(experiment).cleansed(teacher)
    seconds = round(time.monotonic() - began)
    models |= {} if clean_only else {"root": experiment.cleansed(teacher)}
    models |= {"oracle": oracle_of(settings)} if with_oracle else {}
    lines = {name: evaluation(experiment)(own) for name, own in models.items()}
    return {"seconds": seconds} | {n: {k: own[k] for k in _KEPT} for n, own in lines.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--oracle", action="store_true")
    parser.add_argument("--clean-only", action="store_true")
    given = parser.parse_args()
    (path := given.folder / "cleansing.jsonl").touch()
    done = [json.loads(line)["cell"] for line in path.read_text().splitlines()]
    for cell in read_results(given.folder).all:
        if cell.status == "finished" and cell.labels not in done:
            line = json.dumps(
                {"cell": cell.labels} | measured(cell, given.oracle, given.clean_only)
            )
            with path.open("a") as file:
                print(line, file=file)
            print(line, flush=True)


if __name__ == "__main__":
    main()
