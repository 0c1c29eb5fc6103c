"""The rule, the trainer and the server's optimiser that the settings name."""

from collections.abc import Callable
from functools import partial

from floa_app.assembly.plugins import Factory, create, find
from floa_app.assembly.privacy import check_private
from floa_app.parties.attackers import Threats
from floa_app.settings.model import Settings
from floa_app.settings.options import parameters_of, parse_options
from floa_app.settings.specs import TrainingSpec
from floa_app.support.errors import InputError, blame
from floa_app.training.trainers import TRAINERS, Trainer
from floa_app.training.trainers.floa import FLOATrainer
from floa_app.training.trainers.momentum import WithMomentum
from strategies.rules import RULES, STEPS, CannotAggregateError, Rule
from strategies.rules.composition import FollowingCount, chain
from strategies.rules.fedavg import Oracle
from strategies.sampling import round_size, share_of
from strategies.server_optimizers import OPTIMIZERS
from strategies.server_steps import ServerStep


def rule_maker(settings: Settings, threats: Threats) -> Callable[[], Rule]:
    """A function that makes the rule afresh, which can take this run's rounds."""
    make = _strategy_maker(settings, threats)
    if settings.defence.private:
        check_private(settings, make())
    return make


def _strategy_maker(settings: Settings, threats: Threats) -> Callable[[], Rule]:
    count = round_size(settings.run.num_devices, settings.run.fraction_train)
    spec = settings.defence
    *before, last = spec.steps_and_rule
    rule = find("strategy", last, RULES)
    factory = chain([find("step", step, STEPS) for step in before], rule)
    offered: dict[str, object] = {"kappa": spec.kappa, "detector": str(spec.detector or "")}
    offered |= {"misbehaves": threats.misbehaves} if rule is Oracle else {}
    make = partial(
        create, "strategy", spec.strategy, factory, spec.strategy_options, Rule, **offered
    )

    def mean_attackers(admitted: int) -> int:
        return share_of(max(count, admitted), settings.threat.attack_fraction)

    with blame(f"strategy {spec.strategy}"):
        takes_f = "f" in parameters_of(factory).keys() - parse_options(spec.strategy_options)
    try:
        if takes_f and spec.assumed_attackers is None:
            made: Callable[[], Rule] = partial(FollowingCount, make, mean_attackers, count)
        else:
            made = partial(make, f=spec.assumed_attackers or 0)
        made().check_count(count)
        return made
    except CannotAggregateError as obstacle:
        cause = f"strategy {spec.strategy} cannot take this run's rounds: {obstacle}"
        raise InputError(cause) from None


def build_trainer(settings: Settings, rule: Rule) -> Trainer:
    """The trainer that the settings name, or else the rule's."""
    name, factory = _trainer_factory(settings, rule)
    offered = {"alpha": _alpha(settings.training, factory), "beta": settings.training.beta}
    trainer = create(
        "trainer", name, factory, settings.training.trainer_options, Trainer, **offered
    )
    return (
        WithMomentum(trainer, settings.training.device_momentum)
        if settings.training.device_momentum
        else trainer
    )


def with_trainer_defaults(settings: Settings, rule: Rule) -> Settings:
    """With the `alpha` that the trainer gets, so that no later default changes a stored run."""
    return settings.changed(alpha=_alpha(settings.training, _trainer_factory(settings, rule)[1]))


def _trainer_factory(settings: Settings, rule: Rule) -> tuple[object, Factory]:
    name = settings.training.trainer or ("sgd" if settings.defence.observe else rule.trainer)
    return name, find("trainer", name, TRAINERS)


def _alpha(spec: TrainingSpec, factory: Factory) -> float:
    if spec.alpha is not None:
        return spec.alpha
    with blame(f"trainer {spec.trainer}"):
        own = getattr(parameters_of(factory).get("alpha"), "default", None)
    return own if isinstance(own, int | float) and own > 0 else FLOATrainer.alpha


def build_optimizer(spec: TrainingSpec) -> ServerStep:
    """The server's optimiser that the settings name."""
    name, options = spec.server_optimizer, spec.server_optimizer_options
    return create("server-optimizer", name, OPTIMIZERS[name], options, object)


def check_defence(settings: Settings, threats: Threats) -> None:
    """Find what is wrong with the rule, the trainer or the optimiser, without any data."""
    build_trainer(settings, rule_maker(settings, threats)())
    build_optimizer(settings.training)
