"""What a site reports of a model, and how the server combines that although one may lie."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Annotated, Any, Literal

from pydantic import Field

from floa_app.data.survey.counting import Counting
from floa_app.deploy.party import FIGURES, Record, Rows

ALONE = "alone"
"""Asks an auditor for the figures of a model from its root data alone."""
MODELS = ("shared", "adapted", "alone", "previous")
"""Those that a site measures beside the one that it uses."""

_REPORTED = (*FIGURES, "average-precision", "calibration-error")
_FEWEST_TESTED, _DIGITS = 10, 3

Figures = Annotated[dict[str, Annotated[float, Field(allow_inf_nan=False)]], Field(max_length=20)]


class Report(Record):
    """All that leaves a site about its test rows."""

    train_examples: Rows = 0
    test_examples: Rows = 0
    model: Literal["shared", "adapted", "alone"] = "shared"
    """The one that it uses, whose figures are `final`."""
    figures: dict[Literal["final", "shared", "adapted", "alone", "previous"], Figures] = Field(
        default={}
    )

    @classmethod
    def of(cls, site: Mapping[str, Any]) -> "Report":
        """From the site's own exact figures. Those of a few rows would tell their labels."""
        counts = {key: Counting().count(site[key]) for key in ("train-examples", "test-examples")}
        every = {"final": site} | {name: site[name] for name in MODELS if name in site}
        figures = {name: _rounded(own) for name, own in every.items()}
        is_enough = site["test-examples"] >= _FEWEST_TESTED
        return cls.model_validate(
            counts | {"model": site["model"], "figures": figures if is_enough else {}}
        )

    def as_site(self, name: str, device: int) -> dict[str, Any]:
        """Its entry in the summary's `sites`."""
        figures: dict[str, Any] = {model: _rounded(own) for model, own in self.figures.items()}
        counts = self.model_dump(by_alias=True, exclude={"figures"})
        return {"name": name, "device": device, **counts, **figures.pop("final", {}), **figures}


def combined(sites: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Each figure's median over the sites, of which a minority cannot leave the others' range.

    One that half of the sites or more lack is left out, or a liar could be alone to state it.
    """
    told = {name: [own[name] for own in sites if name in own] for name in _REPORTED}
    count = max(map(len, told.values()))
    return {name: median(own) for name, own in told.items() if 2 * len(own) > count}


def _rounded(figures: Mapping[str, Any]) -> dict[str, float]:
    known = {name: figures.get(name) for name in _REPORTED}
    return {k: round(v, _DIGITS) for k, v in known.items() if v is not None and math.isfinite(v)}
