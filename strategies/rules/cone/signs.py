"""What is odd about an update, compared with the auditor's own pretend devices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.cone.balance import ROUNDING, imbalance
from strategies.rules.cone.view import View, nearest_mixtures
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.numerics.kernels import gram
from strategies.rules.root_data import Rehearsal

MOST_RISING = 0.3
"""As far as the outputs of a site with all classes rise or fall by chance."""

_BENEFIT_OF_DOUBT = 0.01  # what wrong labels must explain, of the longest corner's square
_TOO_LONG = 10
_OPPOSED = 0.3
_FEW_ROWS, _AMONG_FEW, _AMONG_FEW_MASKED = 50, 0.5, 0.35
_BEYOND = 0.7  # of the gap between the pretend devices' median and their high values


@dataclass(frozen=True)
class Sign:
    """A measure that is high for a bad update."""

    name: str
    words: str
    margin: float
    """Its limit is at least this far above the pretend devices' usual values."""
    needs_classes: bool = True
    """Whether honest devices measure higher when the root data lacks their classes."""
    without_classes: float | None = None
    """Its margin in a regression, where an honest site's targets can oppose the others'."""


SIGNS = (
    Sign("imbalance", "changed the output layer in a way that training cannot", 0.02, False),
    Sign("foreign", "moved the model in ways that no real input would", 0.03),
    Sign("remainder", "lay far from any training on correct labels", 0.1),
    Sign("rising", "raised most outputs, as reversed training does", 0.1, False),
    Sign("swapped", "looked more like training on wrong labels", 0.25, without_classes=0.5),
    Sign("harm", "pushed the model against what other data teaches", 0.25, without_classes=0.8),
)
COLUMN = {sign.name: column for column, sign in enumerate(SIGNS)}


def measure(view: View, rehearsal: Rehearsal, harm: Tensor) -> Tensor:
    """A row for each update, with a column for each sign. Pretend devices do no `harm`."""
    columns = {
        "imbalance": imbalance(view),
        "foreign": _foreign(view, rehearsal),
        "remainder": view.remainder,
        # A trainer's correction pulls against the device's own classes, and so raises the others.
        "rising": -view.falling * (rehearsal.has_classes and not rehearsal.keeps_state),
        "swapped": _swapped(view, rehearsal),
        "harm": torch.cat([harm, harm.new_zeros(len(view.share) - len(harm))]),
    }
    return torch.stack([columns[sign.name] for sign in SIGNS], dim=1)


def limits(honest: Tensor, view: View, rehearsal: Rehearsal, rows: Tensor) -> Tensor:
    """For each device and sign the most that is not odd, from what pretend devices measured.

    `rows` has each device's number of examples, or 0 if that is unknown.
    """
    usual, high = honest.quantile(0.5, dim=0), honest.quantile(0.95, dim=0)
    least = [s.margin if rehearsal.has_classes else s.without_classes or s.margin for s in SIGNS]
    margins = torch.tensor(least).repeat(len(rows), 1)
    # A few rows can all be hard ones. With two classes, or masked, they look like wrong ones.
    if rehearsal.mislabelled is not None or view.is_projected:
        among_few = _AMONG_FEW_MASKED if rehearsal.mislabelled is None else _AMONG_FEW
        for name in ("swapped", "harm"):
            margins[:, COLUMN[name]].clamp_(min=among_few * (rows < _FEW_ROWS))
    else:
        margins[rows < _FEW_ROWS, COLUMN["swapped"]] = torch.inf
    # For the same reason, the pretend devices' high values say nothing about Swapped.
    high[COLUMN["swapped"]] = usual[COLUMN["swapped"]] = 2 * usual[COLUMN["swapped"]]
    doubt = torch.tensor([max(view.coverage, 0.1) ** (2 * sign.needs_classes) for sign in SIGNS])
    found = high + (margins + _BEYOND * (high - usual)) / doubt
    if high[COLUMN["imbalance"]] > ROUNDING:  # this loss or optimiser does not keep the balance
        found[:, COLUMN["imbalance"]] = torch.inf
    found[:, COLUMN["rising"]].clamp_(min=MOST_RISING)
    return found


def wrong(view: View, rehearsal: Rehearsal, opposed: Tensor, longest: Tensor) -> Tensor:
    """Which updates no population of a site's own explains.

    They are ten times the `longest` that references have been in any round, or the root data has
    `opposed` their device of late. The latter is asked only where Swapped cannot tell.
    """
    is_asked = rehearsal.has_classes and rehearsal.mislabelled is None
    return (view.lengths[: len(opposed)] > _TOO_LONG * longest) | ((opposed > _OPPOSED) & is_asked)


def incriminating(limits: Tensor, is_wrong: Tensor, view: View, by_size: bool) -> Tensor:
    """The limits above which a sign counts against a device, and not only against its update.

    Honest training on a few hard examples, or on a population of its own, lies far from the cone
    too. So that counts only for an update that `is_wrong` as well.
    """
    raised = limits.clone()
    raised[~is_wrong, COLUMN["remainder"]] = torch.inf
    if by_size:  # a real site has inputs that the root data lacks, so go halfway to noise
        foreign = raised[:, COLUMN["foreign"]]
        foreign.clamp_(min=(1 + foreign) / 2)
    if view.is_projected:  # some honest devices' projections rise in round after round
        raised[:, COLUMN["rising"]] = torch.inf
    return raised


def _swapped(view: View, rehearsal: Rehearsal) -> Tensor:
    """The share of wrong labels in the nearest mixture of right and wrong training.

    It counts only as far as those explain what right labels leave unexplained. A site with a
    population of its own lies far from both.
    """
    if rehearsal.mislabelled is None:
        return torch.zeros_like(view.share)
    right = view.references.updates
    if isinstance(view.blur, Tensor):  # with noise, fewer rows than a batch make a shorter update
        right = torch.cat([right, torch.zeros_like(right[:1])])
    corners, g = torch.cat([right, rehearsal.mislabelled]), len(right)
    between = gram(corners).cpu()
    towards = view.mapped(lambda rows: rows.double() @ corners.double().T).cpu()
    towards[:, g:] -= _BENEFIT_OF_DOUBT * between.diagonal().max()
    shares, gap = nearest_mixtures(between, towards, view.lengths)
    gap_to_right = nearest_mixtures(between[:g, :g], towards[:, :g], view.lengths)[1]
    explained = gap_to_right - gap - (2 * view.blur) ** 2
    return ratio(explained, gap_to_right).minimum(shares[:, g:].sum(dim=1)).clamp(min=0)


def _foreign(view: View, rehearsal: Rehearsal) -> Tensor:
    """A layer's update is a sum of its inputs. This is the share outside a sample's span.

    It is 1 for noise.
    """
    # A projection is made of the references, and has lost what was foreign to them.
    if view.layout is None or rehearsal.layer is None or view.is_projected:
        return torch.zeros_like(view.share)
    name, inputs = rehearsal.layer
    basis = torch.linalg.qr(inputs[: inputs.shape[1] // 2].T).Q
    rows = view.layout.views(view.rows)[name]
    rows = rows / view.lengths.clamp(min=1e-30).to(rows)[:, None, None]  # or squares may overflow
    whole, inside = (torch.linalg.matrix_norm(part).square() for part in (rows, rows @ basis))
    return (ratio(whole - inside, whole) / (1 - basis.shape[1] / len(basis))).double().cpu()
