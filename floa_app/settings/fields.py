"""The kinds of setting: how each reads what people type, and the traits that it may have."""

import re
from enum import Flag, auto
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from floa_app.settings.given import Given
from floa_app.settings.lists import list_text, options_text

Scalar = bool | int | float | str


class Spec(BaseModel):
    """A group of settings. Its attributes have underscores, and their flat names hyphens."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )


def _no_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _truth_as_text(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


def _word(value: object) -> object:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _name(value: object) -> object:
    return value if isinstance(value, str) and ":" in value else _word(value)


def _path(value: object) -> object:
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        return value
    return str(Path(text).expanduser()) if (text := str(value).strip()) else ""


def _probabilities(value: object) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip(" []")
    if not re.fullmatch(r"[\d.eE+\-, ]+", text) or not all(
        0 <= float(p) <= 1 for p in text.split(",")
    ):
        raise ValueError("expected numbers from 0 to 1, separated by commas")
    if re.fullmatch(r"0,\d+", text):
        raise ValueError("write a decimal point, or a list as 0.0,1.0")
    return text


class Trait(Flag):
    """What a setting is to the code that treats all settings alike."""

    AGREED = auto()
    """A deployment's parties must have the same value."""
    MAY_CHANGE = auto()
    """A run may be resumed with another value."""
    NO_PART_OF_A_RESULT = auto()
    SIMULATED = auto()
    """It is not handed on to a deployment."""
    PROBLEM = auto()
    """It shapes the data or the model."""
    LIST = auto()
    """Its value has several items, so in a sweep a list is no axis."""


AS_WORD, AS_PATH = BeforeValidator(_word), BeforeValidator(_path)
AS_TEXT, AS_PROBABILITIES = BeforeValidator(_truth_as_text), BeforeValidator(_probabilities)
_AS_NUMBER, _AS_OPTIONAL_PATH = (
    BeforeValidator(_no_booleans),
    BeforeValidator(lambda v: _path(v) or None),
)

Int = Annotated[int, _AS_NUMBER]
Float = Annotated[float, _AS_NUMBER]
OptionalInt = Annotated[int | None, _AS_NUMBER]
OptionalFloat = Annotated[float | None, _AS_NUMBER]
OptionalPath = Annotated[Path | None, _AS_OPTIONAL_PATH]
OptionalData = Annotated[Path | Given | None, _AS_OPTIONAL_PATH]
Code = Annotated[str | Given, BeforeValidator(_name)]
Names = Annotated[str, BeforeValidator(list_text), Trait.LIST]
Options = Annotated[str, BeforeValidator(options_text), Trait.LIST]


def setting(default: Scalar | None, text: str, *traits: Trait, **limits: Any) -> Any:
    """A field with its default, its help text, its traits and pydantic's limits."""
    field = Field(default, description=text, **limits)
    field.metadata += traits
    return field


def optional(unset: Scalar, text: str, *traits: Trait, **limits: Any) -> Any:
    """A field that is None by default. Files and Flower, which lack None, have `unset` for it."""
    return setting(None, text, *traits, json_schema_extra={"unset": unset}, **limits)
