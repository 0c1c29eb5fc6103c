"""Build the experiment that the settings describe. All bad input is found here, before training."""

from functools import partial

from floa_app.assembly.capacity import require_room_for_batches
from floa_app.assembly.choices import require_validation
from floa_app.assembly.classes import positive_position, with_positive_class
from floa_app.assembly.cleansing import build_cleanser
from floa_app.assembly.defence import build_optimizer, build_trainer, check_defence, rule_maker
from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.privacy import build_budget, build_guard, build_protocol, check_model
from floa_app.assembly.problem import Problem, load_problem
from floa_app.assembly.threats import build_threats, named_attackers
from floa_app.data.examples import Data
from floa_app.data.schema import Schema
from floa_app.data.split import Split, SplitPlan
from floa_app.parties.attackers import Threats
from floa_app.parties.experiment import Experiment, ServerPlan
from floa_app.parties.secrecy import Simulated
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame
from floa_app.training.allocator import keep_freed_memory
from floa_app.training.learner import Learner
from floa_app.training.network import seeded
from floa_app.training.placement import accelerator
from strategies.rules.base import directions_asked
from strategies.sampling import round_size

_MANY_SITES = 1000


def assemble(
    settings: Settings, split: Split | None = None, stored: Schema | None = None
) -> Experiment:
    """The experiment of `resolved`, for a caller that stores no settings."""
    return resolved(settings, split, stored)[1]


def resolved(
    settings: Settings, split: Split | None = None, stored: Schema | None = None
) -> tuple[Settings, Experiment]:
    """The settings with all that is chosen from the data, and their experiment, checked.

    Nodes pass the `split` that the server made, and have set up their imports themselves.
    `stored` is the description by which an earlier run read the data.
    """
    keep_freed_memory()
    if split is None:
        make_own_code_importable(settings.run.include)
    check_before_data(settings)
    updates = 0 if split else round_size(settings.run.num_devices, settings.run.fraction_train)
    problem = load_problem(settings, accelerator(settings.run.accelerator), updates, stored)
    settings = settings.with_defaults(problem.chosen)
    return settings, assemble_on(settings, problem, split)


def check_before_data(settings: Settings) -> None:
    """The data may be slow to load. How many sites it has is not known yet, so assume enough."""
    if settings.data.has_sites:
        settings = settings.changed(num_devices=_MANY_SITES, fraction_train=1, attack_sites="")
    check_defence(settings, build_threats(settings))


def counted(settings: Settings, data: Data) -> Settings:
    """With the number of devices, the attackers' share and the positive class of this data."""
    settings = with_positive_class(settings, data)
    sites = data.sites.devices if data.sites else ()
    if sites:
        settings = settings.changed(num_devices=len(sites))
    if attackers := named_attackers(settings, sites):
        settings = settings.changed(attack_fraction=len(attackers) / settings.run.num_devices)
    return settings


def assemble_on(settings: Settings, problem: Problem, split: Split | None = None) -> Experiment:
    """The experiment on a loaded problem. Without a `split` it makes one, and checks it."""
    data, settings = problem.data, counted(settings, problem.data)
    threats = build_threats(settings, data.sites.devices if data.sites else ())
    if split is not None:
        return experiment_for(settings, problem, split, threats)
    require_validation(settings)
    plan = SplitPlan(
        settings.run.num_devices,
        settings.data.partition,
        settings.data.concentration,
        settings.data.root,
        settings.data.root_size * settings.defence.num_auditors,
        settings.data.validation_fraction,
    )
    owners = data.sites.of_train if data.sites else None
    split = plan.split(
        data.train.targets,
        settings.run.seed,
        owners,
        data.root_examples,
        data.row_groups,
        data.train,
    )
    experiment = experiment_for(settings, problem, split, threats)
    _check(settings, experiment)
    return experiment


def experiment_for(
    settings: Settings, problem: Problem, split: Split, threats: Threats
) -> Experiment:
    """The experiment on a problem that is loaded and split already."""
    rows = max(map(len, [split.root, *split.devices]))
    with seeded(0, problem.network.initial.weights.device):
        require_room_for_batches(problem.network, problem.recipe, problem.data.sample(2)[0], rows)
    make_rule = rule_maker(settings, threats)
    check_model(settings, problem.network)
    training, defence = settings.training, settings.defence
    rule = make_rule()
    trainer, budget = build_trainer(settings, rule), build_budget(settings)
    directions = directions_asked(rule, len(problem.data.classes))
    server = ServerPlan(
        settings.run.fraction_train,
        training.server_learning_rate,
        build_optimizer(training),
        defence.quorum,
        defence.observe,
        by_rows=defence.weighting == "rows",
    )
    experiment = Experiment(
        settings.run.seed,
        problem.data,
        split,
        Learner(problem.network, problem.data.train, problem.recipe, trainer, budget),
        make_rule,
        threats,
        server,
        partial(build_protocol, settings, directions=directions),
        Simulated(settings.run.seed),
        metrics=problem.metrics,
        positive=positive_position(settings.data, problem.data),
        auditors=defence.num_auditors,
        liars=settings.threat.lying_auditors,
        guard=build_guard(settings, directions, problem.data, problem.network),
        root_start=training.root_start,
        cleanser=build_cleanser(settings, problem),
    )
    return experiment.with_accounts(None)


def _check(settings: Settings, experiment: Experiment) -> None:
    experiment.attackers.check()
    defence, size = (
        settings.defence,
        round_size(settings.run.num_devices, settings.run.fraction_train),
    )
    with blame(f"strategy {defence.strategy}"):
        experiment.make_rule().check_layout(experiment.initial_model.layout)
    if settings.training.root_start and not experiment.make_server().judge.has_auditor:
        raise InputError(f"root-start needs an auditor, and {defence.strategy} has none")
    if defence.quorum > size:
        raise InputError(f"quorum is {defence.quorum}, but a round has {size} devices")
    if settings.threat.lying_auditors > defence.num_auditors:
        raise InputError("lying-auditors is above num-auditors")
    if len(experiment.split.root) < defence.num_auditors:
        raise InputError(f"the root set is empty for some of the {defence.num_auditors} auditors")
