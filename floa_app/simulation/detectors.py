"""Find, or train and cache, the detector for a run of `deepsa` that was given none."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

from floa_app.assembly.experiment import assemble
from floa_app.assembly.plugins import find, make_own_code_importable
from floa_app.data.cache import cache_folder
from floa_app.files import replacing
from floa_app.parties.experiment import Experiment
from floa_app.parties.stores import store_for
from floa_app.runs.display import Display
from floa_app.settings.model import Settings, validate
from floa_app.settings.options import parse_options
from floa_app.simulation.detector_training import train_detector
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
    "keep",
    "lying",
    "observe",
)


def needs_detector(settings: Settings) -> bool:
    make_own_code_importable(settings.include)
    rule = find("strategy", settings.strategy.split("+")[-1].strip(), RULES)
    return rule is DeepSA and not (
        settings.detector or "detector" in parse_options(settings.strategy_options)
    )


def with_detector(settings: Settings, display: Display) -> Settings:
    if not needs_detector(settings):
        return settings
    assemble(settings.changed(strategy="fedavg", strategy_options=""))  # bad input fails first
    kept = {k: v for k, v in settings.as_config().items() if not k.startswith(_NOT_OF_A_CLEAN_RUN)}
    rounds = min(settings.num_server_rounds, _CLEAN_ROUNDS)
    clean = validate(kept).changed(strategy="fedavg", attack="none", num_server_rounds=rounds)
    clean = clean.model_copy(update={"seed": _CLEAN_SEED})
    experiment = assemble(clean)
    path = cache_folder() / "detectors" / f"{_key(clean, experiment)}.safetensors"
    with suppress(ValueError):  # absent or damaged: train again
        Detector.load(path)
        return settings.changed(detector=str(path))
    display.say(f"Training a detector on a clean run of {rounds} rounds")
    with tempfile.TemporaryDirectory() as scratch, replacing(path) as file:
        train_detector(experiment, rounds, store_for(experiment, Path(scratch))).save(file)
    return settings.changed(detector=str(path))


def _key(clean: Settings, experiment: Experiment) -> str:
    """Changes with the settings, the model and the data."""
    digest = hashlib.sha256(repr((FORMAT_VERSION, clean, experiment.initial_model.layout)).encode())
    with seeded(0):
        for tensor in (experiment.data.sample(64)[0], experiment.data.train.targets):
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
