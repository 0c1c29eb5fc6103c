"""What every party must agree on about the data: classes, shapes and preprocessing.

`Data.description()` writes it, and the functions here read other data by it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from floa_app.data.arrays import read_arrays
from floa_app.data.examples import Data, Examples, TensorExamples
from floa_app.data.image_sets import own_images
from floa_app.data.site_files import kind_of
from floa_app.data.standardising import scaled
from floa_app.settings.given import Source
from floa_app.support.errors import InputError, blame

Schema = Mapping[str, Any]


def data_of(examples: Examples, schema: Schema) -> Data:
    classes, objective = tuple(schema["classes"]), schema.get("objective", "")
    data = Data(examples, examples, classes, schema["preprocessing"], objective=objective)
    inputs, targets = data.sample(1)[0], examples.targets
    if list(inputs.shape[1:]) != schema["input-shape"]:
        raise InputError(
            f"an example has shape {list(inputs.shape[1:])}, "
            f"and the federation's {schema['input-shape']}"
        )
    if (
        targets.is_floating_point() == _has_whole_targets(schema)
        or list(targets.shape[1:]) != schema["target-shape"]
    ):
        raise InputError("its targets have another type or shape than the federation's")
    if data.classes and not 0 <= targets.min() <= targets.max() < len(data.classes):
        raise InputError(f"a label lies outside the federation's 0 to {len(data.classes) - 1}")
    return data


def _has_whole_targets(schema: Schema) -> bool:
    return bool(schema["classes"]) or schema.get("objective") == "mask"


def stand_in_data(schema: Schema) -> Data:
    """Two blank examples, which are enough to build the model."""
    inputs = torch.zeros(
        2, *schema["input-shape"], dtype=torch.int64 if schema["integer-inputs"] else torch.float32
    )
    targets = torch.zeros(
        2,
        *schema["target-shape"],
        dtype=torch.int64 if _has_whole_targets(schema) else torch.float32,
    )
    return data_of(TensorExamples(inputs, targets), schema)


def read_own_data(
    path: Source,
    schema: Schema,
    decimal: str = "",
    date_order: str = "",
    convert: Callable[[Tensor], Tensor] | None = None,
    is_surveyed: bool = False,
) -> Data:
    """A party's table, folder of images, or .npz of model-ready `inputs` and `targets`.

    `convert` takes texts or images on to what a pretrained model's trained part takes. A schema
    that `is_surveyed` may have a column that this table lacks, and lack its rarest classes.
    """

    def checked(own: Examples) -> Data:
        if convert:
            own = TensorExamples(
                convert(own.inputs_at(torch.arange(len(own.targets)))), own.targets
            )
        return data_of(own, schema)

    with blame(f"data {path}"):
        if isinstance(path, Path) and not path.exists():
            raise InputError("it does not exist")
        kind, found = schema["preprocessing"].get("kind"), kind_of(path)
        if found == "arrays":
            return data_of(scaled(read_arrays(path), schema["preprocessing"]), schema)
        if kind == "image" and found == "images" and isinstance(path, Path):
            return checked(own_images(path, schema))
        if kind == "table" and found != "images":
            from floa_app.data.tables.own import own_table  # pandas is slow to import

            examples, warnings, groups = own_table(
                path, schema["preprocessing"], decimal, date_order, is_surveyed
            )
            return replace(checked(examples), warnings=tuple(warnings), row_groups=groups)
        other = {"image": " or a folder of images", "table": " or a table"}.get(kind, "")
        raise InputError(f"expected an .npz file{other}")


def shown_classes(schema: Schema) -> list[str]:
    """The classes in the user's own spelling."""
    label = schema["preprocessing"].get("targets", [{}])[0]
    return list(label.get("spellings") or schema["classes"])


def column_widths(preprocessing: Schema) -> dict[str, int]:
    """A table's input columns in the user's own spelling, each with its number of inputs."""
    if preprocessing.get("kind") != "table":
        return {}
    from floa_app.data.tables.columns import Column  # pandas is slow to import

    columns = [Column(**own) for own in preprocessing["features"]]
    return {own.title or own.name: own.width for own in columns if not own.text}


def base_rates(preprocessing: Schema) -> list[float]:
    """Each class's share of the training rows, if the preprocessing has them."""
    return list(preprocessing.get("targets", [{}])[0].get("shares", []))


def with_raw_targets(schema: Schema) -> Schema:
    """The same description of a table, in which a regression's targets are not standardised."""
    how = schema["preprocessing"]
    targets = [{**own, "mean": 0.0, "std": 1.0} for own in how["targets"]]
    return {**schema, "preprocessing": {**how, "targets": targets}}


def target_names(schema: Schema) -> list[str]:
    columns = schema["preprocessing"].get("targets", [])
    numbered = [f"target {k}" for k in range(math.prod(schema["target-shape"]))]
    return [column.get("title") or column["name"] for column in columns] or numbered


def in_own_units(values: Tensor, schema: Schema) -> np.ndarray:
    """A regression's outputs or targets, with a row for each example."""
    rows = values.reshape(len(values), -1).cpu().double().numpy()
    if columns := schema["preprocessing"].get("targets"):
        return rows * [own["std"] for own in columns] + [own["mean"] for own in columns]
    return rows
