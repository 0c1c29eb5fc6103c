"""The attack and the fault that the settings name, and the devices that they strike through."""

from collections.abc import Sequence

import torch

from attacks import ATTACKS, Attack, NoAttack
from attacks.faults import Fault
from floa_app.assembly.plugins import create, find
from floa_app.data.names import positions_of
from floa_app.parties.attackers import Threat, Threats
from floa_app.settings.model import Settings
from floa_app.settings.specs import RunSpec, ThreatSpec
from floa_app.support.errors import InputError
from strategies.sampling import share_of
from strategies.seeding import generator


def named_attackers(settings: Settings, sites: Sequence[str] = ()) -> list[int]:
    """The devices that `attack-sites` names. Without sites they go by number, or `device-N`."""
    if not (named := settings.threat.attack_sites):
        return []
    if sites:
        return positions_of(named, sites, "site in attack-sites")
    numbers = list(map(str, range(settings.run.num_devices)))
    return positions_of(named.replace("device-", ""), numbers, "device")


def build_threats(settings: Settings, sites: Sequence[str] = ()) -> Threats:
    """The run's attack and its fault, as far as it has them, each with its devices."""
    spec, run, threats = settings.threat, settings.run, []
    if (factory := find("attack", spec.attack, ATTACKS)) is not NoAttack:
        attack = create("attack", spec.attack, factory, spec.attack_options, Attack)
        named = named_attackers(settings, sites)
        members = named or _members(run, "attackers", spec.attack_fraction)
        each = _chances(spec, members) if isinstance(attack, Fault) else dict.fromkeys(members, 1.0)
        chances = {device: chance * spec.attack_probability for device, chance in each.items()}
        schedule = spec.attack_start, spec.attack_every
        threats.append(Threat(str(spec.attack), attack, chances, run.seed, *schedule))
    if (factory := find("fault", spec.fault, ATTACKS)) is not NoAttack:
        fault = create("fault", spec.fault, factory, spec.fault_options, Fault)
        chances = _chances(spec, _members(run, "faulty", spec.fault_fraction))
        threats.append(Threat(str(spec.fault), fault, chances, run.seed, stream="fault"))
    return Threats(threats)


def _members(spec: RunSpec, purpose: str, fraction: float) -> list[int]:
    """That fraction of the devices, at random. A larger fraction only adds devices."""
    order = torch.randperm(spec.num_devices, generator=generator(spec.seed, purpose))
    return sorted(order[: share_of(spec.num_devices, fraction)].tolist())


def _chances(spec: ThreatSpec, members: list[int]) -> dict[int, float]:
    """Equal groups of the members, in the order of their ids, one for each probability."""
    groups = [float(part) for part in spec.unreliable_probability.split(",")]
    if 0 < len(members) < len(groups):
        raise InputError(
            f"unreliable-probability has {len(groups)} groups for {len(members)} devices"
        )
    return {device: groups[k * len(groups) // len(members)] for k, device in enumerate(members)}
