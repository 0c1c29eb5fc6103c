"""The preprocessing and the recipe that follow from a survey. They are data, and never code."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field

from floa_app.assembly.choices import Choices, choices_for
from floa_app.assembly.classes import with_positive_class
from floa_app.assembly.problem import load_problem
from floa_app.data.examples import Data, TensorExamples
from floa_app.data.names import names_in
from floa_app.data.standardising import KIND
from floa_app.data.survey.comparing import Survey
from floa_app.data.survey.stand_in import StandIn
from floa_app.data.tables.encoding import TableEncoding
from floa_app.pretrained.inputs import adapted
from floa_app.pretrained.opening import frozen_backbone, is_pretrained
from floa_app.settings.fields import Scalar
from floa_app.settings.given import Given
from floa_app.settings.lists import joined
from floa_app.settings.model import CHOSEN_FROM_THE_DATA, Settings
from floa_app.support.errors import InputError

FORMAT_VERSION = 1
PROPOSED = frozenset({*CHOSEN_FROM_THE_DATA, "positive-class"} - {"root", "root-size"})
"""The settings that a proposal may hold, if the operator has left them unset."""

_SITE = "site of the stand-in"
_MODELS, _OPTIONS = ("linear", "tabular", "mlp"), ("", "groups=2")
_LARGEST = {"hidden-size": 2048, "local-steps": 5, "num-server-rounds": 1000, "root-start": 100}
_MOST_INPUTS, _MOST_CLASSES = 1 << 24, 100_000
_PIXELS = 127.5, 64.0  # a mean and a deviation, where no site has told any


class Proposal(BaseModel):
    """`description` is what `schema.json` would be, and `settings` are those chosen."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    version: Literal[1] = Field(default=1, alias="format-version")
    description: dict[str, Any]
    settings: dict[str, Scalar]

    def as_record(self) -> dict[str, Any]:
        """For `proposal.json`."""
        return self.model_dump(by_alias=True)

    def check(self, own: Settings) -> None:
        """Raise `InputError` unless a site with these settings can follow it without harm."""
        chosen, about = self.settings, self.description
        if others := chosen.keys() - PROPOSED:
            raise InputError(f"a proposal may not set {min(others)!r}")
        if (
            chosen.get("model", "mlp") not in _MODELS
            or chosen.get("strategy-options", "") not in _OPTIONS
        ):
            raise InputError("a proposal may name no code, and no file")
        values = own.changed(**chosen).as_config()
        for key in (
            key for key, most in _LARGEST.items() if key in chosen and int(values[key]) > most
        ):
            raise InputError(f"a proposal's {key} may be {_LARGEST[key]:,} at most")
        if (
            np.prod(about["input-shape"], dtype=float) > _MOST_INPUTS
            or len(about["classes"]) > _MOST_CLASSES
        ):
            raise InputError("the proposal's model would be too large")
        how = about["preprocessing"]
        if "backbone" in how and how["backbone"].get("digest") != frozen_backbone(own, None).digest:
            raise InputError("the proposal is for other weights of the pretrained model")
        if how.get("kind") == "table":
            _require_own_columns(TableEncoding.model_validate(how), own)


def _require_own_columns(how: TableEncoding, own: Settings) -> None:
    """The server must not train on a column that the settings keep out, or for another label."""
    inputs, labels = ({column.name for column in part} for part in (how.features, how.targets))
    kept_out = names_in(f"{own.data.ignore_columns},{own.data.group_column}", inputs)
    label = own.data.text_column if own.data.objective == "next-word" else own.data.label
    if inputs.intersection(kept_out) or (label and labels != set(names_in(label, labels))):
        raise InputError("the proposal has other columns than the settings allow")


def proposal_for(settings: Settings, survey: Survey, rows: Mapping[str, int]) -> Proposal:
    """`rows` has the sites' approved counts, or 0."""
    stand_in = StandIn(survey, rows)
    if not stand_in.rows:
        raise InputError("the sites have too few rows for a survey; give a sample as dataset")
    kind = Counter(own.kind for own in survey.answers.values()).most_common(1)[0][0]
    data, chosen = (_of_tables if kind == "a table" else _of_others)(settings, stand_in)
    about = data.description()
    if "mean" in (backbone := about["preprocessing"].get("backbone", {})):
        if not (moments := _moments(survey, len(backbone["mean"]))):
            raise InputError(
                "no site could tell the scale of a pretrained model's features, as none does "
                "under privacy-epsilon; give a sample as dataset"
            )
        about["preprocessing"]["backbone"] = backbone | moments
    chosen["positive-class"] = with_positive_class(settings, data).data.positive_class or ""
    unset = {key: own for key, own in chosen.items() if key in PROPOSED - settings.given}
    return Proposal(description=about, settings=unset)


def _of_tables(settings: Settings, stand_in: StandIn) -> tuple[Data, Choices]:
    survey, spec = stand_in.survey, settings.data
    table = stand_in.table(1 - spec.site_test_fraction, _SITE)
    inputs = [
        own
        for own in survey.common
        if own not in stand_in.labels and stand_in.kind(own) != "identifier"
    ]
    reading: dict[str, Any] = {
        "dataset": Given(table, "the survey"),
        "test-dataset": Given(table[:2], "the survey"),
        "site-column": _SITE,
        "categorical-columns": joined(own for own in inputs if stand_in.kind(own) == "category"),
        "keep-columns": joined(inputs),
        "survey": False,
        "group-column": "",
        "ignore-columns": "",
        "decimal": ".",
    }
    if spec.objective == "auto" and len(stand_in.labels) == 1:
        objectives = {True: "classification", False: "regression", None: "auto"}
        reading["objective"] = objectives[stand_in.has_classes(stand_in.labels[0])]
    problem = load_problem(settings.changed(**reading), torch.device("cpu"))
    ((groups, _),) = Counter(tuple(own.groups) for own in survey.answers.values()).most_common(1)
    how = {**problem.data.preprocessing, **({"groups": list(groups)} if groups else {})}
    return replace(problem.data, preprocessing=how), dict(problem.chosen)


def _of_others(settings: Settings, stand_in: StandIn) -> tuple[Data, Choices]:
    """Images and arrays. Blank ones are enough, since only their number and shape decide."""
    survey, (label,) = stand_in.survey, stand_in.labels
    ((kind, shape), _), *_ = Counter(
        (a.kind, tuple(a.shape)) for a in survey.answers.values()
    ).most_common()
    if stand_in.kind(label) != "category":
        raise InputError("a survey of arrays needs classes as targets; give a sample as dataset")
    classes = sorted(stand_in.categories(label).values())
    how: dict[str, Any] = _moments(survey, shape[0]) if shape else {}
    if kind == "arrays":
        classes = [
            str(own) for own in range(1 + max(int(own) for own in classes if own.isdecimal()))
        ]
        how = {"kind": KIND, **how} if how else {}
    else:
        usual = {name: [own] * shape[0] for name, own in zip(("mean", "std"), _PIXELS, strict=True)}
        how = {"kind": "image", "shape": list(shape), **usual, **how, "ranges": {}}
    is_tuned, count = is_pretrained(settings.training.model), sum(stand_in.rows.values())
    count = round(min(count, _MOST_INPUTS) * (1 - settings.data.site_test_fraction))
    targets = torch.arange(len(classes) if is_tuned else max(count, len(classes))) % len(classes)
    blank = torch.zeros(1, *shape, dtype=torch.uint8 if is_tuned else torch.float32)
    examples = TensorExamples(blank.expand(len(targets), *shape), targets)
    data = Data(examples, examples, tuple(classes), how)
    data = adapted(data, settings) if is_tuned else data
    chosen = choices_for(settings.changed(num_devices=len(stand_in.rows)), data)
    if not settings.defence.privacy_epsilon:
        chosen |= at_sites(data)
    return data, chosen


def at_sites(data: Data) -> Choices:
    """What real sites do with validation rows, unless the operator says otherwise."""
    uses: Choices = {"keep-best": True, "calibrate": bool(data.classes), "adapt": True}
    return uses | {"validation-fraction": 0.1}


def _moments(survey: Survey, width: int) -> dict[str, Any]:
    """The sites' medians, or nothing if none has told any."""
    told = [(a.mean, a.std) for a in survey.answers.values() if len(a.mean) == len(a.std) == width]
    if not (told := [own for own in told if min(own[1]) > 0]):
        return {}
    return dict(zip(("mean", "std"), np.median(told, axis=0).tolist(), strict=True))
