"""Which classes an update treats as which, read from its output layer.

Training adds each example's inputs to the row of its label, and takes them from the rows of the
classes that the model predicts. So row c is a sum over the classes k of `pulls[c, k]` times k's
mean inputs. Right labels make the diagonal positive. Examples of k that are labelled c make
`pulls[c, k]` positive and `pulls[k, k]` negative.
"""

from torch import Tensor

from strategies.rules.cone.view import View
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.root_data import ClassMeans

_BOOST = 2.5  # so that it shares a limit with the measure for two classes


def pulls(view: View, means: ClassMeans, row: int) -> Tensor:
    """The `(classes, classes)` matrix of the update in this row, in float64 on the CPU."""
    return (_output_rows(view, means)[row].double() @ means.duals).cpu()


def mislabelled_share(view: View, means: ClassMeans) -> Tensor:
    """From 0 to 1: how far each update pulls examples away from their own classes.

    Honest training on the few examples that a good model gets wrong does that too. So it counts
    only as far as the model is still ignorant.
    """
    diagonals = (_output_rows(view, means).double() * means.duals.T).sum(dim=2).cpu()
    away = ratio(-diagonals.sum(dim=1), diagonals.abs().sum(dim=1)).clamp(min=0)
    return (_BOOST * away * min(1, means.ignorance) ** 2).clamp(max=1)


def _output_rows(view: View, means: ClassMeans) -> Tensor:
    assert view.layout is not None
    return view.layout.views(view.updates)[means.layer]
