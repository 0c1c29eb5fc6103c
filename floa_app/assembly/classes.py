"""Which of two classes the figures speak of."""

import torch

from floa_app.data.examples import Data
from floa_app.data.names import positions_of
from floa_app.data.schema import shown_classes
from floa_app.settings.lists import joined
from floa_app.settings.model import Settings
from floa_app.settings.specs import DataSpec
from floa_app.support.errors import InputError


def with_positive_class(settings: Settings, data: Data) -> Settings:
    """With `positive-class` in the data's spelling: if unset, the rarer of two in training."""
    if len(data.classes) != 2:
        return settings
    if settings.data.positive_class:
        position = positive_position(settings.data, data)
    else:
        first, second = torch.bincount(data.train.targets, minlength=2).tolist()
        position = int(second <= first)
    return settings.changed(positive_class=shown_classes(data.description())[position])


def positive_position(spec: DataSpec, data: Data) -> int:
    """The number of the class that `positive-class` names. Unset, it is the second."""
    if not spec.positive_class:
        return 1
    if len(data.classes) != 2:
        raise InputError(f"positive-class needs two classes, and there are {len(data.classes)}")
    classes = shown_classes(data.description())
    return positions_of(joined([spec.positive_class]), classes, "positive-class")[0]
