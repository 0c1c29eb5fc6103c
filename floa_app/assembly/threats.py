"""The attack and the fault that the settings name, and the devices that they strike through."""

from collections.abc import Sequence

import torch

from attacks import ATTACKS, Attack, NoAttack
from attacks.faults import Fault
from floa_app.assembly.plugins import create, find
from floa_app.data.names import positions_of
from floa_app.parties.threats import Threat, Threats
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError
from strategies.sampling import share_of
from strategies.seeding import generator


def named_attackers(settings: Settings, sites: Sequence[str] = ()) -> list[int]:
    """Devices that are no sites go by their numbers, or by `device-N`."""
    if not settings.attack_sites:
        return []
    if sites:
        return positions_of(settings.attack_sites, sites, "site in attack-sites")
    numbers = list(map(str, range(settings.num_devices)))
    return positions_of(settings.attack_sites.replace("device-", ""), numbers, "device")


def build_threats(settings: Settings, sites: Sequence[str] = ()) -> Threats:
    threats = []
    if (factory := find("attack", settings.attack, ATTACKS)) is not NoAttack:
        attack = create("attack", settings.attack, factory, settings.attack_options, Attack)
        members = named_attackers(settings, sites) or _members(
            settings, "attackers", settings.attack_fraction
        )
        each = (
            _chances(settings, members)
            if isinstance(attack, Fault)
            else dict.fromkeys(members, 1.0)
        )
        chances = {device: chance * settings.attack_probability for device, chance in each.items()}
        schedule = settings.attack_start, settings.attack_every
        threats.append(Threat(settings.attack, attack, chances, settings.seed, *schedule))
    if (factory := find("fault", settings.fault, ATTACKS)) is not NoAttack:
        fault = create("fault", settings.fault, factory, settings.fault_options, Fault)
        chances = _chances(settings, _members(settings, "faulty", settings.fault_fraction))
        threats.append(Threat(settings.fault, fault, chances, settings.seed, stream="fault"))
    return Threats(threats)


def _members(settings: Settings, purpose: str, fraction: float) -> list[int]:
    """A larger fraction adds devices to those of a smaller one."""
    order = torch.randperm(settings.num_devices, generator=generator(settings.seed, purpose))
    return sorted(order[: share_of(settings.num_devices, fraction)].tolist())


def _chances(settings: Settings, members: list[int]) -> dict[int, float]:
    """Equal groups of the members, in the order of their ids, one for each probability."""
    groups = [float(part) for part in settings.unreliable_probability.split(",")]
    if 0 < len(members) < len(groups):
        raise InputError(
            f"unreliable-probability has {len(groups)} groups for {len(members)} devices"
        )
    return {device: groups[k * len(groups) // len(members)] for k, device in enumerate(members)}
