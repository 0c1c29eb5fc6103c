"""`floa cleanse`: a finished run's model, distilled into a new folder."""

import shutil
from collections.abc import Callable
from pathlib import Path

from floa_app.assembly.cleansing import build_cleanser
from floa_app.data.schema import Schema
from floa_app.runs.devices import read_devices
from floa_app.runs.display import cost_of_cleansing
from floa_app.runs.ending import Ending
from floa_app.runs.folder import FORMAT_VERSION, Line, RunFolder
from floa_app.runs.model_file import UNCLEANSED, ModelFile
from floa_app.runs.resuming import reopened
from floa_app.runs.summary import with_model
from floa_app.runs.versions import folder_of
from floa_app.serving.saved import problem_of
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError
from floa_app.support.files import make_folder, write_toml
from floa_app.support.tensor_files import read_tensors, write_tensors
from floa_app.training.scores import predicted_classes
from strategies.seeding import secret_seed

_OF_THE_OLD_MODEL = ("final", "shared", "sites", "threshold", "version")
_COMPARED = 1000
_NOT_COPIED = shutil.ignore_patterns(".lock", "abandoned", "report", "report.html")


def cleanse_run(
    path: Path, data: Path | None, output: Path | None, say: Callable[[str], None]
) -> None:
    """`data` has the clean examples. Without it the run's own serve, if it is a simulation."""
    folder = folder_of(path)
    folder.saved_model()
    target = RunFolder.planned(output or f"{folder.path.resolve()}-cleansed")
    if target.path.is_relative_to(folder.path.absolute()):
        raise InputError(f"--output must lie outside {folder.path}")
    given = {"cleanse_dataset": str(data.absolute())} if data else {}
    settings = folder.settings().changed(cleanse=True, **given)
    is_simulated = "examples" in folder.read_json("run.json")
    if not (is_simulated or data):
        raise InputError("a deployment's root data is at its auditor; give clean data with --data")
    (_with_its_data if is_simulated else _without_its_data)(settings, folder, target, say)
    say(f"The cleansed model is in {target.path}")


def _with_its_data(
    settings: Settings, folder: RunFolder, target: RunFolder, say: Callable[[str], None]
) -> None:
    settings, experiment = reopened(folder, settings)
    assert experiment.cleanser is not None
    if caution := experiment.cleanser.caution(len(experiment.roots[0])):
        say(f"Warning: {caution}")
    teacher = ModelFile(experiment, folder).load(_teacher_in(folder))
    student, ending = experiment.cleansed(teacher), Ending(settings, experiment, target)
    summary = _copied(settings, experiment.data.description(), folder, target)
    about = ending.save_cleansed(student, teacher)
    suspects = {row["device"] for row in read_devices(folder) if row["finding"] == "suspect"}
    about |= ending.assess(student, ending.evaluate(student), suspects, ok=True)
    target.write_summary(summary := with_model(summary, about))
    say(cost_of_cleansing(summary))


def _without_its_data(
    settings: Settings, folder: RunFolder, target: RunFolder, say: Callable[[str], None]
) -> None:
    """Nothing here has labels, so the cost is how often the two models differ."""
    problem = problem_of(folder, settings, _teacher_in(folder))
    cleanser, network = build_cleanser(settings, problem), problem.network
    assert cleanser is not None and cleanser.clean is not None
    clean = cleanser.clean
    if caution := cleanser.caution(0):
        say(f"Warning: {caution}")
    student = cleanser.student(network.initial, lambda: clean, secret_seed() % 2**63)
    make_folder(target.path, private=True)
    shutil.copyfile(folder.path / "run.json", target.path / "run.json")
    write_toml(target.path / "settings.toml", settings.as_config())
    notes = read_tensors(folder.saved_model(), FORMAT_VERSION)[1]
    version = notes.pop("format-version")
    write_tensors(target.path / "model.safetensors", network.state_dict(student), version, **notes)
    if cleanser.classes:
        before, after = (
            predicted_classes(network.predict(own, clean[:_COMPARED]))
            for own in (network.initial, student)
        )
        say(f"Both give one class for {(before == after).double().mean():.1%} of those examples.")


def _teacher_in(folder: RunFolder) -> Path:
    return folder.path / UNCLEANSED if folder.size(UNCLEANSED) else folder.saved_model()


def _copied(settings: Settings, schema: Schema, folder: RunFolder, target: RunFolder) -> Line:
    """Copy the run, and return its summary without what describes the model before."""
    make_folder(target.path, settings.is_confidential)
    shutil.copytree(folder.path, target.path, ignore=_NOT_COPIED, dirs_exist_ok=True)
    with target.opened(settings.changed(resume=True), schema, settings.is_confidential):
        return {key: own for key, own in folder.summary().items() if key not in _OF_THE_OLD_MODEL}
