"""A real site's test and validation rows, which stay the same as its file grows.

Otherwise last month's model would be tested on rows that it was trained on.
"""

import numpy as np
import pandas as pd
import torch

from floa_app.data.examples import Data

_AT_ONCE = 1024
_DIGITS = 1024


def set_aside(data: Data, tested: float, validating: float) -> list[np.ndarray]:
    """The rows that train, validate and test. `validating` is a share of those that do not test."""
    lots = _lots(data)
    lots[lots == lots.max()] = 1  # something has to train
    parts = np.searchsorted([tested, tested + validating * (1 - tested)], lots, "right")
    return [np.flatnonzero(parts == own) for own in (2, 1, 0)]


def _lots(data: Data) -> np.ndarray:
    """For each row a number below 1 that follows from its inputs, or from whose it is."""
    hashes, weights = [], None
    with torch.random.fork_rng([]):  # a user's Dataset may draw
        torch.manual_seed(0)
        for rows in torch.arange(len(data.train.targets)).split(_AT_ONCE):
            values = (data.train.inputs_at(rows).reshape(len(rows), -1) * _DIGITS).long().numpy()
            if weights is None:
                weights = pd.util.hash_array(np.arange(values.shape[1])).view(np.int64)
            hashes.append(values @ weights)
    found = pd.Series(np.concatenate(hashes))
    # Rows with equal inputs are told apart by their order.
    drawn = pd.util.hash_array(found.to_numpy() + found.groupby(found).cumcount().to_numpy())
    if data.row_groups is not None:
        drawn = np.where(data.row_groups, data.row_groups, drawn)
    return np.asarray(drawn / 2.0**64)
