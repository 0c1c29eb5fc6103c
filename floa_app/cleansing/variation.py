"""New inputs from a few clean ones.

Teacher and student both see a *varied* input, so a flip that changes its class does no harm. The
student alone sees it *soiled*, and so learns to ignore whatever looks like a trigger.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from floa_app.training.network import seeded

_TURN, _ZOOM, _MOVE = 0.15, 0.1, 0.12  # radians, and shares of half the image's side
_CONTRAST, _MIXED = 0.25, 0.5
_GRAINS = (1, 2, 4)  # pixels
_NOISE, _BOX, _SHIFT = 0.5, 0.2, 0.6  # the most, in deviations, sides and differences
_NOISY, _BOXED = 0.25, 0.6  # of the images
_BOXES = 3  # for each channel of up to three, since colours come in more kinds
_AXES, _ALONG_AXES = slice(3, 100), 1.2  # the first few carry the class; the most, in deviations
_SAMPLE = 3000
_SWAPPED, _SOILED = 0.3, 0.1  # of a row's columns


class Variation:
    """For tokens, which stay as they are."""

    def varied(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        """A batch of new inputs."""
        return inputs

    def soiled(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        """The batch with changes that should not alter an answer."""
        return inputs


@dataclass(frozen=True)
class Vectors(Variation):
    """Mixtures of two inputs, such as a pretrained model's features.

    Attributes:
        share: Of the inputs that are varied. Many examples need little of it.
    """

    share: float

    def varied(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        # Mixtures lie near the borders between classes, whose tilt betrays a trigger.
        return inputs.lerp(inputs.roll(1, 0), _MIXED * _amounts(inputs, draws, self.share**2))

    def soiled(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        """Shifted along the directions in which inputs differ, where no noise would reach."""
        difference = inputs.roll(2, 0) - inputs.roll(3, 0)
        return inputs + _SHIFT * _amounts(inputs, draws, 1) * difference


@dataclass(frozen=True)
class Rows(Variation):
    """A table's rows, with some columns from another row. `widths` has each column's inputs."""

    share: float
    widths: Sequence[int]

    def varied(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        return self._swapped(inputs, 2 * _SWAPPED * _amounts(inputs, draws, self.share), draws)

    def soiled(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        """So that no lone value decides. Rows that are varied bear less of it."""
        return self._swapped(inputs, _SOILED * (1 - self.share / 2), draws)

    def _swapped(self, inputs: Tensor, chance: Tensor | float, draws: torch.Generator) -> Tensor:
        drawn = torch.rand(len(inputs), len(self.widths), generator=draws).to(inputs.device)
        widths = torch.tensor(self.widths, device=inputs.device)
        is_taken = (drawn < chance).repeat_interleave(widths, dim=1)
        return torch.where(is_taken, inputs.roll(1, 0), inputs)


@dataclass(frozen=True)
class Images(Vectors):
    """Moved, mirrored and mixed; soiled with shifts, noise of several grains, and boxes.

    Attributes:
        axes: To shift along, from `axes_of`. Without them it shifts as `Vectors` do.
    """

    axes: Tensor | None = None

    def varied(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        turn, zoom, *moves, contrast = (
            2 * torch.rand(5, len(inputs), generator=draws).to(inputs) - 1
        )
        mirror = torch.randint(2, (len(inputs),), generator=draws).to(inputs) * 2 - 1
        cosine, sine = (own(_TURN * turn) * (1 + _ZOOM * zoom) for own in (torch.cos, torch.sin))
        rows = [mirror * cosine, -sine, _MOVE * moves[0], mirror * sine, cosine, _MOVE * moves[1]]
        maps = torch.stack(rows, dim=1).view(-1, 2, 3)
        grid = functional.affine_grid(maps, list(inputs.shape), align_corners=False)
        moved = functional.grid_sample(inputs, grid, padding_mode="border", align_corners=False)
        darkest = inputs.amin(dim=(0, 2, 3), keepdim=True)
        moved = darkest + (moved - darkest) * (1 + _CONTRAST * contrast.view(-1, 1, 1, 1))
        moved = moved.clamp(max=inputs.amax())  # brighter than any image, it could be a trigger
        return super().varied(
            torch.where(_amounts(inputs, draws, self.share) > 0, moved, inputs), draws
        )

    def soiled(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        found = _noisy(self._shifted(inputs, draws), _NOISE * inputs.std(), draws)
        return _boxed(found, *inputs.aminmax(), draws)

    def _shifted(self, inputs: Tensor, draws: torch.Generator) -> Tensor:
        if self.axes is None:
            return super().soiled(inputs, draws)
        shifts = torch.randn(len(inputs), len(self.axes), generator=draws).to(inputs) @ self.axes
        return inputs + _ALONG_AXES * _amounts(inputs, draws, 1) * shifts.view(inputs.shape)


def axes_of(images: Tensor) -> Tensor:
    """Directions in which the images vary most, each a standard deviation long.

    A shift can go further along these than along a difference of two images before the class is
    lost, since the very first are left out.
    """
    sample = images[:: -(-len(images) // _SAMPLE)].flatten(1)
    with seeded(0, images.device):
        _, sizes, axes = torch.pca_lowrank(sample.float(), min(_AXES.stop, *sample.shape))
    return (sizes[:, None] * axes.T / len(sample) ** 0.5)[_AXES].to(images)


def _noisy(images: Tensor, most: Tensor, draws: torch.Generator) -> Tensor:
    _, channels, height, width = images.shape
    for grain in _GRAINS:
        amounts = _amounts(images, draws, _NOISY)
        rows = amounts.flatten().nonzero().flatten()
        shape = len(rows), channels, -(-height // grain), -(-width // grain)
        noise = torch.randn(shape, generator=draws).to(images)
        noise = noise.repeat_interleave(grain, dim=2).repeat_interleave(grain, dim=3)
        images = images.index_add(0, rows, most * amounts[rows] * noise[..., :height, :width])
    return images


def _boxed(images: Tensor, darkest: Tensor, brightest: Tensor, draws: torch.Generator) -> Tensor:
    """With boxes in black, white or full colours, which stand out as a patch would.

    Photographs have bright corners of their own, on which the teacher's backdoor partly fires. It
    takes many boxes to outweigh those.
    """
    count, channels, height, width = images.shape
    is_boxed = _amounts(images, draws, _BOXED) > 0
    for _ in range(_BOXES * min(channels, 3)):
        is_lit = torch.rand(count, channels, 1, 1, generator=draws) < 0.5
        is_grey = torch.rand(count, 1, 1, 1, generator=draws) < 0.5
        is_lit = torch.where(is_grey, is_lit[:, :1], is_lit).to(images.device)
        is_covered = _span(count, height, draws)[..., None] & _span(count, width, draws)[:, None]
        is_covered = is_covered[:, None].to(images.device) & is_boxed
        images = torch.where(is_covered, torch.where(is_lit, brightest, darkest), images)
    return images


def _amounts(inputs: Tensor, draws: torch.Generator, share: float) -> Tensor:
    """For each input a factor: up to 1 for that share of them, and 0 for the others."""
    drawn = torch.rand(len(inputs), *[1] * (inputs.ndim - 1), generator=draws).to(inputs)
    return (1 - drawn / share).clamp(min=0) if share else 0 * drawn


def _span(count: int, side: int, draws: torch.Generator) -> Tensor:
    """For each image a run of pixels, pushed in at the edge, where triggers often lie."""
    middle, length = torch.rand(2, count, 1, generator=draws) * side
    half = _BOX * length / 2 + 0.5
    return (torch.arange(side) + 0.5 - middle.clamp(half, side - half)).abs() < half
