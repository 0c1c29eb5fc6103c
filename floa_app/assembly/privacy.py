"""What `private` and `privacy-epsilon` need of the other settings, and of the model."""

import math

from torch.nn.modules.batchnorm import _BatchNorm

from floa_app.data.examples import Data
from floa_app.data.schema import column_widths
from floa_app.parties.secrecy import Simulated
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame
from floa_app.training.budget import Budget, rounds_to_plan
from floa_app.training.network import Network
from strategies.audit.protocol import Clear, RoundProtocol
from strategies.private.exposure import Guard
from strategies.private.keys import Keyring
from strategies.private.protocol import Private
from strategies.rules import Rule
from strategies.rules.updates import MOST_DIRECTIONS
from strategies.sampling import round_size


class PrivateError(InputError):
    """The settings or the sites do not go with `private`."""


def build_protocol(
    settings: Settings, keys: Keyring | None = None, directions: int = MOST_DIRECTIONS
) -> RoundProtocol:
    """The protocol that the settings name. Without `keys`, it serves only to check them."""
    if (spec := settings.defence).private:
        own = spec.fewest_contributors, directions, spec.most_audited_rounds
        return Private(keys or Simulated(), *own)
    return Clear(settings.training.upload)


def check_private(settings: Settings, rule: Rule) -> None:
    """Refuse the settings that cannot go with `private`, with the reason."""
    spec, upload, groups = settings.defence, settings.training.upload, getattr(rule, "groups", 0)
    most = MOST_DIRECTIONS - 2
    obstacles = {
        f"upload={upload}: a masked value needs all its 32 bits": upload != "float32",
        "several auditors: each would need the masks, so any one could collude with the server": (
            spec.num_auditors > 1
        ),
        "lying-auditors: it has one auditor, who is trusted": settings.threat.lying_auditors > 0,
        "observe: the masks open for one sum alone, which is the rule's": spec.observe,
        f"groups={groups}: the auditor may ask about {most} at most": groups > most,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise PrivateError(f"private cannot go with {obstacle}")
    try:
        build_protocol(settings).check_rule(rule)
    except ValueError as error:
        raise PrivateError(f"private cannot go with strategy {spec.strategy}: {error}") from None


def check_model(settings: Settings, network: Network) -> None:
    """Refuse a model that differential privacy cannot cover."""
    if settings.defence.privacy_epsilon:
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
    """Each device's budget of differential privacy, if the settings ask for one."""
    if not (spec := settings.defence).privacy_epsilon:
        return None
    limits = spec.privacy_epsilon, spec.privacy_delta, spec.privacy_clip
    budget = Budget(
        *limits,
        _rounds_of_a_device(settings),
        seeded=not settings.has_own_data,
        surveyed=settings.data.survey and not settings.data.has_sites,
    )
    with blame(f"privacy-epsilon = {spec.privacy_epsilon:g}"):
        budget.for_a_round(1, settings.training.local_steps)
    return budget


def build_guard(settings: Settings, directions: int, data: Data, network: Network) -> Guard | None:
    """What bounds the numbers that are opened about each device, unless noise hides its rows."""
    if not settings.defence.private or settings.defence.privacy_epsilon:
        return None
    return Guard(directions, _rounds_of_a_device(settings), columns_of(data), network.layout.size)


def columns_of(data: Data) -> int:
    """How many values an example has. A table's column is one, however many inputs it makes."""
    return len(column_widths(data.preprocessing)) or math.prod(data.description()["input-shape"])


def _rounds_of_a_device(settings: Settings) -> int:
    run, count = settings.run, settings.run.num_devices
    selected = max(round_size(count, run.fraction_train), min(settings.defence.quorum, count))
    return rounds_to_plan(run.num_server_rounds, selected / count)
