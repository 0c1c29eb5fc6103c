"""The view of updates that are masked, or drowned in noise: their part in the references' span."""

from dataclasses import replace

import torch
from torch import Tensor

from strategies.rules.base import Context
from strategies.rules.cone.view import View
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.numerics.geometry import pairwise_cosines
from strategies.rules.numerics.kernels import gram
from strategies.rules.root_data import References
from strategies.rules.updates import Masked

_NEGLIGIBLE = 1e-6  # of the largest eigenvalue; references can be parallel
_TIMES_ERROR = 10  # what the directions differ by less would show mostly the error
_SAME = 0.005


def as_masked(updates: Tensor, directions: Tensor) -> Masked:
    """Clear updates, reduced to what a private audit would show of them."""
    g, products = len(directions), gram(torch.cat([directions, updates])).cpu()
    return Masked(products.diagonal()[g:].sqrt(), directions, products[g:, :g])


def projected_view(
    references: References, updates: Masked, pretenders: Tensor, context: Context
) -> View:
    """Pretend devices are seen in the same way, so that they stay a fair measure."""
    count, directions, g = len(updates), updates.directions, len(references.updates)
    k, known = len(directions), [directions, *([pretenders] if len(pretenders) else [])]
    if not (are_asked := torch.equal(references.updates, directions[:g])):
        known.append(references.updates)
    among = gram(torch.cat(known) if len(known) > 1 else directions).cpu()
    between, pretended = among[:k, :k], slice(k, k + len(pretenders))
    products = torch.cat([updates.products, among[pretended, :k]])
    claimed = torch.cat([updates.claimed_lengths, among.diagonal()[pretended].sqrt()])
    most = claimed[:, None] * between.diagonal().sqrt()
    if updates.error:
        draws = torch.randn(len(pretenders), k, generator=context.generator)
        products[count:] += updates.error * most[count:] * draws
    mixtures = _coefficients(products, between, updates.error)
    identity = torch.eye(len(among)).double()
    every = torch.cat([identity[:g] if are_asked else identity[-g:], mixtures @ identity[:k]])
    inner = every @ among @ every.T
    inner.diagonal().clamp_(min=0)
    view = View.with_products(references, context.layout, directions, inner)
    copies = _are_copies(ratio(products, most)).double()
    view = replace(view, cosines=copies, mixtures=mixtures)
    lengths = claimed.max(view.lengths)
    if noisy := context.noisy_lengths():
        # The rest of an update is nearly all noise, of which little falls in the span.
        blur = lengths.clamp(max=noisy[1]) * (len(directions) / updates.shape[1]) ** 0.5
        blur[count:] = 0
        return replace(view, blur=blur)
    inside = ratio(view.lengths, lengths)
    share, mirrored = view.share * inside, view.mirrored * inside
    return replace(view, lengths=lengths, share=share, mirrored=mirrored)


def _are_copies(cosines: Tensor) -> Tensor:
    """Which updates have the same cosines with all directions, far more nearly than by chance."""
    distances = torch.cdist(cosines, cosines, compute_mode="donot_use_mm_for_euclid_dist")
    return distances <= _SAME * cosines.norm(dim=1)


def _coefficients(products: Tensor, between: Tensor, error: float) -> Tensor:
    """The mixtures of the directions that have these products with them, give or take `error`."""
    lengths, cosines = between.diagonal().sqrt(), pairwise_cosines(between)
    drowned = (_TIMES_ERROR * error) ** 2
    inverse = torch.linalg.pinv(cosines, atol=drowned, rtol=_NEGLIGIBLE, hermitian=True)
    return ratio(ratio(products, lengths) @ inverse, lengths)
