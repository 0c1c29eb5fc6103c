"""The view of updates that are masked, or drowned in noise: their part in the references' span."""

from dataclasses import replace

import torch
from torch import Tensor

from strategies.rules.cone.view import View
from strategies.rules.layout import Layout
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.numerics.geometry import pairwise_cosines
from strategies.rules.numerics.kernels import gram
from strategies.rules.root_data import References
from strategies.rules.updates import Masked

_NEGLIGIBLE = 1e-6  # of the largest eigenvalue; references can be parallel


def as_masked(updates: Tensor, directions: Tensor) -> Masked:
    """Clear updates, reduced to what a private audit would show of them."""
    g, products = len(directions), gram(torch.cat([directions, updates])).cpu()
    return Masked(products.diagonal()[g:].sqrt(), directions, products[g:, :g], updates)


def projected_view(
    references: References,
    layout: Layout | None,
    updates: Masked,
    pretenders: Tensor,
    noisy: tuple[float, float] | None,
) -> View:
    """Pretend devices are seen in the same way, so that they stay a fair measure.

    `noisy` has the least and the most length of an honest update, if devices add noise.
    """
    count, directions = len(updates), updates.directions
    pretended = as_masked(pretenders, directions)
    products = torch.cat([updates.products, pretended.products])
    g = len(references.updates)
    rows = directions.new_empty(g + len(products), directions.shape[1])
    rows[:g] = references.updates
    torch.matmul(_coefficients(products, directions), directions, out=rows[g:])
    view = View.of(references, layout, rows)
    cosines = view.cosines.clone()
    cosines[:count, :count] = pairwise_cosines(gram(updates.sketches.float()).cpu())
    view = replace(view, cosines=cosines, is_projected=True)
    lengths = torch.cat([updates.claimed_lengths, pretended.claimed_lengths]).max(view.lengths)
    if noisy:
        # The rest of an update is nearly all noise, of which little falls in the span.
        blur = lengths.clamp(max=noisy[1]) * (len(directions) / updates.shape[1]) ** 0.5
        blur[count:] = 0
        return replace(view, blur=blur)
    inside = ratio(view.lengths, lengths)
    share, mirrored = view.share * inside, view.mirrored * inside
    return replace(view, lengths=lengths, share=share, mirrored=mirrored)


def _coefficients(products: Tensor, directions: Tensor) -> Tensor:
    """The mixtures of the directions that have these products with them."""
    between = gram(directions).cpu()
    lengths = between.diagonal().sqrt()
    inverse = torch.linalg.pinv(pairwise_cosines(between), rtol=_NEGLIGIBLE, hermitian=True)
    return ratio(ratio(products, lengths) @ inverse, lengths).to(directions)
