"""A short cut for plain stacks of dense layers, the models on which overheads dominate."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from floa_app.training.fast import is_plain_stack
from floa_app.training.recipe import example_losses

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


def is_dense(module: nn.Module) -> bool:
    """A `Sequential` that flattens, and then has only trained `Linear` layers and activations."""
    if not is_plain_stack(module, nn.Flatten, (nn.Linear, *_ELEMENTWISE)):
        return False
    flatten = next(module.children())
    return (flatten.start_dim, flatten.end_dim) == (1, -1)


def dense_outputs(module: nn.Module, tensors: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """What the module gives, without the cost of lending it the tensors."""
    return _through(module, tensors, inputs.flatten(1), functional.linear)


def stacked_outputs(module: nn.Module, stacked: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """What `vmap` gives for `(devices, examples, ...)` inputs."""
    return _through(module, stacked, inputs.reshape(*inputs.shape[:2], -1), _StackedLinear.apply)


def example_lengths(
    module: nn.Module, tensors: Mapping[str, Tensor], inputs: Tensor, targets: Tensor
) -> Tensor:
    """The norm of each example's gradient. In a layer that is an outer product, never made."""
    squares, outputs = [], []

    def linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        squares.append(values.detach().square().sum(dim=1) + (bias is not None))
        outputs.append(functional.linear(values, weight, bias).requires_grad_())
        return outputs[-1].clone()  # an activation may work in place

    with torch.enable_grad():
        losses = example_losses(_through(module, tensors, inputs.flatten(1), linear), targets)
        slopes = torch.autograd.grad(losses.sum(), outputs)
    layers = zip(squares, slopes, strict=True)
    return torch.stack([own * slope.square().sum(dim=1) for own, slope in layers]).sum(0).sqrt()


def _through(
    module: nn.Module, tensors: Mapping[str, Tensor], values: Tensor, linear: Callable[..., Tensor]
) -> Tensor:
    for name, layer in list(module.named_children())[1:]:
        if isinstance(layer, nn.Linear):
            values = linear(values, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))
        else:
            values = layer(values)
    return values


class _StackedLinear(torch.autograd.Function):
    """Autograd would transpose the weight's gradient, and copying it back costs a product."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(values, weight)
        outputs = torch.bmm(values, weight.mT)
        return outputs if bias is None else outputs.add_(bias[:, None])

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), slope = context.saved_tensors, slopes[0].contiguous()
        of_values, _, of_bias = context.needs_input_grad
        return (
            torch.bmm(slope, weight.to(slope.dtype)) if of_values else None,
            torch.bmm(slope.mT, values.to(slope.dtype)),
            slope.sum(dim=1) if of_bias else None,
        )
