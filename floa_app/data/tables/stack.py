"""The rows of several files, one below the other. Each file keeps its own way of writing."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from floa_app.data.names import names_in
from floa_app.data.tables.blocks import Census
from floa_app.data.tables.cells import Cells
from floa_app.support.errors import unknown


@dataclass
class Stack:
    parts: Sequence[Cells]
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @cached_property
    def columns(self) -> list[str]:
        return list(self.parts[0].table.frame.columns)

    def columns_in(self, setting: str) -> list[str]:
        """Those that a setting names."""
        names = names_in(setting, known := set(self.columns))
        if strangers := [name for name in names if name not in known]:
            raise unknown("column", strangers[0], known)
        return names

    def joined(self, read: Callable[[Cells], np.ndarray]) -> np.ndarray:
        first, *others = map(read, self.parts)
        return np.concatenate([first, *others]) if others else first

    def census(self, name: str) -> Census:
        first, *others = (part.census(name) for part in self.parts)
        return sum(others, first)

    def categories(self, name: str, as_written: bool = False) -> np.ndarray:
        return self.joined(lambda part: part.categories(name, as_written))

    def values(self, name: str) -> np.ndarray:
        """NaN for all that is no number."""
        return self.joined(lambda part: part.values(name))

    def title(self, name: str) -> str:
        return next(filter(None, (part.table.titles.get(name) for part in self.parts)), name)

    def spellings(
        self, name: str, categories: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> dict[str, str]:
        """For each category in these rows, how the files spell it most often."""
        written, found = self.joined(lambda part: part.written(name))[rows], categories[rows]
        pairs = Counter(zip(found.tolist(), written.tolist(), strict=True)).most_common()
        return {category: text.strip() for (category, text), _ in reversed(pairs)}

    def fault(self, where: np.ndarray, name: str, problem: str) -> str:
        """Names the file and the row of the first of these cells."""
        position = int(where.argmax())
        for part in self.parts:
            if position < len(part):
                break
            position -= len(part)
        return str(part.fault(np.arange(len(part)) == position, name, problem))
