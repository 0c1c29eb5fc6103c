"""A site's answer to the survey: all that leaves it. The server checks it, as it may be a lie."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_COLUMNS, MOST_CELLS, MOST_CATEGORIES = 5000, 200, 1000
LONGEST_NAME = 200

_LARGEST = 3.5e38  # as in float32

Count = Annotated[int, Field(ge=0, le=2**40)]
Name = Annotated[str, Field(max_length=LONGEST_NAME)]
Value = Annotated[float, Field(ge=-_LARGEST, le=_LARGEST)]
Cell = tuple[Value, Value, Count]
"""How many values lie from the first number up to the second. If the two are equal, at it."""


class _Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Counts(_Checked):
    """One column at one site. An `identifier` names people or rows, and has no counts."""

    name: Name
    title: Name = ""
    """As the site's file spells it."""
    kind: Literal["number", "date", "category", "text", "identifier"]
    unit: Name = ""
    is_whole: bool = False
    missing: Count = 0
    cells: list[Cell] = Field(default=[], max_length=MOST_CELLS)
    """Of numbers, of dates as days since 1970, or of texts' lengths."""
    categories: dict[Name, Count] = Field(default={}, max_length=MOST_CATEGORIES)
    spellings: dict[Name, Name] = Field(default={}, max_length=MOST_CATEGORIES)

    @model_validator(mode="after")
    def _cells_rise(self) -> Self:
        if any(low > high for low, high, _ in self.cells):
            raise ValueError("a cell ends before it begins")
        return self

    @property
    def filled(self) -> int:
        """How many values it tells of."""
        return sum(own[2] for own in self.cells) + sum(self.categories.values())

    @property
    def shown(self) -> str:
        """Its name for a person."""
        return self.title or self.name


class Answer(_Checked):
    """One site's data, in counts of five rows or more."""

    kind: Literal["a table", "images", "arrays"]
    rows: Count
    labels: list[Counts] = Field(default=[], max_length=MOST_COLUMNS)
    columns: list[Counts] = Field(default=[], max_length=MOST_COLUMNS)
    groups: list[Name] = Field(default=[], max_length=10)
    """The columns that say which rows are one person's."""
    shape: list[Annotated[int, Field(ge=1, le=1 << 20)]] = Field(default=[], max_length=6)
    """Of one image or array."""
    mean: list[Value] = Field(default=[], max_length=1 << 16)
    """Of each channel, or of each of a pretrained model's features."""
    std: list[Value] = Field(default=[], max_length=1 << 16)
    confirmed: list[Name] = Field(default=[], max_length=MOST_COLUMNS)
    """The columns whose owner says that they are right as they are."""

    def every_column(self) -> Iterator[Counts]:
        """The labels, and then the inputs."""
        yield from (*self.labels, *self.columns)
