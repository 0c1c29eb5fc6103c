"""How one column becomes a model's inputs or targets. It is saved with the model."""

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
    unit: str | None = None
    cycles: list[float] | None = None
    """Only dates have these. Each period, in days, adds the sine and the cosine of the phase."""
    date_order: str | None = None
    text: bool | None = None
    """As an input it is the text itself. As a target it is the text's length, which only sorts
    the examples of next-word training into groups."""

    @property
    def width(self) -> int:
        if self.categories is not None:
            return len(self.categories)
        return 1 + 2 * len(self.cycles or ())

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
        codes, found = pd.factorize(cells.categories(self.name, bool(self.as_written)))
        positions = {category: k for k, category in enumerate(self.categories or ())}
        return np.take([positions.get(category, -1) for category in found], codes)

    def encode(self, cells: Cells) -> np.ndarray:
        if self.categories is not None:
            return self.codes(cells)[:, None] == np.arange(len(self.categories))
        values = self.values(cells)
        phases = [2 * np.pi * (values / period % 1) for period in self.cycles or ()]
        waves = [wave(phase) for phase in phases for wave in (np.sin, np.cos)]
        inputs = np.array([(values - self.mean) / self.std, *waves]).T
        return np.where(np.isnan(inputs), 0, inputs)
