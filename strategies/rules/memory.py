"""Rules that remember something from round to round, usually about each device."""

from collections.abc import Collection, Mapping

from torch import Tensor

from strategies.rules.base import Rule


class Remembering(Rule):
    """Its state is `memory`, whose tensors are replaced and never changed in place."""

    tracks_devices = True

    @property
    def memory(self) -> dict[str, Tensor]:
        """Its named tensors. They are made on first use, so that a dataclass needs no field."""
        return vars(self).setdefault("_memory", {})

    def recall(self, key: str, default: Tensor) -> Tensor:
        """What is stored under `key`, on the device and in the type of `default`."""
        return self.memory.get(key, default).to(default)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.memory)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        vars(self)["_memory"] = dict(state)


def without_devices(state: Mapping[str, Tensor], devices: Collection[int]) -> dict[str, Tensor]:
    """A rule's state, less what it has about these devices: all whose name ends in `/ID`."""
    endings = tuple(f"/{device}" for device in devices)
    return {name: own for name, own in state.items() if not name.endswith(endings)}
