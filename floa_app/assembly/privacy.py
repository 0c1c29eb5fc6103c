"""What `private` and `privacy-epsilon` need of the other settings, and of the model."""

from torch.nn.modules.batchnorm import _BatchNorm

from floa_app.settings.model import Settings
from floa_app.settings.specs import DefenceSpec, RunSpec
from floa_app.support.errors import InputError, blame
from floa_app.training.budget import Budget, rounds_to_plan
from floa_app.training.network import Network
from strategies.private.contributors import MOST_DEVICES
from strategies.private.keys import KeyFolder
from strategies.private.protocol import Private
from strategies.private.shares import require_hidden
from strategies.rules import Rule
from strategies.rules.updates import MOST_DIRECTIONS
from strategies.sampling import round_size


def check_private(settings: Settings, rule: Rule) -> None:
    groups = getattr(rule, "groups", 0)
    obstacles = {
        f"upload={settings.training.upload}: a masked value needs all its 32 bits": (
            settings.training.upload != "float32"
        ),
        "cleanse: its filter and its search need the step, which the auditor never has": (
            settings.defence.cleanse
        ),
        "several auditors: each would need the masks, so any one could collude with the server": (
            settings.defence.num_auditors > 1
        ),
        "lying-auditors: it has one auditor, who is trusted": settings.threat.lying_auditors > 0,
        "observe: the masks open for one sum alone, which is the rule's": settings.defence.observe,
        f"groups={groups}: the auditor may ask about {MOST_DIRECTIONS - 2} at most": (
            groups > MOST_DIRECTIONS - 2
        ),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise InputError(f"private cannot go with {obstacle}")
    with blame(f"private cannot go with strategy {settings.defence.strategy}"):
        Private(KeyFolder()).check_rule(rule)


def check_round_size(settings: Settings) -> None:
    if (
        settings.defence.private
        and not settings.defence.fewest_contributors <= _round_size(settings.run) <= MOST_DEVICES
    ):
        raise InputError(
            f"private needs from {settings.defence.fewest_contributors} (fewest-contributors) to "
            f"{MOST_DEVICES:,} devices in a round, not {_round_size(settings.run)}"
        )


def check_model(spec: DefenceSpec, network: Network) -> None:
    if spec.private:
        with blame("the model is too small to hide"):
            require_hidden(network.layout.size)
    if spec.privacy_epsilon:
        network.set_mode(training=True)
        if any(isinstance(own, _BatchNorm) and own.training for own in network.module.modules()):
            raise InputError(
                "privacy-epsilon cannot cover BatchNorm, which mixes the examples of a batch; "
                "use a model with GroupNorm or LayerNorm"
            )


def require_own_root(settings: Settings) -> None:
    """Refuse to lend the auditor rows of a user's own data, which no noise would protect."""
    if (
        settings.defence.privacy_epsilon
        and settings.has_own_data
        and not settings.data.root_dataset
    ):
        raise InputError(
            "privacy-epsilon on your own data needs root-dataset, with examples that may be "
            "public; otherwise the root data is borrowed from the devices, outside their budget"
        )


def build_budget(settings: Settings) -> Budget | None:
    if not settings.defence.privacy_epsilon:
        return None
    selected = max(
        _round_size(settings.run), min(settings.defence.quorum, settings.run.num_devices)
    )
    rounds = rounds_to_plan(settings.run.num_server_rounds, selected / settings.run.num_devices)
    budget = Budget(
        settings.defence.privacy_epsilon,
        settings.defence.privacy_delta,
        settings.defence.privacy_clip,
        rounds,
        seeded=not settings.has_own_data,
    )
    with blame(f"privacy-epsilon = {settings.defence.privacy_epsilon:g}"):
        budget.for_a_round(1, settings.training.local_steps)
    return budget


def _round_size(spec: RunSpec) -> int:
    return round_size(spec.num_devices, spec.fraction_train)
