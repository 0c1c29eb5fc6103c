"""A made-up table with the survey's counts, on which the usual preprocessing is then fitted.

Its columns are unrelated to each other, so it holds nobody's row. Whatever one site alone says is
first held within what the others say, so that a liar cannot spoil it.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np
import pandas as pd

from floa_app.data.names import folded
from floa_app.data.survey.answer import Counts
from floa_app.data.survey.comparing import Survey
from floa_app.data.survey.spread import Spread
from floa_app.support.errors import InputError

_MOST_ROWS, _MOST_CELLS, _ENOUGH_ROWS = 100_000, 4_000_000, 500
_DAYS = (-100_000, 100_000)  # from 1970, within which pandas has dates


@dataclass(frozen=True)
class StandIn:
    """For a `survey`. `approved` has the operator's count of each site's rows, or 0."""

    survey: Survey
    approved: Mapping[str, int]

    @cached_property
    def rows(self) -> dict[str, int]:
        """Of each site whose labels can be used. Unless approved, none has more than all others."""
        doubted = {
            own.site
            for own in self.survey.faults
            if not own.is_excused and self._is_label(own.column)
        }
        said = {site: own.rows for site, own in self.survey.answers.items() if site not in doubted}
        most = sum(said.values()) - max(said.values(), default=0) or max(said.values(), default=0)
        return {
            site: self.approved.get(site) or min(own, most) for site, own in said.items() if own
        }

    @cached_property
    def labels(self) -> list[str]:
        """The label's columns."""
        said = (tuple(own.name for own in answer.labels) for answer in self.survey.answers.values())
        return list(Counter(said).most_common(1)[0][0])

    def kind(self, name: str) -> str:
        """As most sites have the column, of those where it has values."""
        kinds = (
            own.counts.kind
            for own in self.survey.spreads[name].values()
            if own.filled or own.counts.kind == "identifier"
        )
        return next((own for own, _ in Counter(kinds).most_common(1)), "identifier")

    def has_classes(self, name: str) -> bool | None:
        """Whether most sites have words or a few whole numbers. None if they have many."""
        votes = Counter(
            True
            if own.counts.kind == "category"
            else (bool(own.shares) or None)
            if own.counts.is_whole
            else False
            for own in self._spreads(name).values()
        )
        return votes.most_common(1)[0][0] if votes else None

    def table(self, share: float, site_column: str) -> pd.DataFrame:
        """With about that `share` of each site's rows, as texts."""
        names = [own for own in self.survey.common if self.kind(own) != "identifier"]
        for name in (own for own in self.labels if own not in names or not self._spreads(own)):
            raise InputError(f"the sites have too few rows to tell of the label {name!r}")
        most = max(_ENOUGH_ROWS, min(_MOST_ROWS, _MOST_CELLS // len(names)) // len(self.rows))
        sizes = {site: max(2, min(most, round(share * own))) for site, own in self.rows.items()}
        columns = {
            self.survey.title(name) if self._keeps_name(name) else name: self._column(name, sizes)
            for name in names
        }
        return pd.DataFrame(
            columns | {site_column: np.repeat([*sizes], [*sizes.values()])}, dtype=str
        )

    def categories(self, name: str) -> dict[str, str]:
        """With their spellings. A site adds no more of its own than twice the usual number."""
        spreads = self._spreads(name).values()
        holders = Counter(own for spread in spreads for own in spread.shares)
        room, found = round(2 * median(len(own.shares) for own in spreads)), dict[str, str]()
        for spread in spreads:
            ranked = sorted(spread.shares, key=lambda own: (holders[own] == 1, -spread.shares[own]))
            kept = [own for k, own in enumerate(ranked) if holders[own] > 1 or k < room]
            spelt = {own: spread.counts.spellings.get(own, own) for own in kept}
            # A spelling that is read as another category would be one more.
            found |= {k: v if folded(v).rstrip(".") == k else k for k, v in spelt.items()}
        return found

    def _is_label(self, title: str) -> bool:
        return not title or any(title == self.survey.title(own) for own in self.labels)

    def _keeps_name(self, name: str) -> bool:
        return folded(self.survey.title(name)) == name

    def _spreads(self, name: str) -> dict[str, Spread]:
        """Those of the sites that have it in the usual form, and without a fault."""
        title, kind = self.survey.title(name), self.kind(name)
        doubted = {
            own.site for own in self.survey.faults if own.column == title and not own.is_excused
        }
        return {
            site: own
            for site, own in self.survey.spreads[name].items()
            if own.filled and own.counts.kind == kind and site in self.rows and site not in doubted
        }

    def _column(self, name: str, sizes: Mapping[str, int]) -> np.ndarray:
        spreads, rng, parts = self._spreads(name), np.random.default_rng(list(name.encode())), []
        is_needed = name in self.labels or self.kind(name) == "text"
        is_coded = self.kind(name) == "category" or (name in self.labels and self.has_classes(name))
        known = self.categories(name) if spreads and is_coded else {}
        for site, size in sizes.items():
            found: list[str] = []
            if own := spreads.get(site):
                count = (
                    size
                    if is_needed
                    else round(size * own.filled / (own.filled + own.counts.missing))
                )
                found = (
                    _words(own, known, count) if is_coded else _written(own.values(count), spreads)
                )
            parts.append(rng.permutation(np.array([*found, *[""] * (size - len(found))], object)))
        column = np.concatenate(parts)
        if is_needed:  # a site that tells nothing of it gets the others' values
            column[column == ""] = rng.choice(column[column != ""], int((column == "").sum()))
        return column


def _words(own: Spread, known: Mapping[str, str], count: int) -> list[str]:
    if not (shares := {known[name]: share for name, share in own.shares.items() if name in known}):
        return []
    ends = np.cumsum([*shares.values()]) / sum(shares.values())
    return [[*shares][k] for k in np.searchsorted(ends, (np.arange(count) + 0.5) / count)]


def _written(values: np.ndarray, spreads: Mapping[str, Spread]) -> list[str]:
    """As a file would have them. No site reaches over the others' width beyond all the others."""
    if len(spreads) > 2:
        cells = [own.counts.cells for own in spreads.values()]
        low = sorted(min(cell[0] for cell in own) for own in cells)[1]
        high = sorted(max(cell[1] for cell in own) for own in cells)[-2]
        reach = max(high - low, min(abs(low), abs(high)) / 2) or 1
        values = values.clip(low - reach, high + reach)
    usual: Counts = next(iter(spreads.values())).counts
    if usual.kind == "date":
        return pd.to_datetime(values.clip(*_DAYS), unit="D").strftime("%Y-%m-%d %H:%M").tolist()
    if usual.kind == "text":
        return ["text"] * len(values)
    ((unit, _),) = Counter(own.counts.unit for own in spreads.values()).most_common(1)
    return [f"{own:.7g} {unit}".strip() for own in values]
