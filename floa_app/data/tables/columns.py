"""How one column becomes a model's inputs or targets. It is saved with the model."""

from collections.abc import Sequence
from itertools import pairwise, repeat

import numpy as np
import pandas as pd
from pydantic import BaseModel

from floa_app.data.tables.cells import Cells


class Column(BaseModel):
    """One-hot if it has categories, and else (value − mean) / std with 0 for a missing value."""

    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    std: float = 1.0
    title: str | None = None
    """Its name as the training file spells it."""
    spellings: list[str] | None = None
    """The same for each category."""
    as_written: bool | None = None
    """Whether 1.1 and 1.10 are two categories."""
    pooled: bool | None = None
    """Whether training had rare categories too. They set no input, and are not listed."""
    unit: str | None = None
    cycles: list[float] | None = None
    """Only dates have these. Each period, in days, adds the sine and the cosine of the phase."""
    waves: list[int] | None = None
    """The positions of those sines and cosines that are inputs, if some never varied."""
    date_order: str | None = None
    text: bool | None = None
    """As an input it is the text itself. As a target it is the text's length, which only sorts
    the examples of next-word training into groups."""
    knots: list[float] | None = None
    """Between each two of these values, one more input rises from 0 to `height`."""
    height: float | None = None
    flags_missing: bool | None = None
    """Whether a last input is 1 for a missing value."""
    centres: list[float] | None = None
    """What is subtracted from each of its inputs. Those of a missing value stay 0."""
    shares: list[float] | None = None
    """For a label, roughly each class's share of the training rows."""

    @property
    def width(self) -> int:
        if self.categories is not None:
            return len(self.categories)
        return 1 + len(self.used_waves) + len(self.pieces) + bool(self.flags_missing)

    @property
    def used_waves(self) -> Sequence[int]:
        return range(2 * len(self.cycles or ())) if self.waves is None else self.waves

    @property
    def pieces(self) -> list[tuple[float, float]]:
        return list(pairwise(self.knots or ()))

    @property
    def shown_categories(self) -> list[str]:
        return self.spellings or self.categories or []

    def values(self, cells: Cells) -> np.ndarray:
        """Numbers, or a date's days since 1970."""
        if self.text:
            return np.asarray(self.texts(cells).str.len(), float)
        if self.cycles is not None:
            return cells.days(self.name, self.date_order)
        return cells.numbers(self.name, self.unit)

    def texts(self, cells: Cells) -> pd.Series:
        texts = cells.table.frame[self.name].astype(str).fillna("").str.strip()
        if (empty := (texts == "").to_numpy()).any():
            raise cells.fault(empty, self.name, "is an empty text; mend or remove the row")
        return texts

    def codes(self, cells: Cells) -> np.ndarray:
        """Each row's category, and -1 for one that training lacks."""
        found = cells.categories(self.name, bool(self.as_written)).tolist()
        positions = {category: k for k, category in enumerate(self.categories or ())}
        return np.fromiter(map(positions.get, found, repeat(-1)), int, len(found))

    def all_waves(self, days: np.ndarray) -> list[np.ndarray]:
        phases = [2 * np.pi * (days / period % 1) for period in self.cycles or ()]
        return [wave(phase) for phase in phases for wave in (np.sin, np.cos)]

    def encode(self, cells: Cells) -> np.ndarray:
        if self.categories is not None:
            inputs = self.codes(cells)[:, None] == np.arange(len(self.categories))
        else:
            inputs = self.uncentred(self.values(cells))
        inputs = inputs - np.array(self.centres, np.float32) if self.centres else inputs
        return np.where(np.isnan(inputs), 0, inputs)

    def uncentred(self, values: np.ndarray) -> np.ndarray:
        """The inputs for these numbers, with NaN where one is missing."""
        waves = [wave for k, wave in enumerate(self.all_waves(values)) if k in self.used_waves]
        height = self.height or 1.0
        pieces = [height * ((values - low) / (high - low)).clip(0, 1) for low, high in self.pieces]
        flags = [np.isnan(values)] if self.flags_missing else []
        return np.array([(values - self.mean) / self.std, *waves, *pieces, *flags]).T
