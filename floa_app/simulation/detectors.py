"""Find, or train and cache, the detector for a run of `deepsa` that was given none."""

import hashlib
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from floa_app.assembly.experiment import assemble, resolved
from floa_app.assembly.plugins import find, make_own_code_importable
from floa_app.data.cache import cache_folder
from floa_app.parties.experiment import Experiment
from floa_app.runs.display import Display
from floa_app.settings.model import CHOSEN_FROM_THE_DATA, Settings, validate
from floa_app.simulation.detector_training import train_detector
from floa_app.support.files import make_folder, replacing
from floa_app.training.network import seeded
from strategies.rules import RULES
from strategies.rules.deepsa import DeepSA
from strategies.rules.detector import FORMAT_VERSION, Detector

_CLEAN_SEED = 2**32 + 1  # beyond the range of the `seed` setting
_CLEAN_ROUNDS = 30
_NOT_OF_A_CLEAN_RUN = (
    "attack",
    "fault",
    "unreliable",
    "strategy",
    "assumed",
    "engine",
    "output",
    "resume",
    "checkpoint",
    "keep-checkpoints",
    "keep-best",
    "calibrate",
    "adapt",
    "lying",
    "observe",
)


def needs_detector(settings: Settings) -> bool:
    """Whether the rule is `deepsa`, and the settings name no detector."""
    make_own_code_importable(settings.run.include)
    rule = find("strategy", settings.defence.steps_and_rule[-1], RULES)
    return rule is DeepSA and not settings.defence.detector_file


def with_detector(settings: Settings, display: Display) -> Settings:
    """The settings with a detector, if they need one. It is trained unless it is cached."""
    if not needs_detector(settings):
        return settings
    plain = resolved(settings.changed(strategy="fedavg", strategy_options=""))[0]
    settings = settings.changed(**plain.as_config(CHOSEN_FROM_THE_DATA))
    kept = {k: v for k, v in settings.values().items() if not k.startswith(_NOT_OF_A_CLEAN_RUN)}
    rounds = min(settings.run.num_server_rounds, _CLEAN_ROUNDS)
    clean = validate(kept).changed(strategy="fedavg", attack="none", num_server_rounds=rounds)
    clean = replace(clean, run=clean.run.model_copy(update={"seed": _CLEAN_SEED}))
    experiment = assemble(clean)
    if experiment.has_secret_noise:  # a clean run on the devices' data would spend their budget
        experiment = experiment.on_root_data()
    path = cache_folder() / "detectors" / f"{_key(clean, experiment)}.safetensors"
    with suppress(ValueError):  # absent or damaged: train again
        Detector.load(path)
        return settings.changed(detector=str(path))
    display.say(f"Training a detector on a clean run of {rounds} rounds")
    make_folder(path.parent, private=True)
    with tempfile.TemporaryDirectory() as scratch, replacing(path) as file:
        train_detector(experiment, rounds, experiment.make_store(Path(scratch))).save(file)
    return settings.changed(detector=str(path))


def _key(clean: Settings, experiment: Experiment) -> str:
    """Changes with the settings, the model and the data that the clean run trains on."""
    about = FORMAT_VERSION, clean.as_config(), experiment.initial_model.layout
    digest = hashlib.sha256(repr(about).encode())
    train = experiment.data.train
    rows = torch.from_numpy(np.concatenate(experiment.split.devices)).to(train.targets.device)
    with seeded(0):
        for tensor in (train.inputs_at(rows[:64]), train.targets[rows]):
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
