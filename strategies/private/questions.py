"""How much the server may ask of a private auditor. Each answer says a little about its data."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from strategies.private import ledger
from strategies.protocol.packets import RefusedError

MOST_ROUNDS = 1000
ROUNDS_SPENT = "it has audited as many rounds as its owner allows (most-audited-rounds)"
OTHER_MODEL = "it audits one model in a round, and no earlier round than its last"

_AUDITS, _EVALUATIONS = "audits", "evaluations"
_EVALUATIONS_A_ROUND = 2  # a run also evaluates the model that it began with, and the one it saves


class RoundsSpentError(RefusedError):
    """The auditor's owner allows no more rounds."""


class OtherModelError(RefusedError):
    """The server asks about a second model for a round."""


def question(round_: int, model_digest: str) -> dict[str, Tensor]:
    """What the auditor remembers of a round, to recognise it."""
    return {"round": torch.tensor(round_), "model": as_tensor(model_digest)}


def as_tensor(digest: str) -> Tensor:
    """A hexadecimal digest, in the form that an auditor's memory holds."""
    return torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8)


def is_repeated(asked: Mapping[str, Tensor], last: Mapping[str, Tensor]) -> bool:
    """Whether this `question` is the last one again. Raises `OtherModelError` unless it is new."""
    if "round" not in last or asked["round"] > last["round"]:
        return False
    if not all(torch.equal(own, last[name].cpu()) for name, own in asked.items()):
        raise OtherModelError(OTHER_MODEL)
    return True


def count_audit(path: Path | None, most_rounds: int) -> None:
    """Book one training on the root data. No new run, and no going back, resets the count."""
    _count(path, _AUDITS, most_rounds)


def count_evaluation(path: Path | None, most_rounds: int) -> None:
    """The same for a model's figures on the root data."""
    _count(path, _EVALUATIONS, _EVALUATIONS_A_ROUND * most_rounds)


def audits_left(path: Path | None, most_rounds: int) -> int:
    """For how many more rounds `count_audit` will succeed."""
    return max(0, most_rounds - ledger.spent(path).get(_AUDITS, 0))


def _count(path: Path | None, name: str, most: int) -> None:
    if path:
        if ledger.spent(path).get(name, 0) >= most:
            raise RoundsSpentError(ROUNDS_SPENT)
        ledger.spend(path, name, 1)
