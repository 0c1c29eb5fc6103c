"""`key=value` options, checked against the signature of whoever takes them."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, create_model

from floa_app.settings.checking import canonical_key, validate_as
from floa_app.support.errors import InputError, unknown

# A value ends at its closing quote, or where the next key begins, so it may hold commas.
_PAIR = re.compile(
    r"""[\s,;]*([\w-]+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^=]*?))(?=[\s,;]+[\w-]+\s*=|[\s,;]*$)"""
)
_LONGEST = 4096
_CONFIG = ConfigDict(
    extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, protected_namespaces=()
)


def parse_options(text: str) -> dict[str, str]:
    """Pairs separated by spaces or commas."""
    if len(text) > _LONGEST:
        raise InputError(f"options may have {_LONGEST} characters at most")
    options, position = {}, 0
    while text[position:].strip(" \t\n,;"):
        if (pair := _PAIR.match(text, position)) is None:
            raise InputError(f"expected key=value pairs, not {text[position:].strip()!r}")
        if canonical_key(pair[1]) in options:
            raise InputError(f"the option {pair[1]} is set twice")
        options[canonical_key(pair[1])] = pair[2] or pair[3] or pair[4] or ""
        position = pair.end()
    return options


def bind(
    factory: Callable[..., Any], options: Mapping[str, str], offered: Mapping[str, Any]
) -> dict[str, Any]:
    """Arguments for `factory`: the options, converted, and those of `offered` that it names."""
    parameters = parameters_of(factory)
    fields: dict[str, Any] = {}
    for number, (name, parameter) in enumerate(parameters.items()):
        key = canonical_key(name)
        if key in options or name not in offered:
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"option{number}"] = (
                _type_of(parameter, options.get(key)),
                Field(default, alias=key),
            )
    names = {canonical_key(name): name for name in parameters}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values())
    extra = {key: text for key, text in options.items() if takes_any and key not in names}
    if strangers := sorted(options.keys() - names.keys() - extra.keys()):
        raise unknown("option", strangers[0], names)
    model = create_model("Options", __config__=_CONFIG, **fields)
    given = {
        key: None
        if text.lower() == "none" and parameters[names[key]].annotation == float | None
        else text
        for key, text in options.items()
        if key not in extra
    }
    checked = validate_as(model, given, "option")
    return {
        **{name: value for name, value in offered.items() if name in parameters},
        **{
            names[str(model.model_fields[f].alias)]: getattr(checked, f)
            for f in checked.model_fields_set
        },
        **{
            k.replace("-", "_"): TypeAdapter(_guess_type(v)).validate_python(v)
            for k, v in extra.items()
        },
    }


def parameters_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        signature = inspect.signature(factory, eval_str=True)
    except NameError:  # annotations that exist only for type checkers
        signature = inspect.signature(factory)
    return {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def _type_of(parameter: inspect.Parameter, text: str | None) -> Any:
    if parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str):
        return parameter.annotation
    if type(parameter.default) in (bool, float, str):
        return type(parameter.default)
    return Any if text is None else _guess_type(text)


def _guess_type(text: str) -> type:
    if text.lower() in ("true", "false"):
        return bool
    for kind in (int, float):
        with suppress(ValidationError):
            TypeAdapter(kind).validate_python(text)
            return kind
    return str
