"""The cone audit's memory of format version 1, in today's form."""

from collections.abc import Mapping

import torch
from torch import Tensor

from strategies.rules.cone.signs import COLUMN, SIGNS

_RELEASED = "imbalance", "foreign", "remainder", "rising", "harm", "swapped"
"""Today's name for each of its signs. The last two were measured in other ways."""
_NUMBERS = 5


def migrated(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Suspects stay suspects, without a first round. Any later state is returned as it is."""
    found = {}
    for key, own in state.items():
        if key == "pretenders":
            found["pretended"] = _by_sign(own[:, :-2])
        elif key.startswith("evidence/"):
            parts = own[:_NUMBERS], own.new_zeros(1), _by_sign(own[_NUMBERS:])
            found[key.replace("evidence", "case")] = torch.cat(parts)
        else:
            found[key] = own
    return found


def _by_sign(values: Tensor) -> Tensor:
    found = values.new_zeros(*values.shape[:-1], len(SIGNS))
    for name, column in zip(_RELEASED, values.unbind(dim=-1), strict=False):
        found[..., COLUMN[name]] = column
    return found
