"""A table, and what stands in it. A mean is given only if every seed has a value."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from floa_app.reports.measures import Measure
from floa_app.reports.results import Reported

NOT_APPLICABLE = "–"


@dataclass(frozen=True)
class Number:
    mean: float
    digits: int
    deviation: float | None = None
    paper: float | None = None
    failed: str = ""
    """How many of the runs behind it stalled or diverged, if any did."""

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self._shown(self.deviation)}"
        paper = "" if self.paper is None else f" ({self.paper:g})"
        failed = f" [{self.failed}]" if self.failed else ""
        return f"{self._shown(self.mean)}{spread}{paper}{failed}"

    def _shown(self, value: float) -> str:
        return f"{value:.2e}" if abs(value) >= 1e6 else f"{value:z.{self.digits}f}"


class Gap(str):
    """Stands where a run failed or is missing."""


Entry = Number | str


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    note: str = ""


def number_of(values: Sequence[float], digits: int, paper: float | None = None) -> Number:
    return Number(fmean(values), digits, stdev(values) if len(values) > 1 else None, paper)


def gap_in(group: Sequence[Reported]) -> Gap | None:
    counts = Counter(own.status for own in group if not own.has_result)
    marks = [f"{status} {count}/{len(group)}" for status, count in counts.items()]
    return Gap(", ".join(marks)) if marks else None


def failures_in(group: Sequence[Reported]) -> str:
    counts = Counter(own.summary["failure"] for own in group if "failure" in own.summary)
    return ", ".join(f"{kind} {count}/{len(group)}" for kind, count in counts.items())


def entry_of(group: Sequence[Reported], measure: Measure, with_paper: bool = False) -> Entry:
    paper = group[0].paper if with_paper and group else None
    if gap := gap_in(group):
        return gap if paper is None else Gap(f"{gap} ({paper:g})")
    values = [value for own in group if (value := measure.of(own)) is not None]
    if len(values) == len(group) and values:
        return replace(number_of(values, measure.digits, paper), failed=failures_in(group))
    # A loss is null once it is NaN, and a rate is null when there is nothing to count.
    if values or (measure.key in ("loss", "r2") and any(measure.key in r.summary for r in group)):
        return Gap(failures_in(group) or f"no value in {len(group) - len(values)}/{len(group)}")
    return NOT_APPLICABLE
