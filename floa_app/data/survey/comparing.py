"""The sites' answers side by side: which are held back, and why."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple

from floa_app.data.names import folded
from floa_app.data.survey.answer import Answer
from floa_app.data.survey.faults import fault_in
from floa_app.data.survey.spread import ENOUGH, Spread

FORMAT_VERSION = 1
FILE = "survey.json"

_MOST_COMPARED = 50  # other sites
_ODD, _TIMES_USUAL = 0.2, 1.5  # a distance to the nearest other site
_BETTER = 0.5


class Fault(NamedTuple):
    """Something about one site's column. It holds the site back unless it `is_excused`."""

    site: str
    column: str
    problem: str
    is_excused: bool = False

    def __str__(self) -> str:
        return f"the column {self.column!r} {self.problem}" if self.column else self.problem


@dataclass(frozen=True)
class Survey:
    """The `answers`, by site."""

    answers: Mapping[str, Answer]

    @cached_property
    def spreads(self) -> dict[str, dict[str, Spread]]:
        """By column, and then by site."""
        found: dict[str, dict[str, Spread]] = {}
        for site, answer in self.answers.items():
            for own in answer.every_column():
                found.setdefault(own.name, {})[site] = Spread(own)
        return found

    @cached_property
    def common(self) -> list[str]:
        """The columns that half of the sites have."""
        return [name for name, own in self.spreads.items() if 2 * len(own) >= len(self.answers)]

    @cached_property
    def faults(self) -> list[Fault]:
        """All that was found, site by site."""
        return [fault for site in self.answers for fault in self._of_site(site)]

    @cached_property
    def held_back(self) -> dict[str, str]:
        """By site, why it may not train."""
        found: dict[str, list[str]] = {}
        for fault in (own for own in self.faults if not own.is_excused):
            found.setdefault(fault.site, []).append(str(fault))
        return {site: "; ".join(own) for site, own in found.items()}

    def title(self, column: str) -> str:
        """The column's name as most sites spell it."""
        return Counter(own.counts.shown for own in self.spreads[column].values()).most_common(1)[0][
            0
        ]

    def as_record(self) -> dict[str, Any]:
        """For `survey.json`."""
        answers = {n: own.model_dump(exclude_defaults=True) for n, own in self.answers.items()}
        faults = [own._asdict() for own in self.faults]
        return {"format-version": FORMAT_VERSION, "faults": faults, "answers": answers}

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "Survey":
        """The inverse of `as_record`."""
        return cls({site: Answer.model_validate(own) for site, own in record["answers"].items()})

    def _of_site(self, site: str) -> Iterator[Fault]:
        answer = self.answers[site]
        if other_form := self._other_form(answer):
            yield Fault(site, "", other_form)
            return
        names = [name for name in self.common if site in self.spreads[name]]
        found = {
            name: fault_in(self.spreads[name][site], self._others(name, site)) for name in names
        }
        found |= self._swapped(site, names)
        confirmed = set(map(folded, answer.confirmed))
        for name in filter(found.get, found):
            note = ", which its owner has confirmed" if name in confirmed else ""
            yield Fault(site, self.title(name), found[name] + note, name in confirmed)
        for name, sites in self.spreads.items():
            if name in self.common and site not in sites:
                yield Fault(
                    site, self.title(name), "is absent, so its values count as missing", True
                )
            elif name not in self.common and site in sites:
                yield Fault(site, self.title(name), "is at few sites, so it is left out", True)

    def _other_form(self, answer: Answer) -> str:
        def form(own: Answer) -> str:
            shape = own.shape if own.kind == "arrays" else []  # images are scaled as they are read
            return f"{own.kind} of shape {tuple(shape)}" if shape else own.kind

        ((usual, count),) = Counter(map(form, self.answers.values())).most_common(1)
        is_odd = form(answer) != usual and 2 * count > len(self.answers)
        return f"it has {form(answer)}, where most sites have {usual}" if is_odd else ""

    def _others(self, name: str, site: str) -> list[Spread]:
        found = (own for other, own in self.spreads[name].items() if other != site)
        return [own for own in found if own.filled >= ENOUGH][:_MOST_COMPARED]

    def _swapped(self, site: str, names: Sequence[str]) -> dict[str, str]:
        """Pairs of columns of which each fits the other's place far better than its own."""
        here = {n: self.spreads[n][site] for n in names if self.spreads[n][site].filled >= ENOUGH}
        there = {n: others for n in here if len(others := self._others(n, site)) >= 2}

        def misfit(column: str, place: str) -> float:
            return min(here[column].distance(other) for other in there[place])

        found = {}
        for name, others in there.items():
            usual = median(
                a.distance(b) for a, b in zip(others, [*others[1:], others[0]], strict=True)
            )
            if name in found or _has_usual_codes(here[name], others):
                continue
            if (straight := misfit(name, name)) < max(_ODD, _TIMES_USUAL * usual):
                continue
            for other in (own for own in there if own != name):
                if misfit(other, name) < _BETTER * straight and (
                    misfit(name, other) < _BETTER * misfit(other, other)
                    or self._is_varied(other, site)
                ):
                    found[name] = f"looks swapped with {self.title(other)!r}"
                    found[other] = f"looks swapped with {self.title(name)!r}"
                    break
        return found

    def _is_varied(self, name: str, site: str) -> bool:
        """Whether the other sites have nothing in common in this column, as with age bands."""
        first, *others = self._others(name, site)
        return all(first.distance(own) > 1 - _ODD for own in others)


def _has_usual_codes(own: Spread, others: Sequence[Spread]) -> bool:
    """Sites differ widely in the shares of the same codes, so those say nothing of a swap."""
    known = {name for other in others for name in other.shares}
    return sum(share for name, share in own.shares.items() if name in known) > 1 - _ODD
