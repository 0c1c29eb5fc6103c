"""What became of a round, and of each device in it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from strategies.findings import Finding
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.updates import Admitted
from strategies.rules import Verdict
from strategies.rules.sizes import Sizes


@dataclass(frozen=True)
class DeviceRecord:
    """How one device fared in a round.

    Attributes:
        device: Its id, which in a Flower app is its node's.
        weight: Its share of the step.
        score: What the rule gave it. A reply that no rule saw has none.
        scale: The factor on its update, likewise.
        reason: Why it was refused, or anything else that needs explaining.
    """

    device: int
    weight: float = 0.0
    score: float | None = None
    scale: float | None = None
    reason: str = ""


@dataclass
class RoundResult:
    """The model after a round, and what happened in it. `records` has each device's part."""

    model: GlobalModel
    by_device: dict[int, DeviceRecord] = field(default_factory=dict)
    skipped: str = ""
    """Why the model stayed as it was, if it did."""
    observed: bool = False
    """Whether the updates are averaged, whatever their scores."""
    admitted: int = 0
    divergence: float | None = None
    device_bytes: int = 0
    bytes_to_auditor: int = 0
    bytes_from_auditor: int = 0
    auditor_failures: Sequence[str] = ()
    """For each auditor why its reply was of no use, or ""."""
    pulls: Mapping[int, Sequence[float | None]] = field(default_factory=dict)
    """With several auditors: by device, the normalised score × scale that each gave it."""
    verdicts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The headers of the auditors' replies that counted, by name."""
    warnings: Sequence[str] = ()
    findings: Mapping[int, Finding] = field(default_factory=dict)
    """By device, from a rule that gathers evidence."""
    epsilon: float | None = None
    sizes: Sizes | None = None
    """Of the admitted devices, if weights follow them."""
    directions: int | None = None
    """How many a private auditor asked for."""

    @classmethod
    def before_audit(cls, model: GlobalModel, updates: Admitted, observed: bool) -> "RoundResult":
        """The result as far as admission decides it, with the model that the round started from."""
        reasons = {**dict.fromkeys(updates.devices, ""), **updates.refused}
        records = {
            device: DeviceRecord(device, reason=reasons[device]) for device in sorted(reasons)
        }
        return cls(
            model,
            records,
            observed=observed,
            admitted=len(updates),
            device_bytes=updates.bytes_received,
            epsilon=updates.epsilon,
        )

    @property
    def records(self) -> list[DeviceRecord]:
        """One for each selected device, sorted by id."""
        return list(self.by_device.values())

    @property
    def rows(self) -> list[int] | None:
        """The admitted devices' numbers of rows, sorted by id, if weights follow them."""
        return [own for _, own in sorted(self.sizes.rows.items())] if self.sizes else None

    def dues(self) -> dict[int, float]:
        """The weight that plain averaging would give each selected device.

        That is an even share, or one that follows its rows. A reply that was not admitted is
        measured against an even share.
        """
        dues = dict.fromkeys(self.by_device, 1 / max(1, self.admitted))
        if self.sizes:
            devices = list(self.sizes.rows)
            dues |= zip(devices, self.sizes.dues(devices).tolist(), strict=True)
        return dues

    def record(self, devices: Sequence[int], verdict: Verdict) -> None:
        """Note the verdict on these devices' updates."""
        numbers = verdict.weights.tolist(), verdict.scores.tolist(), verdict.scales.tolist()
        for row in zip(devices, *numbers, verdict.reasons, strict=True):
            self.by_device[row[0]] = DeviceRecord(*row)
        self.findings = dict(zip(devices, verdict.findings, strict=False))

    def remark(self, devices: Iterable[int], reason: str) -> None:
        """Give this reason to those of the devices that have none yet."""
        for record in map(self.by_device.__getitem__, devices):
            self.by_device[record.device] = replace(record, reason=record.reason or reason)

    def explain_unjudged(self, reason: str) -> None:
        """Give this reason to the devices that have neither a score nor a reason."""
        self.remark([record.device for record in self.records if record.score is None], reason)

    def weigh_by_dues(self, devices: Sequence[int]) -> None:
        """Note that these devices' updates were averaged, whatever their scores."""
        dues = self.dues()
        for device in devices:
            self.by_device[device] = replace(self.by_device[device], weight=dues[device])

    def skip(self, cause: str) -> None:
        """Note why the model stays as it is."""
        self.skipped = cause
        self.explain_unjudged(cause)
