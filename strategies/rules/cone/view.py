"""A round's updates, seen from the cone of the references."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from strategies.rules.base import require
from strategies.rules.layout import Layout
from strategies.rules.numerics.arithmetic import column_blocks, dots, median, ratio
from strategies.rules.numerics.geometry import close_products, pairwise_cosines
from strategies.rules.numerics.kernels import gram
from strategies.rules.root_data import References

_ENOUGH_EXAMPLES = 5  # for a class to count as covered by the root data
_SHARE_OF_STAND_INS = 0.4
_COPY = 0.99  # the cosine above which two updates are one vote
_ALIKE = 0.3  # the cosine of two remainders from which on they begin to share a vote
_SLIGHT = 0.1  # of an update: a remainder so short has no direction
_FEW_WEIGHTS = 100  # with fewer, remainders point the same way by chance
_RIDGE = 1e-6  # references can be parallel, or zero
_SMOOTHING = 0.01
_LONG = 1e3
_MANY = 256  # from here on, all pairs would cost more than the rest of the audit


@dataclass(frozen=True)
class View:
    """Each measure has a value for each update, in float64 on the CPU."""

    references: References
    rows: Tensor
    """The updates; or, if only projections are known, the `(k, d)` directions."""
    layout: Layout | None
    lengths: Tensor
    cosines: Tensor
    """Between the updates. Those too low for copies may be 0. If projected, 1 marks a copy."""
    share: Tensor
    """The length of its projection on the cone, over its own."""
    mirrored: Tensor
    """The same for its negative."""
    bound: Tensor
    """How long training on one class is."""
    nearest: Tensor
    """How long the reference is that points most nearly its way."""
    products: Tensor
    """The inner products of the references, and then of the updates, with the references."""
    blur: Tensor | float = 0.0
    """How much of its length may be the noise of differential privacy."""
    mixtures: Tensor | None = None
    """Each projection as a mixture of the directions. Spelt out, they could fill the memory."""

    @classmethod
    def of(cls, references: References, layout: Layout | None, rows: Tensor) -> "View":
        """Measure the rows that follow the references' own updates in `rows`."""
        g = len(references.updates)
        products = (gram(rows) if len(rows) < _MANY else close_products(rows, g, _COPY)).cpu()
        return cls.with_products(references, layout, rows[g:], products)

    @classmethod
    def with_products(
        cls, references: References, layout: Layout | None, rows: Tensor, products: Tensor
    ) -> "View":
        """From the inner products among the references, followed by the updates."""
        g = len(references.updates)
        require(bool(products.isfinite().all()), "training on the root data gave NaN or infinity")
        lengths, cosines = products.diagonal().sqrt(), pairwise_cosines(products)
        share, mirrored = (cone_shares(cosines[:g, :g], way * cosines[g:, :g]) for way in (1, -1))
        bound = _bound(lengths[:g], references.known)
        nearest = lengths[cosines[g:, :g].argmax(dim=1)]
        own = lengths[g:], cosines[g:, g:], share, mirrored
        return cls(references, rows, layout, *own, bound, nearest, products[:, :g])

    @property
    def is_projected(self) -> bool:
        """Whether only the updates' parts in the span of the directions are known."""
        return self.mixtures is not None

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.rows.shape[1]

    def mapped(self, linear: Callable[[Tensor], Tensor], count: int | None = None) -> Tensor:
        """What a linear map of rows gives for the updates, or for the first `count` of them."""
        if self.mixtures is None:
            return linear(self.rows[:count])
        found = linear(self.rows)
        return torch.tensordot(self.mixtures[:count].to(found), found, dims=1)

    @cached_property
    def coverage(self) -> float:
        """The share of the references that have enough root examples. Fewer count in part."""
        return float((self.references.examples / _ENOUGH_EXAMPLES).clamp(max=1).mean())

    @cached_property
    def falling(self) -> Tensor:
        """The share of the output layer's values that fall, less the share that rise.

        Training lowers the outputs of every class that a device lacks, whatever the root holds.
        """
        size = sum(self.layout.sizes[-2:]) if self.layout else self.size
        layer = replace(self, rows=self.rows[:, -size:])
        blocks = (layer.mapped(itemgetter((..., own))) for own in column_blocks(layer.rows))
        sums = (own.sign().sum(dim=1).double() for own in blocks)
        return -(sum(sums, self.rows.new_zeros((), dtype=torch.float64)) / size).cpu()

    @cached_property
    def lead(self) -> Tensor:
        """Above 0 for training, and below for its reverse."""
        return self.coverage * (self.share - self.mirrored) + (1 - self.coverage) * self.falling

    @cached_property
    def remainder(self) -> Tensor:
        """Its distance from the cone, over `bound` or `nearest`.

        A class that the model has not learnt makes long updates. By `bound` alone its devices
        would be refused, and so it would never be learnt.
        """
        distance = self.lengths * (1 - self.share.square()).sqrt()
        return ratio((distance - self.blur).clamp(min=0), self.nearest.max(self.bound))

    @property
    def body(self) -> int:
        """How many weights come before the output layer."""
        return self.layout.layers[-1].start if self.layout else 0

    @cached_property
    def reaches(self) -> Tensor:
        """For each update and part of the model, `share` and `mirrored`: `(n, parts, 2)`.

        The parts are the whole model, and its body if it has one.
        """
        found, g = [torch.stack([self.share, self.mirrored], dim=1)], self.products.shape[1]
        for products in self._products_by_part[1:]:
            between, lengths = products[:g], products.diagonal().clamp(min=0).sqrt()
            towards = ratio(products[g:], self.lengths[:, None] * lengths).clamp(-1, 1)
            both = cone_shares(pairwise_cosines(between), torch.cat([towards, -towards]))
            found.append(both.view(2, -1).T)
        return torch.stack(found, dim=1)

    @cached_property
    def agreement(self) -> Tensor:
        """For each part, how much the references have in common: their squared cosine with it.

        With little in common, the cone and its mirror image are nearly the same.
        """
        found, g = [], self.products.shape[1]
        for products in self._products_by_part:
            cosines = pairwise_cosines(products[:g])
            mixture = torch.linalg.solve(cosines + _SMOOTHING * torch.eye(g), cosines.new_ones(g))
            with_each = cosines @ mixture
            found.append(ratio(with_each.mean().square(), mixture @ with_each))
        return torch.stack(found)

    @cached_property
    def _products_by_part(self) -> list[Tensor]:
        if not self.body:
            return [self.products]
        bodies, heads = self.references.updates.tensor_split([self.body], dim=1)
        with_heads = self.mapped(lambda rows: dots(rows[:, self.body :], heads.T))
        towards = self.products[len(bodies) :] - with_heads.cpu()
        return [self.products, torch.cat([gram(bodies).cpu(), towards])]

    def copies(self, kept: Tensor) -> Tensor:
        """For each of the `kept` rows, how many of them are nearly the same."""
        return (self.cosines[kept][:, kept] > _COPY).sum(dim=1).clamp(min=1)

    def accomplices(self, kept: Tensor) -> Tensor:
        """The same as `copies`, but rows also count in part if their remainders point the same way.

        Honest devices' remainders mostly cancel in the mean. A common payload does not, however
        well each device hides it behind its own training.
        """
        g = self.products.shape[1]
        are_cosines_rough = self.is_projected or g + len(self.lengths) >= _MANY
        if are_cosines_rough or self.size < _FEW_WEIGHTS:
            return self.copies(kept)
        cosines, lengths = self.cosines[kept][:, kept], self.lengths[kept]
        towards = ratio(self.products[g:][kept], lengths[:, None])
        outside = cosines - towards @ torch.linalg.pinv(self.products[:g], rtol=1e-8) @ towards.T
        norms = (outside.diagonal().clamp(min=0) + _SLIGHT**2).sqrt()
        alike = (outside / norms / norms[:, None] - _ALIKE) / (1 - _ALIKE)
        return alike.clamp(0, 1).maximum(cosines > _COPY).sum(dim=1).clamp(min=1)


def cone_shares(between: Tensor, towards: Tensor) -> Tensor:
    """For each unit vector, the length of its projection on the cone: 1 inside, 0 facing away.

    `between` holds the cosines among g references, and `towards` the `(n, g)` cosines with them.
    """
    mixtures, lower = _least_squares(between.numpy(), towards.numpy())
    return torch.from_numpy(np.linalg.norm(mixtures @ lower, axis=1)).clamp(max=1)


def nearest_mixtures(between: Tensor, towards: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each vector, the nearest weighted mean of g corners: its weights and squared distance.

    `between` holds the products among the corners, and `towards` the `(n, g)` products with them.
    """
    scale = between.diagonal().max().clamp(min=1e-300)
    # One more dimension, in which every corner and every vector is long, makes the sum 1.
    among, with_them = ((own / scale + _LONG).numpy() for own in (between, towards))
    shares = torch.from_numpy(_least_squares(among, with_them)[0])
    return shares, lengths.square() + ((shares @ between - 2 * towards) * shares).sum(dim=1)


def _least_squares(between: np.ndarray, towards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each vector's nearest non-negative mixture, from products alone, and the factor L."""
    from scipy.optimize import nnls

    # With between = L·Lᵀ, the columns of Lᵀ are the references in g dimensions.
    lower = np.linalg.cholesky(between + _RIDGE * np.eye(len(between)))
    targets = np.linalg.solve(lower, towards.T).T
    mixtures = [nnls(lower.T, target, maxiter=100 * len(lower))[0] for target in targets]
    return np.stack(mixtures), lower


def _bound(lengths: Tensor, known: Tensor) -> Tensor:
    """The references' median norm, and no less than a share of the stand-ins'.

    A few classes that are learnt well make short references. Alone they would clip the updates
    of all other classes, which are then learnt still worse.
    """
    bound = median(lengths[known])
    return bound if known.all() else bound.max(_SHARE_OF_STAND_INS * median(lengths[~known]))
