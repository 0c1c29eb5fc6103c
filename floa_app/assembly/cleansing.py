"""The cleanser that the settings describe, with its clean examples."""

import torch
from torch import Tensor

from floa_app.assembly.problem import Problem
from floa_app.cleansing.cleanser import Cleanser
from floa_app.data.schema import Schema, column_widths
from floa_app.data.site_files import kind_of
from floa_app.pretrained.inputs import converter
from floa_app.settings.given import Source
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame


def build_cleanser(settings: Settings, problem: Problem) -> Cleanser | None:
    """None unless `cleanse` is on."""
    spec, data = settings.defence, problem.data
    if not spec.cleanse:
        if spec.cleanse_dataset and "cleanse" not in settings.given:
            raise InputError("cleanse-dataset needs cleanse=true")
        return None
    if data.objective == "next-word":
        raise InputError("cleanse cannot distil a model of the next word")
    source = spec.cleanse_dataset
    return Cleanser(
        problem.network,
        problem.fresh,
        len(data.classes),
        list(column_widths(data.preprocessing).values()),
        _clean_inputs(source, data.description(), settings) if source else None,
        spec.cleanse_steps or 0,
    )


def _clean_inputs(source: Source, about: Schema, settings: Settings) -> Tensor:
    from floa_app.data.tables.cells import Conventions  # pandas is slow to import
    from floa_app.data.unlabelled import read_inputs

    with blame("cleanse-dataset"):
        conventions = Conventions(settings.data.decimal, settings.data.date_order)
        batches = read_inputs(source, about, conventions).batches
        convert = None if kind_of(source) == "arrays" else converter(about, settings)
        return torch.cat([*(map(convert, batches) if convert else batches)])
