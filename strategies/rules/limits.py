"""The types of options that have limits, and the check of them."""

import inspect
from typing import Annotated

# An option's type, with the words for its limits and their test. `Options` checks them.
Positive = Annotated[float, "above 0", lambda value: value > 0]
NonNegative = Annotated[float, "at least 0", lambda value: value >= 0]
Share = Annotated[float, "above 0 and at most 1", lambda value: 0 < value <= 1]
BelowOne = Annotated[float, "at least 0 and below 1", lambda value: 0 <= value < 1]
Whole = Annotated[int, "at least 0", lambda value: value >= 0]
Count = Annotated[int, "at least 1", lambda value: value >= 1]
Iterations = Annotated[int, "from 1 to 1,000,000", lambda value: 1 <= value <= 1_000_000]


class Options:
    """A base for dataclasses, which checks each field that has one of the types above."""

    def __post_init__(self) -> None:
        for owner in type(self).__mro__:  # so a subclass that restates a field keeps its limits
            for name, kind in inspect.get_annotations(owner).items():
                match getattr(kind, "__metadata__", ()):
                    case (str(limits), holds) if callable(holds) and not holds(getattr(self, name)):
                        raise ValueError(f"{name.replace('_', '-')} must be {limits}")
