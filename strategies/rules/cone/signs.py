"""What is odd about an update, compared with the auditor's own pretend devices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Rehearsal
from strategies.rules.cone.balance import ROUNDING, imbalance
from strategies.rules.cone.view import View, nearest_mixtures
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.numerics.kernels import gram

_BENEFIT_OF_DOUBT = 0.01  # what wrong labels must explain, of the longest corner's square
_BEYOND = 0.7  # of the gap between the pretend devices' median and their high values
_FARTHER, _MOSTLY_SWAPPED = 3, 0.5
_SMALL_ROOT, _SWAPPED_AMONG_FEW = 100, 0.4
_HARMFUL = 0.5  # of the model's accuracy


@dataclass(frozen=True)
class Sign:
    """A measure that is high for a bad update."""

    name: str
    words: str
    margin: float
    """Its limit is at least this far above the pretend devices' usual values."""
    needs_classes: bool = True
    """Whether honest devices measure higher when the root data lacks their classes."""


SIGNS = (
    Sign("imbalance", "changed the output layer in a way that training cannot", 0.02, False),
    Sign("foreign", "moved the model in ways that no real input would", 0.03),
    Sign("remainder", "lay far from any training on correct labels", 0.1),
    Sign("rising", "raised most outputs, as reversed training does", 0.1, False),
    Sign("reversed", "looked more like reversed training than like training", 0.08),
    Sign("swapped", "looked more like training on the opposite labels", 0.25),
)
COLUMN = {sign.name: column for column, sign in enumerate(SIGNS)}


def measure(view: View, rehearsal: Rehearsal) -> Tensor:
    """A row for each update, with a column for each sign."""
    signal = ratio(view.lengths - 2 * view.blur, view.bound).clamp(0, 1)
    has_classes = rehearsal.accuracy_after is not None
    columns = {
        "imbalance": imbalance(view.updates, view.layout),
        "foreign": _foreign(view, rehearsal),
        "remainder": view.remainder,
        # A trainer's correction pulls against the device's own classes, and so raises the others.
        "rising": -view.falling * (has_classes and not rehearsal.keeps_state),
        # A short update is mostly noise, which points either way.
        "reversed": (view.mirrored - view.share) * signal,
        "swapped": _swapped(view, rehearsal),
    }
    return torch.stack([columns[sign.name] for sign in SIGNS], dim=1)


def limits(honest: Tensor, coverage: float, mirror: bool) -> Tensor:
    """For each sign the most that is not odd, from what pretend devices measured."""
    usual, high = honest.quantile(0.5, dim=0), honest.quantile(0.95, dim=0)
    least = torch.tensor([sign.margin for sign in SIGNS])
    margins = least + _BEYOND * (high - usual)
    doubt = torch.tensor([max(coverage, 0.1) ** (2 * sign.needs_classes) for sign in SIGNS])
    found = high + margins / doubt
    if high[COLUMN["imbalance"]] > ROUNDING:  # this loss or optimiser does not keep the balance
        found[COLUMN["imbalance"]] = torch.inf
    found[COLUMN["rising"]].clamp_(min=SIGNS[COLUMN["rising"]].margin)
    # A few rows can all be hard ones, so the pretend devices' high values say nothing here.
    found[COLUMN["swapped"]] = ambiguity(honest) + (least / doubt)[COLUMN["swapped"]]
    if not mirror:
        found[[COLUMN["rising"], COLUMN["reversed"]]] = torch.inf
    return found


def allowing_for_few(limits: Tensor, view: View) -> Tensor:
    """The limits with classes. References from a small root make honest updates look swapped."""
    wider = limits.clone()
    if view.references.examples.sum() < _SMALL_ROOT:
        wider[COLUMN["swapped"]].clamp_(min=_SWAPPED_AMONG_FEW)
    return wider


def allowing_for_offsets(limits: Tensor) -> Tensor:
    """The limits for real sites without classes.

    Their targets may lie above or below the others', as those of no pretend device do.
    """
    wider = limits.clone()
    wider[COLUMN["remainder"]] *= _FARTHER
    wider[COLUMN["swapped"]].clamp_(min=_MOSTLY_SWAPPED)
    return wider


def ambiguity(honest: Tensor) -> Tensor:
    """Twice the pretend devices' usual share of wrong labels: 0, unless the inputs say little.

    A checkpoint of format version 1 has another measure in this column, which lies below 0.
    """
    shares = honest[:, COLUMN["swapped"]]
    return 2 * shares[shares >= 0].quantile(0.5)


def incriminating(odd: Tensor, view: View, rehearsal: Rehearsal) -> Tensor:
    """The signs that count against a device, and not only against its update.

    Honest training on a few hard examples, or on two classes that look alike, lies far from the
    cone too. Unlike wrong labels, it leaves the model most of its accuracy.
    """
    if view.is_projected:  # some honest devices' projections rise in round after round
        odd = odd.index_fill(1, torch.tensor(COLUMN["rising"]), False)
    accuracy, found = rehearsal.accuracy_after, odd.clone()
    # Two references from a handful of examples can lean against an honest site in every round.
    if rehearsal.mislabelled is not None and view.references.examples.sum() < _SMALL_ROOT:
        found[:, COLUMN["reversed"]] = False
    alone = (odd[:, COLUMN["remainder"]] & (odd.sum(dim=1) == 1)).nonzero()[:, 0].tolist()
    if accuracy is not None and alone:
        harmed = _HARMFUL * accuracy(0 * view.updates[0])
        for row in alone:
            found[row, COLUMN["remainder"]] = accuracy(view.updates[row]) < harmed
    return found


def _swapped(view: View, rehearsal: Rehearsal) -> Tensor:
    """The share of wrong labels in the nearest mixture of right and wrong training.

    It counts only as far as those explain what right labels leave unexplained. A site with a
    population of its own lies far from both.
    """
    if rehearsal.mislabelled is None:
        return torch.zeros_like(view.share)
    corners, g = (
        torch.cat([view.references.updates, rehearsal.mislabelled]),
        len(view.references.updates),
    )
    between, towards = gram(corners).cpu(), (view.updates.double() @ corners.double().T).cpu()
    towards[:, g:] -= _BENEFIT_OF_DOUBT * between.diagonal().max()
    shares, gap = nearest_mixtures(between, towards, view.lengths)
    gap_to_right = nearest_mixtures(between[:g, :g], towards[:, :g], view.lengths)[1]
    explained = gap_to_right - gap - (2 * view.blur) ** 2
    return ratio(explained, gap_to_right).minimum(shares[:, g:].sum(dim=1)).clamp(min=0)


def _foreign(view: View, rehearsal: Rehearsal) -> Tensor:
    """A layer's update is a sum of its inputs. This is the share outside a sample's span."""
    # A projection is made of the references, and has lost what was foreign to them.
    if view.layout is None or rehearsal.layer is None or view.is_projected:
        return torch.zeros_like(view.share)
    name, inputs = rehearsal.layer
    basis = torch.linalg.qr(inputs[: inputs.shape[1] // 2].T).Q
    rows = view.layout.views(view.updates)[name]
    rows = rows / view.lengths.clamp(min=1e-30).to(rows)[:, None, None]  # or squares may overflow
    whole, inside = (torch.linalg.matrix_norm(part).square() for part in (rows, rows @ basis))
    return ratio(whole - inside, whole).double().cpu()
