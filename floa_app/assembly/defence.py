"""The rule and the trainer that the settings name."""

from collections.abc import Callable
from functools import partial

from floa_app.assembly.plugins import create, find
from floa_app.errors import InputError
from floa_app.parties.threats import Threats
from floa_app.settings.model import Settings
from floa_app.training.trainers import TRAINERS, Trainer
from floa_app.training.trainers.momentum import WithMomentum
from strategies.rules import RULES, STEPS, CannotAggregateError, Rule
from strategies.rules.composition import chain
from strategies.rules.fedavg import Oracle
from strategies.sampling import round_size, share_of


def rule_maker(settings: Settings, threats: Threats) -> Callable[[], Rule]:
    """A function that makes the rule afresh, which can take this run's rounds."""
    count = round_size(settings.num_devices, settings.fraction_train)
    *before, last = (part.strip() for part in settings.strategy.split("+"))
    rule = find("strategy", last, RULES)
    factory = chain([find("step", step, STEPS) for step in before], rule)
    offered = {"misbehaves": threats.misbehaves} if rule is Oracle else {}
    make = partial(
        create,
        "strategy",
        settings.strategy,
        factory,
        settings.strategy_options,
        Rule,
        kappa=settings.kappa,
        detector=settings.detector,
        **offered,
    )
    candidates = [settings.assumed_attackers]
    if settings.assumed_attackers < 0:
        candidates = list(range(share_of(count, settings.attack_fraction), -1, -1))
    for f in candidates:
        try:
            make(f=f).check_count(count)
            return partial(make, f=f)
        except CannotAggregateError as error:
            obstacle = error
    raise InputError(f"strategy {settings.strategy} cannot take this run's rounds: {obstacle}")


def build_trainer(settings: Settings, rule: Rule) -> Trainer:
    name = settings.trainer or ("sgd" if settings.observe else rule.trainer)
    factory = find("trainer", name, TRAINERS)
    options = settings.trainer_options
    trainer = create(
        "trainer", name, factory, options, Trainer, alpha=settings.alpha, beta=settings.beta
    )
    return WithMomentum(trainer, settings.device_momentum) if settings.device_momentum else trainer
