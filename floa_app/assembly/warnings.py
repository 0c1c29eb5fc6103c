"""What a user should know about a run that can start."""

from collections.abc import Iterator

import numpy as np

from floa_app.data.schema import shown_classes
from floa_app.parties.experiment import Experiment
from floa_app.settings.model import Settings
from floa_app.settings.specs import RunSpec
from floa_app.training.trainers.floa import FLOATrainer
from floa_app.training.trainers.momentum import WithMomentum

_FEW_EXAMPLES = 10
_MOST_NAMED = 5
_LARGE_LOAN = 0.25  # of the sites' training examples
_RESNETS = ("resnet18", "resnet50")
_SAFE_RESNET_RATE = 0.02  # the highest at which ResNet-18 is known to learn without clipping


def warnings_about(settings: Settings, experiment: Experiment, deployed: bool = False) -> list[str]:
    """A `deployed` server has no root data, so its auditor warns of that."""
    found = list(experiment.data.warnings)
    if experiment.data.sites:
        found += _on_sites(settings, experiment)
    if caution := experiment.learner.trainer.caution(settings.training.learning_rate):
        found.append(caution)
    cleanser = None if deployed else experiment.cleanser
    if cleanser and (caution := cleanser.caution(len(experiment.roots[0]))):
        found.append(caution)
    if settings.training.model in _RESNETS and not settings.training.task:
        found += _on_resnets(settings, experiment)
    if settings.defence.privacy_epsilon and experiment.data.row_groups is not None:
        found.append(
            "privacy-epsilon is the budget for one row, not for one person: someone with k rows "
            "has only about k times that ε."
        )
    needs = experiment.make_rule().needs
    if settings.defence.privacy_epsilon and needs.root and not needs.allows_for_noise:
        found.append(
            f"{settings.defence.strategy} does not allow for the noise of privacy-epsilon, "
            "and may learn little; fl-oa-cone and fltrust do."
        )
    return found


def _on_resnets(settings: Settings, experiment: Experiment) -> Iterator[str]:
    """What to set so that a built-in ResNet learns. docs/papers.md has the measurements."""
    spec, trainer = settings.training, experiment.learner.trainer
    is_clipped = spec.clip_norm or settings.defence.privacy_epsilon
    if not (is_clipped or spec.initial_model) and spec.learning_rate > _SAFE_RESNET_RATE:
        yield (
            f"Without clipping, the first steps at a learning-rate of {spec.learning_rate:g} can "
            f"leave {spec.model} at chance for good; set clip-norm=1."
        )
    trainer = trainer.inner if isinstance(trainer, WithMomentum) else trainer
    if type(trainer) is FLOATrainer and trainer.correction:
        yield (
            f"With FL-OA's trainer to the letter, {spec.model} may learn little or nothing; "
            "set trainer=fedspeed alpha=10, which pools the corrections."
        )


def _on_sites(settings: Settings, experiment: Experiment) -> Iterator[str]:
    data, split, names = experiment.data, experiment.split, experiment.names
    count, given = len(split.devices), settings.run.num_devices
    if given not in (RunSpec().num_devices, count) or settings.data.partition != "iid":
        yield f"The {count} sites are the devices, so num-devices and partition have no effect."
    is_taken = not data.root_examples and settings.data.root != "borrowed"
    if is_taken and len(split.root) > _LARGE_LOAN * len(data.train.targets):
        yield (
            f"The root set takes {len(split.root)} of the sites' {len(data.train.targets)} "
            "training examples; lower root-size, or set root-dataset."
        )
    if small := [names[k] for k, rows in enumerate(split.devices) if len(rows) < _FEW_EXAMPLES]:
        yield f"Under {_FEW_EXAMPLES} examples are left to train on at {_listed(small)}."
    if classes := shown_classes(data.description()):
        targets = data.train.targets.cpu().numpy()
        held = [np.unique(targets[rows]) for rows in split.devices]
        if lone := [
            f"{names[k]} ({classes[own[0]]})" for k, own in enumerate(held) if len(own) < 2
        ]:
            yield f"There is only one class to train on at {_listed(lone)}."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more sites" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
