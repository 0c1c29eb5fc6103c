"""Check values against a pydantic model, and say in a sentence what is wrong with them."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from floa_app.support.errors import InputError, unknown

Model = TypeVar("Model", bound=BaseModel)


def canonical_key(key: str) -> str:
    """A key as it is stored: `Learning_Rate` is `learning-rate`."""
    return key.strip().lower().replace("_", "-")


def validate_as(model: type[Model], values: Mapping[str, Any], kind: str) -> Model:
    """The checked model, or an `InputError` that calls each key a `kind`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        known = [field.alias or name for name, field in model.model_fields.items()]
        first = {problem["loc"][0]: problem for problem in reversed(error.errors())}
        problems = [_explain(problem, known, kind) for problem in reversed(first.values())]
        raise InputError("; ".join(problems)) from None


def _explain(problem: Any, known: list[str], kind: str) -> str:
    key = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return str(unknown(kind, key, known))
    if problem["type"] == "missing":
        return f"the {kind} {key} is required"
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        if choices:
            return str(unknown(key, str(problem["input"]), choices))
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} = {problem['input']!r}: {cause}"
