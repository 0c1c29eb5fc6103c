"""Differentiate a model on many examples in the memory that one batch of them takes."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from strategies.audit.subject import Runner
from strategies.protocol.global_model import GlobalModel

_BATCH_BYTES = 1 << 30
"""Of activations. It is fixed, so that the rounding does not depend on the machine."""

_TRIED = 8


class InBatches:
    """A `Runner` for a backward pass that holds one batch's activations at a time.

    All batches but the last are computed again in that pass (gradient checkpointing). A loss
    still gets all the outputs together, so it need not be a sum over the examples.

    Args:
        network: What runs the model.
        model: Any weights of that model.
        inputs: The examples that it will be given, of which a few are tried for their size.
    """

    def __init__(self, network: Runner, model: GlobalModel, inputs: Tensor) -> None:
        self.module, self._network = network.module, network
        self._size = cache(partial(_batch_size, network, model, inputs))

    def predict(self, model: GlobalModel, inputs: Tensor) -> Tensor:
        """The outputs in evaluation mode, differentiable by the model's weights."""
        is_differentiated = torch.is_grad_enabled() and model.weights.requires_grad
        if not is_differentiated or len(inputs) <= self._size():
            return self._network.predict(model, inputs)

        def run(weights: Tensor, batch: Tensor) -> Tensor:
            return self._network.predict(replace(model, weights=weights), batch)

        # The backward pass begins with the last, which is therefore a full one.
        *earlier, last = inputs.tensor_split(_cuts(len(inputs), self._size()))
        outputs = [checkpoint(run, model.weights, own, use_reentrant=False) for own in earlier]
        return torch.cat([*outputs, run(model.weights, last)])


def _cuts(count: int, size: int) -> list[int]:
    return sorted(range(count - size, 0, -size))


def _batch_size(network: Runner, model: GlobalModel, inputs: Tensor) -> int:
    """As many examples as fit. All of them, if the model cannot be taken in batches."""
    few = inputs[:: -(-len(inputs) // _TRIED)]
    once, twice = (_saved_bytes(network, model, own) for own in (few, torch.cat([few, few])))
    if once is None or twice is None or twice <= once:
        return len(inputs)
    return max(1, _BATCH_BYTES * len(few) // (twice - once))  # the weights count in both


def _saved_bytes(network: Runner, model: GlobalModel, inputs: Tensor) -> int | None:
    """What a backward pass would keep, none of which is kept here.

    None if the outputs are not a row for each input, or if the model differentiates itself.
    """
    sizes: list[int] = []

    def note(tensor: Tensor) -> None:
        sizes.append(tensor.numel() * tensor.element_size())

    trained = replace(model, weights=model.weights.detach().requires_grad_())
    with suppress(RuntimeError), torch.enable_grad(), saved_tensors_hooks(note, _not_kept):
        outputs = network.predict(trained, inputs)
        if isinstance(outputs, Tensor) and outputs.shape[:1] == inputs.shape[:1]:
            return sum(sizes)
    return None


def _not_kept(_: None) -> Tensor:
    raise RuntimeError("the model takes a gradient in its forward pass")
