"""The names of columns, categories and sites, however they are typed."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from unicodedata import normalize

from floa_app.settings.lists import items_of
from floa_app.support.errors import unknown

_MOST_COMMAS = 5  # in one name that is not quoted
_MOST_LISTED = 5


def folded(text: str) -> str:
    return " ".join(normalize("NFKC", text).split()).casefold()


def listed(names: Iterable[str]) -> str:
    """For a message: the first few in quotes, and how many more there are."""
    shown = list(map(repr, names))
    more = f" and {len(shown) - _MOST_LISTED:,} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more


def in_natural_order(name: str) -> list[str | tuple[int, str]]:
    """A key that puts `ward 2` before `ward 10`."""
    pieces = re.split(r"([0-9]+)", folded(name))
    return [(len(p.lstrip("0")), p.lstrip("0")) if k % 2 else p for k, p in enumerate(pieces)]


def possible_names(setting: str) -> list[str]:
    """The items of a setting, and all that neighbours could mean if their commas were text."""
    items = [folded(item) for item in items_of(setting)]
    longer = (name for k in range(len(items)) for _, name in _joinings(items, k))
    return list(dict.fromkeys([*items, *longer]))


def names_in(setting: str, known: Collection[str] = ()) -> list[str]:
    """The items of a setting. Unknown ones are joined where that gives one of the `known`."""
    items, names, start = [folded(item) for item in items_of(setting)], [], 0
    if all(item in known for item in items):
        return items
    while start < len(items):
        fits = ((end, name) for end, name in _joinings(items, start) if name in known)
        start, name = max(fits, default=(start + 1, items[start]))
        names.append(name)
    return names


def _joinings(items: list[str], start: int) -> Iterator[tuple[int, str]]:
    for end in range(start + 2, min(len(items), start + _MOST_COMMAS + 1) + 1):
        yield from ((end, comma.join(items[start:end])) for comma in (", ", ","))


def positions_of(setting: str, names: Sequence[str], kind: str) -> list[int]:
    """Where in `names` the setting's items are. The number 7 finds `07` too."""
    known = {folded(name): k for k, name in enumerate(names)}
    known = {re.sub(r"^0+(?=\d+$)|(?<=\d)\.0+$", "", name): k for name, k in known.items()} | known
    wanted = names_in(setting, known)
    if strangers := [name for name in wanted if name not in known]:
        raise unknown(kind, strangers[0], map(folded, names))
    return sorted({known[name] for name in wanted})
