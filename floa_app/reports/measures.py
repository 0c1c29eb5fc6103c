"""The numbers that a report shows of each run."""

from dataclasses import dataclass

from floa_app.reports.results import Reported, Results
from floa_app.support.errors import InputError, unknown

_BOOKKEEPING = {
    "format-version",
    "rounds",
    "seconds",
    "audit-lines",
    "model-round",
    "best-round",
    "threshold",
    "version",
}


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    digits: int = 1
    factor: float = 1.0
    higher_is_better: bool | None = None
    """None if there is no worst case to show."""

    def of(self, result: Reported) -> float | None:
        value = result.summary.get(self.key)
        if value is None and self.key.startswith("final-"):
            value = (result.summary.get("final") or {}).get(self.key.removeprefix("final-"))
        if self.key == "seconds-per-round" and result.summary.get("rounds"):
            value = result.summary["seconds"] / result.summary["rounds"]
        return self.factor * value if isinstance(value, int | float) else None


_KNOWN = (
    Measure("accuracy", "Test accuracy (%)", higher_is_better=True),
    Measure("r2", "Test R²", 3, higher_is_better=True),
    Measure("perplexity", "Perplexity", higher_is_better=False),
    Measure("iou", "Intersection over union", 3, higher_is_better=True),
    Measure("auroc", "AUROC", 3, higher_is_better=True),
    Measure("f1", "F1", 3, higher_is_better=True),
    Measure("average-precision", "Average precision", 3, higher_is_better=True),
    Measure("calibration-error", "Calibration error", 3, higher_is_better=False),
    Measure("c-index", "C-index", 3, higher_is_better=True),
    Measure("root-c-index", "C-index on the root data", 3, higher_is_better=True),
    Measure("root-accuracy", "Accuracy on the root data (%)", higher_is_better=True),
    Measure("root-r2", "R² on the root data", 3, higher_is_better=True),
    Measure("root-perplexity", "Perplexity on the root data", higher_is_better=False),
    Measure("root-iou", "Intersection over union on the root data", 3, higher_is_better=True),
    Measure("root-auroc", "AUROC on the root data", 3, higher_is_better=True),
    Measure("root-f1", "F1 on the root data", 3, higher_is_better=True),
    Measure("root-loss", "Loss on the root data", 3, higher_is_better=False),
    Measure("final-accuracy", "The saved model's accuracy (%)", higher_is_better=True),
    Measure("final-auroc", "The saved model's AUROC", 3, higher_is_better=True),
    Measure("final-average-precision", "The saved model's average precision", 3, 1, True),
    Measure("final-c-index", "The saved model's C-index", 3, higher_is_better=True),
    Measure("final-r2", "The saved model's R²", 3, higher_is_better=True),
    Measure("separation-critical", "Separation by critical parameters", 3),
    Measure("separation-all", "Separation by all parameters", 3),
    Measure("best-local-steps", "Local steps with the least measured loss", 0),
    Measure("recommended-local-steps", "Local steps that the bound recommends", 0),
    Measure("backdoor-success", "Backdoor success (%)", higher_is_better=False),
    Measure("source-accuracy", "Accuracy on the relabelled class (%)", higher_is_better=True),
    Measure("loss", "Test loss", 3, higher_is_better=False),
    Measure("attacker-weight", "Attackers' weight (%)", 1, 100, False),
    Measure("detection-rate", "Detection rate (%)", 1, 100, True),
    Measure("false-alarm-rate", "False-alarm rate (%)", 1, 100, False),
    Measure("divergence", "Divergence", 4),
    Measure("skipped-rounds", "Skipped rounds"),
    Measure("seconds-per-round", "Seconds a round", 3),
    Measure("auditor-bytes-per-round", "Auditor traffic (MB a round)", 3, 1e-6),
    Measure("device-bytes-per-round", "Device traffic (MB a round)", 3, 1e-6),
)


def measure_of(key: str) -> Measure:
    return next((own for own in _KNOWN if own.key == key), Measure(key, key, 3))


def measures_of(results: Results) -> list[Measure]:
    """Those that some run has, a task's own among them. The main one comes first."""
    known = {measure.key: measure for measure in _KNOWN}
    others = {key: None for own in results.all for key in own.summary if key not in _BOOKKEEPING}
    every = known | {key: measure_of(key) for key in others if key not in known}
    found = [m for m in every.values() if any(m.of(own) is not None for own in results.all)]
    if not (main := results.layout.get("measure")):
        return found or [known["accuracy"]]
    if main not in every and found:
        raise unknown("measure in [report]", main, every)
    chosen = measure_of(main)
    if results.folded and chosen.higher_is_better is None:
        raise InputError(f"{main} has no worst case; choose another measure in [report]")
    return [chosen, *(m for m in found if m.key != main)]
