"""A root set out of the sites' own rows, which they keep. It needs most sites to be honest."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor, from_numpy

from floa_app.data.examples import Examples
from strategies.audit.grouping import turns

_CHECKED, _MOST_INPUTS = 3000, 512
_FEWEST_SITES, _TRIED = 3, 3
_SHRINKAGE = 0.5  # of the inputs' mean variance
_INTERCEPT = 100.0  # an input so large that it is not shrunk
_WEAK, _SURE = 0.25, 3  # of the other sites' median agreement; standard deviations below it
_NORMAL_SPREAD = 1.4826  # standard deviations in a median absolute deviation


def borrowed(
    devices: list[np.ndarray],
    labels: np.ndarray,
    examples: Examples | None,
    size: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Up to `size` rows: from each class in turn, and within a class from each device in turn.

    A device whose targets the others contradict lends only classes that no other has.
    """
    rows, owners = _in_turn(devices, labels, rng)
    if examples is not None and len(devices) >= _FEWEST_SITES:
        inputs = examples.inputs_at(from_numpy(rows[:_CHECKED]).to(examples.targets.device))
        doubted = contradicted(inputs, examples.targets[rows[:_CHECKED]], owners[:_CHECKED])
        if doubted:
            is_doubted = np.isin(owners, doubted)
            lent = ~(is_doubted & np.isin(labels[rows], labels[rows[~is_doubted]]))
            rows, _ = _in_turn([rows[lent & (owners == k)] for k in set(owners)], labels, rng)
    return np.sort(rows[:size])


def contradicted(inputs: Tensor, targets: Tensor, owners: np.ndarray) -> list[int]:
    """The sites, under half of all, whose targets a linear model of the others' rows gets wrong.

    The worst is compared with how well the rest agree without it, and so on.
    """
    if not inputs.is_floating_point() or (targets.ndim > 1 and not targets.is_floating_point()):
        return []  # tokens, or masks
    x = inputs.flatten(1).double().cpu().numpy() if inputs.ndim > 1 else inputs[:, None].numpy()
    x = x[:, :: -(-x.shape[1] // _MOST_INPUTS)]
    x = (x - x.mean(axis=0)) / max(float(x.std()), 1e-30)
    has_classes, y = not targets.is_floating_point(), targets.cpu().numpy()
    y = (y[:, None] == np.unique(y) if has_classes else y.reshape(len(y), -1)).astype(float)
    x = np.c_[x, np.full(len(x), _INTERCEPT)]
    sites = {int(site): (x[owners == site], y[owners == site]) for site in np.unique(owners)}
    centre, found = y.mean(axis=0) if has_classes else None, list[int]()
    agreements = _agreements(sites, centre)
    while len(found) + 1 < len(sites) - 1:
        # A bad site can drag an honest one below itself, but only its own going mends the rest.
        without = {
            site: _agreements({k: own for k, own in sites.items() if k != site}, centre)
            for site in sorted(agreements, key=agreements.__getitem__)[:_TRIED]
        }
        worst = max(without, key=lambda site: sum(without[site].values()))
        own, rows, agreements = agreements[worst], len(sites.pop(worst)[0]), without[worst]
        others = np.array(list(agreements.values()))
        usual = np.median(others)
        spread = max(1 / np.sqrt(rows), _NORMAL_SPREAD * np.median(abs(others - usual)))
        if own > _WEAK * usual or usual - own < _SURE * spread:
            break
        found.append(worst)
    return found


def _agreements(
    sites: Mapping[int, tuple[np.ndarray, np.ndarray]], centre: np.ndarray | None
) -> dict[int, float]:
    """How each site's targets correlate with a ridge regression in which the others count alike.

    Without a common `centre` they are compared within the site, so that an offset is no fault.
    """
    moments = sum(x.T @ x / len(x) for x, _ in sites.values())
    towards = sum(x.T @ y / len(x) for x, y in sites.values())
    found = {}
    for site, (x, y) in sites.items():
        others = moments - x.T @ x / len(x) + _SHRINKAGE * len(sites) * np.eye(x.shape[1])
        guesses = x @ np.linalg.solve(others, towards - x.T @ y / len(x))
        guesses, y = (
            own - (own.mean(axis=0) if centre is None else centre) for own in (guesses, y)
        )
        norms = float(np.linalg.norm(guesses) * np.linalg.norm(y))
        found[site] = float((guesses * y).sum()) / max(norms, 1e-30)
    return found


def _in_turn(
    devices: list[np.ndarray], labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """All rows in the order in which they are lent, and a number for each one's device."""
    rows = np.concatenate([rng.permutation(own) for own in devices])
    owners = np.repeat(rng.permutation(len(devices)), [len(own) for own in devices])
    classes = np.unique(labels[rows], return_inverse=True)[1]
    order = np.lexsort((owners, turns(classes * len(devices) + owners)))
    order = order[np.argsort(turns(classes[order]), kind="stable")]
    return rows[order], owners[order]
