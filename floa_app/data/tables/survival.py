"""The label of a survival analysis: how long each person was followed, and whether it ended."""

from collections.abc import Sequence

import numpy as np
import torch

from floa_app.data.tables.cells import Cells
from floa_app.data.tables.columns import Column

_EVENTS = {"1": 1, "true": 1, "yes": 1, "y": 1, "0": 0, "false": 0, "no": 0, "n": 0}


def times_and_events(cells: Cells, columns: Sequence[Column]) -> torch.Tensor:
    """An `(n, 2)` tensor: each row's time, and 1 for an event or 0 if the row is censored."""
    time, event = columns
    if (wrong := ~((times := time.values(cells)) >= 0)).any():
        raise cells.fault(wrong, time.name, "is no time of 0 or more; mend or remove the row")
    events = np.array([_EVENTS.get(own, -1) for own in cells.categories(event.name)])
    if (events < 0).any():
        advice = "write 1 for an event and 0 for a censored row, and name the time first in label"
        raise cells.fault(events < 0, event.name, f"is no event flag; {advice}")
    return torch.from_numpy(np.stack([times, events], axis=1).astype(np.float32))
