"""A party's experiment, built from its own folder and nothing that another party says."""

from dataclasses import replace

import numpy as np
import torch

from floa_app.assembly.defence import rule_maker
from floa_app.assembly.experiment import experiment_for
from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.problem import problem_for
from floa_app.assembly.tasks import load_task, task_data
from floa_app.assembly.threats import build_threats
from floa_app.data.examples import Data, Examples, SomeExamples
from floa_app.data.lots import set_aside
from floa_app.data.schema import data_of, read_own_data, stand_in_data
from floa_app.data.split import Split
from floa_app.deploy.party import Config, Party
from floa_app.parties.attackers import Threats
from floa_app.parties.experiment import Experiment
from floa_app.pretrained.inputs import converter
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame
from floa_app.task import Task
from floa_app.training.placement import accelerator
from strategies.sampling import round_size


def assemble_party(party: Party, config: Config) -> Experiment:
    """The experiment as this party knows it, with only its own data."""
    settings = party.settings
    if settings.run.include:
        make_own_code_importable(settings.run.include)
    if not config.data and config.role != "server":
        raise InputError(f"{party.folder / 'party.toml'} must name this node's data")
    task = load_task(settings, str(party.folder / config.data) if config.data else "")
    data = _read(party, config, config.data, task) if config.data else stand_in_data(party.schema)
    every = np.arange(len(data.train.targets))
    rows, validation = every, every[:0]
    if config.role == "device" and has_test_rows(settings, config):
        tested = 0 if config.test_data else settings.data.site_test_fraction
        rows, validation, held = set_aside(data, tested, settings.data.validation_fraction)
        test: Examples = SomeExamples(data.train, torch.from_numpy(held))
        data = replace(
            data, test=_read(party, config, config.test_data).train if config.test_data else test
        )
    device = accelerator(settings.run.accelerator)
    problem = problem_for(settings, data, device, task, _updates_held(settings, config.role))
    count = settings.run.num_devices if config.role == "server" else config.device + 1
    experiment = experiment_for(
        settings, problem, Split([rows] * count, rows, validation), _own_attack(party, config)
    )
    experiment.attackers.check()
    return replace(experiment, auditors=1)  # a real auditor shares its rows with no other


def has_test_rows(settings: Settings, config: Config) -> bool:
    """Whether a site keeps rows on which it does not train."""
    return bool(config.test_data or settings.data.site_test_fraction)


def _read(party: Party, config: Config, name: str, task: Task | None = None) -> Data:
    settings, schema, path = party.settings, party.schema, party.folder / name
    own = task and (task.test if config.role == "server" else task.train)
    if own is not None and task and path.suffix != ".npz":
        with blame(f"task {settings.training.task}"):
            return data_of(task_data(task, own, own).train, schema)
    reading = config.decimal, settings.data.date_order
    return read_own_data(path, schema, *reading, converter(schema, settings), party.is_surveyed)


def _updates_held(settings: Settings, role: str) -> int:
    """They wait on disk, unless this party runs a rule that needs them all at once."""
    rule = rule_maker(settings, Threats([]))()
    if role != ("auditor" if rule.needs_root else "server") or rule.needs.reads_in_parts:
        return 0
    return round_size(settings.run.num_devices, settings.run.fraction_train)


def _own_attack(party: Party, config: Config) -> Threats:
    """Off unless this node's own config turns it on."""
    chosen = party.settings.changed(
        attack=config.attack,
        attack_options=config.attack_options,
        fault="none",
        num_devices=1,
        attack_fraction=1,
    )
    threats = build_threats(chosen).all
    if any(threat.attack.colludes for threat in threats):
        raise InputError(
            f"attack {config.attack} needs the honest updates, which only a simulation has"
        )
    return Threats(
        [replace(threat, chances={config.device: threat.chances[0]}) for threat in threats]
    )
