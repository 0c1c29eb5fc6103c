"""Centre and scale arrays, by each feature of a vector or each channel of anything larger."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from floa_app.data.examples import Data, Examples, JoinedExamples, TensorExamples

KIND = "arrays"

_NO_EFFECT = 1e30  # as the deviation of what never varied in training
_ROWS_AT_ONCE = 4096


def standardised(data: Data, how: Mapping[str, Any] | None = None) -> Data:
    """The arrays by the preprocessing `how`, or else by the training examples' own moments."""
    assert isinstance(data.train, TensorExamples) and isinstance(data.test, TensorExamples)
    how = how or _fitted(data.train.inputs)
    train, test = (scaled(part, how) for part in (data.train, data.test))
    return replace(data, train=train, test=test, preprocessing=how)


def scaled(examples: TensorExamples, how: Mapping[str, Any]) -> TensorExamples:
    """The examples as the model takes them, if `how` is a preprocessing of arrays."""
    if how.get("kind") != KIND or examples.inputs.shape[1:2] != (len(how["mean"]),):
        return examples  # a wrong shape is named where the shapes are compared
    shape = (-1, *[1] * (examples.inputs.ndim - 2))
    mean, std = (torch.tensor(how[name]).view(shape) for name in ("mean", "std"))
    return replace(examples, mean=mean, std=std)


def unscaled(examples: Examples) -> Examples:
    """The inverse of `scaled`."""
    if isinstance(examples, JoinedExamples):
        return JoinedExamples(unscaled(examples.first), unscaled(examples.second))
    assert isinstance(examples, TensorExamples)
    return TensorExamples(examples.inputs.float(), examples.targets)


def _fitted(inputs: torch.Tensor) -> dict[str, Any]:
    values = inputs.reshape(len(inputs), inputs.shape[1], -1)
    count, parts = len(values) * values.shape[2], values.split(_ROWS_AT_ONCE)
    mean = torch.stack([own.sum((0, 2), dtype=torch.float64) for own in parts]).sum(0) / count
    squares = torch.stack([(own - mean[:, None]).square().sum((0, 2)) for own in parts]).sum(0)
    is_constant = values.amin((0, 2)) == values.amax((0, 2))
    std = (squares / count).sqrt().masked_fill(is_constant, _NO_EFFECT)
    return {"kind": KIND, "mean": mean.tolist(), "std": std.tolist()}
