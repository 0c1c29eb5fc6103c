"""Refuse a model or a recipe that cannot fit in memory. The estimates are on the low side."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from floa_app.support.memory import require_memory
from floa_app.training.network import Network
from floa_app.training.recipe import Recipe

_COPIES_IN_TRAINING = 6
_COPIES_OF_AN_UPDATE = 2  # as it arrived, and in the rule's matrix


def require_room_for_model(module: nn.Module, updates: int, device: torch.device) -> None:
    """`updates` is how many this party holds at once. The module may be on the meta device."""
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
    needed = 4 * trained * (_COPIES_IN_TRAINING + _COPIES_OF_AN_UPDATE * updates)
    what = f"its {trained:,} parameters"
    what += f" with {updates} devices in a round" if updates > 1 else ""
    advice = "lower hidden-size, image-size or fraction-train, or choose a smaller model"
    require_memory(needed, what, advice, device)


def require_room_for_batches(network: Network, recipe: Recipe, inputs: Tensor, rows: int) -> None:
    """`rows` is the most examples that one party trains on."""
    batch = min(recipe.batch_size, rows)
    drawn = recipe.epochs * rows or recipe.steps * batch
    require_memory(8 * drawn, "drawing a round's batches", "lower local-steps or local-epochs")
    needed = 2 * batch * _largest_output(network, inputs) // len(inputs)  # and its gradient
    advice = "lower batch-size, image-size or hidden-size"
    require_memory(needed, f"a batch of {batch:,}", advice, inputs.device)


def _largest_output(network: Network, inputs: Tensor) -> int:
    sizes = [inputs.nbytes]

    def note(layer: nn.Module, arguments: object, output: object) -> None:
        # A layer may also put out what does not grow with the batch, such as a weight.
        if isinstance(output, Tensor) and output.shape[:1] == inputs.shape[:1]:
            sizes.append(output.nbytes)

    with ExitStack() as hooks, torch.no_grad():
        for layer in network.module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(note))
        network.predict(network.initial, inputs)
    return max(sizes)
