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
    """Devices that are no sites go by their numbers, or by `device-N`."""
    if not settings.threat.attack_sites:
        return []
    if sites:
        return positions_of(settings.threat.attack_sites, sites, "site in attack-sites")
    numbers = list(map(str, range(settings.run.num_devices)))
    return positions_of(settings.threat.attack_sites.replace("device-", ""), numbers, "device")


def build_threats(settings: Settings, sites: Sequence[str] = ()) -> Threats:
    threats = []
    if (factory := find("attack", settings.threat.attack, ATTACKS)) is not NoAttack:
        attack = create(
            "attack", settings.threat.attack, factory, settings.threat.attack_options, Attack
        )
        members = named_attackers(settings, sites) or _members(
            settings.run, "attackers", settings.threat.attack_fraction
        )
        each = (
            _chances(settings.threat, members)
            if isinstance(attack, Fault)
            else dict.fromkeys(members, 1.0)
        )
        chances = {
            device: chance * settings.threat.attack_probability for device, chance in each.items()
        }
        schedule = settings.threat.attack_start, settings.threat.attack_every
        threats.append(
            Threat(str(settings.threat.attack), attack, chances, settings.run.seed, *schedule)
        )
    if (factory := find("fault", settings.threat.fault, ATTACKS)) is not NoAttack:
        fault = create(
            "fault", settings.threat.fault, factory, settings.threat.fault_options, Fault
        )
        chances = _chances(
            settings.threat, _members(settings.run, "faulty", settings.threat.fault_fraction)
        )
        threats.append(
            Threat(str(settings.threat.fault), fault, chances, settings.run.seed, stream="fault")
        )
    return Threats(threats)


def _members(spec: RunSpec, purpose: str, fraction: float) -> list[int]:
    """A larger fraction adds devices to those of a smaller one."""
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
