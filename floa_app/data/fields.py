"""Inputs that are a dict of tensors travel as one row of numbers, and the model gets the dict."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from floa_app.support.errors import InputError

Fields = Sequence[Mapping[str, Any]]

_LARGEST_EXACT = 1 << 24


def fields_of(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    for name, values in batch.items():
        if not isinstance(values, Tensor):
            raise InputError(f"the input {name!r} must be a tensor or a number")
    return [
        {
            "name": name,
            "shape": list(values.shape[1:]),
            "type": "float32" if values.is_floating_point() else str(values.dtype)[len("torch.") :],
        }
        for name, values in sorted(batch.items())
    ]


def packed(batch: Mapping[str, Tensor]) -> Tensor:
    for name, values in batch.items():
        if not values.is_floating_point() and values.long().abs().max() > _LARGEST_EXACT:
            raise InputError(f"the input {name!r} has whole numbers above {_LARGEST_EXACT:,}")
    return torch.cat([own.reshape(len(own), -1).float() for _, own in sorted(batch.items())], dim=1)


def unpack_for(module: nn.Module, fields: Fields) -> None:
    """`forward` gets keywords if it names each field, and else the dict."""
    named = inspect.signature(module.forward).parameters
    as_keywords = all(own["name"] in named for own in fields)

    def unpack(_: nn.Module, given: tuple[Tensor], options: dict[str, Any]) -> tuple[Any, Any]:
        parts = given[0].split([math.prod(own["shape"]) for own in fields], dim=1)
        inputs = {
            own["name"]: part.reshape(-1, *own["shape"]).to(getattr(torch, own["type"]))
            for own, part in zip(fields, parts, strict=True)
        }
        return ((), inputs) if as_keywords else ((inputs,), options)

    module.register_forward_pre_hook(unpack, with_kwargs=True)
