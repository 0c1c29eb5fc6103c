"""Deal the training rows to the devices, the auditor and a validation set.

They do not overlap, but for a `borrowed` root, whose rows the devices keep too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from floa_app.data.borrowing import borrowed
from floa_app.data.examples import Examples
from floa_app.data.holdout import needed_back
from floa_app.data.sites import rows_by_site
from floa_app.support.errors import InputError
from strategies.audit.grouping import groups_of
from strategies.seeding import derive_seed

Rows = np.ndarray
Generator = np.random.Generator


@dataclass(frozen=True)
class Split:
    devices: list[Rows]
    root: Rows
    validation: Rows


@dataclass(frozen=True)
class SplitPlan:
    num_devices: int
    partition: str = "iid"
    concentration: float = 0.5
    root: str = "iid"
    root_size: int = 100
    validation_fraction: float = 0.0

    def split(
        self,
        targets: Tensor,
        seed: int,
        owners: np.ndarray | None = None,
        own_root: int = 0,
        row_groups: np.ndarray | None = None,
        examples: Examples | None = None,
    ) -> Split:
        """`owners` has each row's site, if it has one. The last `own_root` rows are the root.

        Rows with one number in `row_groups` stay together, but each remains its own site's.
        With the `examples`, rows are checked against the other sites before they are borrowed.
        """
        labels = groups_of(targets)
        rng = np.random.default_rng(derive_seed(seed, "split"))
        if row_groups is None:
            split = self._of_rows(labels, rng, owners, own_root)
        else:
            groups = np.unique(row_groups, return_inverse=True)[1]
            split = self._of_groups(labels, rng, owners, groups)
        if self.root == "borrowed" and not own_root:
            root = borrowed(split.devices, labels, examples, self.root_size, rng)
            return replace(split, root=root)
        return split

    def _of_groups(
        self, labels: np.ndarray, rng: Generator, owners: np.ndarray | None, groups: np.ndarray
    ) -> Split:
        """Split one random row of each group, and let the others follow it."""
        own_root = np.arange(len(groups), len(labels))
        shuffled = rng.permutation(len(groups))
        leaders = shuffled[np.unique(groups[shuffled], return_index=True)[1]]
        plan = self._for_groups(labels[leaders], len(groups), owners is not None, len(own_root) > 0)
        split = plan._of_rows(
            labels[np.r_[leaders, own_root]],
            rng,
            None if owners is None else owners[leaders],
            len(own_root),
        )
        root, validation = self.num_devices, self.num_devices + 1
        places = np.empty(len(leaders) + len(own_root), int)
        for place, part in enumerate([*split.devices, split.root, split.validation]):
            places[part] = place
        places = places[groups]
        if owners is not None:
            # A site whose people all have rows elsewhere too may have lost every one.
            taken = places >= root
            places = np.where(taken & ~needed_back(groups, owners, taken), places, owners)
        parts = rows_by_site(places, validation + 1)
        return Split(parts[:root], np.r_[parts[root], own_root], parts[validation])

    def _for_groups(
        self, labels: np.ndarray, rows: int, has_sites: bool, has_root: bool
    ) -> "SplitPlan":
        """With `root_size` in groups, as far as each device keeps one. `labels` are the groups'."""
        count = len(labels)
        spare = count - round(self.validation_fraction * count) - self.num_devices
        if spare < (0 if has_root else 1) and not (has_sites and has_root):
            advice = "set root-dataset" if has_sites else "lower num-devices"
            raise InputError(
                f"the training rows belong to {count} people or groups, whose rows stay together. "
                f"That is too few for {self.num_devices} devices and a root set; {advice}"
            )
        fewest = {"all-class": len(np.unique(labels)), "two-class": 2}.get(self.root, 1)
        return replace(
            self, root_size=max(fewest, min(spare, round(self.root_size * count / rows)))
        )

    def _of_rows(
        self, labels: np.ndarray, rng: Generator, owners: np.ndarray | None, own_root: int
    ) -> Split:
        rows = rng.permutation(len(labels) - own_root)
        root = np.arange(len(rows), len(labels))
        # Each site keeps a row, whatever is drawn.
        firsts = rows[:0] if owners is None else np.unique(owners[rows], return_index=True)[1]
        kept, rows = rows[firsts], np.delete(rows, firsts)
        validation, rows = np.split(rows, [round(self.validation_fraction * len(rows))])
        if self.validation_fraction and not len(validation):
            raise InputError("validation-fraction is too small to hold one example")
        if owners is not None:
            root = root if own_root else self._lent(rows, labels, rng)
            rows = np.concatenate([kept, rows[~np.isin(rows, root)]])
            devices = [rows[own] for own in rows_by_site(owners[rows], self.num_devices)]
        elif not own_root:
            root, devices = self._deal_with_root(rows, labels, rng)
        elif self.num_devices <= len(rows):
            devices = self._deal(rows, labels, self.num_devices, rng)
        else:
            raise InputError(f"num-devices is above the {len(rows)} training examples")
        return Split([np.sort(part) for part in devices], np.sort(root), np.sort(validation))

    def _lent(self, rows: Rows, labels: np.ndarray, rng: Generator) -> Rows:
        """The root set, out of the sites' rows."""
        if self.root == "partition":
            raise InputError("sites are not partitioned; choose another root, or set root-dataset")
        if self.root_size > len(rows):
            raise InputError(
                f"the sites can spare only {len(rows)} examples for a root set of "
                f"{self.root_size}; lower root-size, or set root-dataset"
            )
        return _ROOTS[self.root](rows, labels, self.root_size, rng)

    def _deal_with_root(
        self, rows: Rows, labels: np.ndarray, rng: Generator
    ) -> tuple[Rows, list[Rows]]:
        in_shards = self.partition == "two-class" and self.root != "iid"
        drawn = 0 if in_shards or self.root == "partition" else self.root_size
        if self.num_devices + max(drawn, 1) > len(rows):
            raise InputError(
                f"{self.num_devices} devices and a root set of {max(drawn, 1)} need more "
                f"than the {len(rows)} training examples; lower num-devices or root-size"
            )
        if in_shards and self.root == "all-class":
            root, *devices = _shards(rows, labels, self.num_devices, rng, lead_with_all=True)
        elif not drawn:
            root, *devices = self._deal(rows, labels, self.num_devices + 1, rng)
        else:
            root = _ROOTS[self.root](rows, labels, drawn, rng)
            devices = self._deal(rows[~np.isin(rows, root)], labels, self.num_devices, rng)
        return root, devices

    def _deal(self, rows: Rows, labels: np.ndarray, parts: int, rng: Generator) -> list[Rows]:
        if self.partition == "dirichlet":
            return _dirichlet(rows, labels, parts, self.concentration, rng)
        if self.partition == "two-class":
            return _shards(rows, labels, parts, rng)
        return np.array_split(rows, parts)


def _by_class(rows: Rows, labels: np.ndarray) -> list[Rows]:
    present = labels[rows]
    return [rows[present == label] for label in np.unique(present)]


def _dirichlet(
    rows: Rows, labels: np.ndarray, count: int, concentration: float, rng: Generator
) -> list[Rows]:
    """Each class is shared out in proportions drawn from Dir(concentration)."""
    pieces = []
    for members in _by_class(rows, labels):
        shares = rng.dirichlet(np.full(count, concentration))
        pieces.append(np.split(members, np.round(shares.cumsum()[:-1] * len(members)).astype(int)))
    parts = [np.concatenate(own) for own in zip(*pieces, strict=True)]
    # Drawing again until no part is empty may never end, so the largest part gives one up.
    for empty in [i for i, part in enumerate(parts) if len(part) == 0]:
        largest = int(np.argmax([len(part) for part in parts]))
        parts[empty], parts[largest] = parts[largest][:1], parts[largest][1:]
    return parts


def _shards(
    rows: Rows, labels: np.ndarray, count: int, rng: Generator, lead_with_all: bool = False
) -> list[Rows]:
    """`count` parts of two shards from different classes; first, if asked, one of each class."""
    classes = _by_class(rows, labels)
    sizes = np.array([len(members) for members in classes])
    extra = int(lead_with_all)
    dealt = np.zeros(len(classes), int)
    for _ in range(2 * count):
        # The next shard is cut from the class whose shards are largest, unused classes first.
        room = (dealt < count) & (dealt + extra < sizes)
        if not room.any():
            raise InputError(
                f"the data has too few examples or classes for {count} two-class parts"
            )
        dealt[np.argmax(np.where(room, sizes / (dealt + 1e-9), -1))] += 1
    if not lead_with_all and not dealt.all():
        raise InputError(f"{count} two-class parts cannot hold all {len(classes)} classes")
    piles = [np.array_split(members, n + extra) for members, n in zip(classes, dealt, strict=True)]
    lead = [np.concatenate([pile.pop() for pile in piles])] if lead_with_all else []
    parts = []
    for _ in range(count):
        # Taking from the tallest pile means that the last two shards are never of one class.
        heights = np.array([len(pile) for pile in piles], float)
        first = int(np.argmax(heights + rng.random(len(piles)) / 2))
        heights[first] = 0
        second = rng.choice(len(piles), p=heights / heights.sum())
        parts.append(np.concatenate([piles[first].pop(), piles[second].pop()]))
    return lead + [parts[i] for i in rng.permutation(count)]


def _evenly(classes: list[Rows], size: int) -> Rows:
    """`size` rows, taken from each class in turn."""
    ranks = np.concatenate([np.arange(len(members)) for members in classes])
    if not len(classes) <= size <= len(ranks):
        raise InputError(f"this root set needs a root-size from {len(classes)} to {len(ranks)}")
    return np.concatenate(classes)[np.argsort(ranks, kind="stable")[:size]]


def _two_classes(rows: Rows, labels: np.ndarray, size: int, rng: Generator) -> Rows:
    classes = _by_class(rows, labels)
    return _evenly([classes[i] for i in rng.permutation(len(classes))[:2]], size)


_ROOTS: dict[str, Callable[[Rows, np.ndarray, int, Generator], Rows]] = {
    "iid": lambda rows, labels, size, rng: rows[:size],
    "all-class": lambda rows, labels, size, rng: _evenly(_by_class(rows, labels), size),
    "two-class": _two_classes,
    # It is drawn once the devices have theirs.
    "borrowed": lambda rows, labels, size, rng: rows[:0],
}
