"""The built-in CNN as a plain function of its tensors, which several threads can call at once."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, group_norm, linear

from floa_app.models import ChannelsLast
from floa_app.training.fast import is_plain_stack

_SMALLEST_SIDE = 16
"""On smaller images the time goes into Python, which threads cannot share."""

_LAYERS = (
    nn.Conv2d,
    nn.MaxPool2d,
    nn.GroupNorm,
    nn.ReLU,
    nn.AdaptiveAvgPool2d,
    nn.Flatten,
    nn.Linear,
)


def is_cnn(module: nn.Module) -> bool:
    """Whether it has only such layers as `floa_app.models.cnn` uses."""
    return is_plain_stack(module, ChannelsLast, _LAYERS) and all(
        layer.padding_mode == "zeros" for layer in module.children() if type(layer) is nn.Conv2d
    )


def suits_threads(images: Tensor) -> bool:
    """Whether a core for each batch like this beats all cores for each operation."""
    return images.is_cpu and min(images.shape[-2:]) >= _SMALLEST_SIDE


def cnn_outputs(module: nn.Module, tensors: Mapping[str, Tensor], images: Tensor) -> Tensor:
    """What the module gives. Lending it the tensors would change it for the other threads."""
    # Unlike `ChannelsLast`, this also makes PyTorch choose that order for a single channel.
    values = images.clone(memory_format=torch.channels_last)
    for name, layer in list(module.named_children())[1:]:
        own: tuple[Any, Any] = tensors.get(f"{name}.weight"), tensors.get(f"{name}.bias")
        if isinstance(layer, nn.Conv2d):
            values = conv2d(values, *own, layer.stride, layer.padding, layer.dilation, layer.groups)
        elif isinstance(layer, nn.GroupNorm):
            values = group_norm(values, layer.num_groups, *own, layer.eps)
        elif isinstance(layer, nn.Linear):
            values = linear(values, *own)
        else:
            values = layer(values)
    return values
