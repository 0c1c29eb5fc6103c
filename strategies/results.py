"""What became of a round, and of each device in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strategies.protocol.global_model import GlobalModel


@dataclass(frozen=True)
class DeviceRecord:
    """A reply that no rule saw has no score and no scale."""

    device: int
    weight: float = 0.0
    score: float | None = None
    scale: float | None = None
    reason: str = ""


@dataclass
class RoundResult:
    model: GlobalModel
    records: list[DeviceRecord] = field(default_factory=list)
    skipped: str = ""
    """Why the model stayed as it was, if it did."""
    observed: bool = False
    """Whether the updates were averaged, whatever their scores."""
    admitted: int = 0
    divergence: float | None = None
    device_bytes: int = 0
    bytes_to_auditor: int = 0
    bytes_from_auditor: int = 0
    auditor_failures: Sequence[str] = ()
    """For each auditor why its reply was of no use, or ""."""
    pulls: Mapping[int, Sequence[float | None]] = field(default_factory=dict)
    """With several auditors: by device, the normalised score × scale that each gave it."""
    signed_verdicts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
