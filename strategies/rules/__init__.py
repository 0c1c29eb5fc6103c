"""The mathematics of each defence, on an `(n, d)` tensor of updates. Needs no flwr.

>>> import torch
>>> build("trimmed-mean", f=1)(torch.tensor([[1.0], [2.0], [4.0], [100.0]])).step
tensor([3.])
"""

import difflib
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from strategies.rules import (
    alignins,
    boba,
    bulyan,
    clipping,
    cone,
    coordinatewise,
    deepsa,
    deepsight,
    dnc,
    fedavg,
    fine_tuning,
    fl_auditor,
    flame,
    fldetector,
    flgym,
    floa,
    fltrust,
    foolsgold,
    geometric_median,
    krum,
    lasa,
    mars,
    pearson,
    root_only,
    secprobe,
    signguard,
    smartfl,
    steps,
    subsets,
    zeno,
)
from strategies.rules.base import CannotAggregateError, Context, Outcome, Rule, Verdict
from strategies.rules.composition import FollowingCount, chain, options_of
from strategies.rules.layout import Layout
from strategies.rules.root_data import References, RootData

__all__ = [
    "CannotAggregateError",
    "Context",
    "Layout",
    "Outcome",
    "References",
    "RootData",
    "Rule",
    "Verdict",
    "build",
]

Entry = TypeVar("Entry")
_FIRST_COUNT = 100  # any that every rule can take; each round sets its own

RULES: dict[str, type[Rule]] = {
    "fl-oa": floa.FLOA,
    "fl-oa-cone": cone.ConeAudit,
    "deepsa": deepsa.DeepSA,
    "fedavg": fedavg.FedAvg,
    "oracle": fedavg.Oracle,
    "fltrust": fltrust.FLTrust,
    "zeno": zeno.Zeno,
    "boba": boba.BOBA,
    "smartfl": smartfl.SmartFL,
    "root-only": root_only.RootOnly,
    "median": coordinatewise.Median,
    "trimmed-mean": coordinatewise.TrimmedMean,
    "meamed": coordinatewise.MeaMed,
    "geometric-median": geometric_median.GeometricMedian,
    "krum": krum.Krum,
    "multi-krum": krum.MultiKrum,
    "bulyan": bulyan.Bulyan,
    "mda": subsets.MDA,
    "smea": subsets.SMEA,
    "monna": subsets.MoNNA,
    "caf": subsets.CAF,
    "centered-clipping": clipping.CenteredClipping,
    "norm-clipping": clipping.NormClipping,
    "dnc": dnc.DnC,
    "signguard": signguard.SignGuard,
    "foolsgold": foolsgold.FoolsGold,
    "flame": flame.FLAME,
    "fldetector": fldetector.FLDetector,
    "lasa": lasa.LASA,
    "alignins": alignins.AlignIns,
    "secprobe": secprobe.SecProbe,
    "pearson": pearson.Pearson,
    "fl-auditor": fl_auditor.FLAuditor,
    "flgym": flgym.FLgym,
    "deepsight": deepsight.DeepSight,
    "mars": mars.MARS,
    "clipped-fine-tuning": fine_tuning.ClippedFineTuning,
}

STEPS: dict[str, type[steps.Step]] = {
    "nnm": steps.NearestNeighbourMixing,
    "bucketing": steps.Bucketing,
    "arc": steps.AdaptiveRobustClipping,
}


def build(name: str, f: int | None = None, **options: Any) -> Rule:
    """The rule of that name, after any steps, as in "arc+nnm+median".

    `f`, the number of attackers assumed, is ignored by rules that need none. Each of the
    `options` goes to the parts that have a parameter of that name.

    >>> import torch
    >>> build("arc+median", f=1)(torch.tensor([[1.0], [2.0], [100.0]])).step
    tensor([2.])
    """
    *before, last = name.split("+")
    factory = chain(
        [_look_up("step", step, STEPS) for step in before], _look_up("rule", last, RULES)
    )
    if f is not None and "f" in inspect.signature(factory).parameters:
        options["f"] = f
    return factory(**options)


def for_an_app(rule: str | Rule) -> Rule:
    """The rule as it is given. One that is only named gets its default options.

    If it takes f, that is the largest minority that it can bear in each round. At f = 0,
    `trimmed-mean` and `multi-krum` would be a plain mean.
    """
    if not isinstance(rule, str):
        return rule
    make = partial(build, rule)
    if options_of(make(f=1)) == options_of(plain := make(f=0)):  # it takes no f
        return plain
    return FollowingCount(make, lambda count: (count - 1) // 2, _FIRST_COUNT)


def _look_up(kind: str, name: str, table: Mapping[str, Entry]) -> Entry:
    if name not in table:
        nearest = difflib.get_close_matches(name, table, n=1, cutoff=0)[0]
        raise ValueError(f"unknown {kind} {name!r}; did you mean {nearest!r}?")
    return table[name]
