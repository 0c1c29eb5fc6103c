"""What an own app's auditor refuses, beside that of `floa run`, when the root data lacks classes.

python -m benchmarks.own_app benchmarks/sweeps/yardstick.toml --data-dir FOLDER

The devices are those of `floa run`, on digits unless a file of settings is given. The auditor is
made as `serve_auditor` makes it, from a model and a data set or from callbacks. Flower's messages
are left out, since they change nothing.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from floa_app.assembly.experiment import assemble
from floa_app.parties.experiment import Experiment
from floa_app.runs.measures import evaluator_of
from floa_app.runs.rounds import Engine, rounds
from floa_app.settings.model import validate
from floa_app.settings.reading import read_file
from floa_app.simulation.local_engine import InProcess
from floa_app.training.state import MemoryStore
from strategies.audit.auditor import Auditor
from strategies.audit.backend import Tensors
from strategies.audit.callbacks import CallbackRoot
from strategies.audit.module_backend import ModuleBackend, RootRecipe
from strategies.audit.protocol import Clear
from strategies.audit.root import Root, RootTraining
from strategies.protocol.packets import Packet, Reply

FORMS = ("floa run", "model and data", "callbacks")


@dataclass(frozen=True)
class WithOwnAuditor(InProcess):
    auditor: Auditor

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        return {"auditor": Clear().answer(self.auditor, request)}


def experiment_with(classes: int, **settings: object) -> Experiment:
    """The auditor keeps only the root examples of the first `classes` classes."""
    usual = {"strategy": "fl-oa-cone", "attack": "none", "partition": "dirichlet", "root-size": 200}
    experiment = assemble(validate(usual | settings))
    root = experiment.split.root
    kept = root[experiment.data.train.targets[root].numpy() < classes]
    return replace(experiment, split=replace(experiment.split, root=kept))


def root_data(experiment: Experiment) -> TensorDataset:
    rows, examples = torch.from_numpy(experiment.split.root), experiment.data.train
    return TensorDataset(examples.inputs_at(rows), examples.targets[rows])


def from_callbacks(module: nn.Module, data: TensorDataset) -> Callable[..., RootTraining]:
    inputs, labels = data.tensors

    def train_classes(state: Tensors, context: None) -> Iterator[Mapping[str, Tensor]]:
        for label in labels.unique():
            (model := copy.deepcopy(module)).load_state_dict(state)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(5):
                optimizer.zero_grad()
                cross_entropy(model(inputs[labels == label]), labels[labels == label]).backward()
                optimizer.step()
            yield model.state_dict()

    def loss(state: Tensors, context: None) -> Tensor:
        return cross_entropy(functional_call(module, state, inputs), labels)

    functions = {"train": None, "measure": loss, "train_classes": train_classes}
    return partial(CallbackRoot, context=None, **functions)  # type: ignore[arg-type]


def outcome(experiment: Experiment, form: str, count: int) -> tuple[float, float, float]:
    """In percent: the honest updates refused, the attackers' weight, and the last accuracy."""
    store, module, data = MemoryStore(), experiment.learner.network.module, root_data(experiment)
    transport = InProcess(experiment, store)
    if form != "floa run":
        root = from_callbacks(module, data)
        if form == "model and data":
            root = partial(Root, backend=ModuleBackend(module, data, RootRecipe(batch_size=50)))
        auditor = Auditor(experiment.make_rule(), root, store, experiment.seed)
        transport = WithOwnAuditor(experiment, store, auditor)
    engine, refused, weight = Engine(experiment.make_server(), transport, store), [], 0.0
    for round_, result in rounds(engine, experiment.initial_model, count):
        for record in result.records:
            if experiment.threats.misbehaves(round_, record.device):
                weight += record.weight / count
            else:
                refused.append(not record.score)
    accuracy = evaluator_of(experiment)(result.model)["accuracy"]
    return 100 * statistics.mean(refused), 100 * weight, accuracy


def main(seeds: list[int], count: int, settings: dict[str, Any]) -> None:
    print("| classes | attack | auditor | honest refused | attackers' weight | accuracy |")
    for classes, attack in ((10, "none"), (5, "none"), (5, "sign-flip"), (5, "label-flip")):
        experiments = [
            experiment_with(classes, **settings | {"attack": attack, "seed": k}) for k in seeds
        ]
        for form in FORMS if attack == "none" else FORMS[1:]:
            found = zip(*(outcome(own, form, count) for own in experiments), strict=True)
            cells = (f"{statistics.mean(x):.1f} ({min(x):.1f}–{max(x):.1f})" for x in found)
            print("|", " | ".join([str(classes), f"`{attack}`", form, *cells]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--data-dir", default="")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    given = read_file(arguments.file) if arguments.file else {}
    main(arguments.seeds, arguments.rounds, given | {"data-dir": arguments.data_dir})
