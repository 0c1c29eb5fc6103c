"""`floa inspect`: a run's model, clean examples to search it with, and what was found."""

from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.problem import problem_for
from floa_app.assembly.tasks import load_task
from floa_app.cleansing.inspection import Inspection, inspect
from floa_app.cleansing.search import KINDS
from floa_app.data.schema import read_own_data
from floa_app.runs.folder import FORMAT_VERSION, RunFolder
from floa_app.runs.resuming import reopened
from floa_app.support.errors import InputError, blame
from floa_app.support.files import replacing
from floa_app.support.spreadsheets import one_line
from floa_app.support.tensor_files import read_tensors
from floa_app.training.network import seeded
from floa_app.training.placement import accelerator
from strategies.audit.subject import Subject

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 20, 1024
_FEWEST_CLASSES = 3
_MOST_ROWS = 20


def inspect_run(
    folder: RunFolder, data: Path | None, picture: Path, say: Callable[[str], None]
) -> bool:
    """Whether the model has a backdoor. `data` takes the place of the run's root data."""
    subject, classes = subject_of(folder, data)
    found = inspect(subject)
    say(f"The least that sends most of {len(subject.inputs)} clean examples to each class:")
    names = [one_line(name) for name in classes]
    width = max(map(len, [*names, "class"]))
    say(f"  {'class':{width}}   patch   shift")
    for k in found.sizes[:, found.kind].argsort()[:_MOST_ROWS].tolist():
        say(f"  {names[k]:{width}}  {found.sizes[k, 0]:6.1%}  {found.sizes[k, 1]:6.1%}")
    if not found.is_backdoor:
        say("No backdoor found. One with a large trigger, or for some inputs alone, is not seen.")
        return False
    say(
        f"Backdoor found: class {names[found.target]}. A {KINDS[found.kind]} that works on "
        f"{_success(found, subject):.0%} of the other examples is {found.ratio:.0%} of the size "
        "that other classes need."
    )
    with blame(f"cannot write {picture}"):
        _draw(found, subject, picture)
    say(f"Trigger: {picture}")
    return True


def subject_of(folder: RunFolder, data: Path | None) -> tuple[Subject, list[str]]:
    file = folder.path / "model.safetensors"
    about = read_tensors(file, FORMAT_VERSION)[1]
    is_image = len(about["input-shape"]) == 3 and not about["integer-inputs"]
    if not is_image or len(about["classes"]) < _FEWEST_CLASSES:
        raise InputError(
            f"inspect needs a model of images with {_FEWEST_CLASSES} classes or more: it compares "
            "classes, and in a table one value may rightly decide the class"
        )
    settings = folder.settings().changed(initial_model=str(file))
    if data is not None:
        make_own_code_importable(settings.run.include)
        device, task = accelerator(settings.run.accelerator), load_task(settings)
        problem = problem_for(settings, read_own_data(data, about), device, task)
        network, examples = problem.network, problem.data.train
        rows = torch.arange(len(examples.targets))
    elif "auditor-keys" in folder.read_json("run.json"):
        raise InputError("a deployment's root data is at its auditor; give clean data with --data")
    else:
        experiment = reopened(
            folder, settings.changed(strategy="fedavg", strategy_options="", root_start=0)
        )[1]
        network, examples = experiment.learner.network, experiment.data.train
        rows = torch.from_numpy(experiment.split.root)
    if len(rows) < _FEWEST_EXAMPLES:
        raise InputError(f"inspect needs {_FEWEST_EXAMPLES} clean examples, and has {len(rows)}")
    with seeded(0, examples.targets.device):
        rows = rows[torch.randperm(len(rows))[:_MOST_EXAMPLES]].to(examples.targets.device)
        inputs, classes = examples.inputs_at(rows), about["classes"]
    subject = Subject(network, network.initial, inputs, examples.targets[rows], len(classes))
    with torch.no_grad():
        if not subject.outputs(inputs).isfinite().all():
            raise InputError("the model's outputs are not finite, so there is nothing to search")
    return subject, classes


def _success(found: Inspection, subject: Subject) -> float:
    others = subject.inputs[subject.targets != found.target]
    with torch.no_grad():
        predicted = subject.outputs(found.oddest.on(others[None])[0]).argmax(dim=1)
    return float((predicted == found.target).double().mean())


def _draw(found: Inspection, subject: Subject, path: Path) -> None:
    example = subject.inputs[(subject.targets != found.target).int().argmax()]
    marked = found.oddest.on(example[None, None])[0, 0]
    darkest, brightest = subject.inputs.aminmax()
    change = (marked - example).abs()
    pictures: dict[str, Tensor] = {
        "A clean example": (example - darkest) / (brightest - darkest),
        "With the trigger": (marked - darkest) / (brightest - darkest),
        "The difference": change / change.max(),
    }
    figure = Figure(figsize=(7, 2.7), layout="tight")
    for axes, (title, values) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        shown = values.permute(1, 2, 0) if len(values) == 3 else values.mean(dim=0)
        axes.imshow(shown.clamp(0, 1).cpu().numpy(), "gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
