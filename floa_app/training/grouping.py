"""Which devices train together. It depends on the model and the hardware, never on a timing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from floa_app.data.examples import Examples, TensorExamples
from floa_app.support.memory import memory_of
from floa_app.training.batches import Batch, Job, batch_sizes
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe

_CPU_BYTES = 1 << 28
_CPU_LARGEST_MODEL = 1 << 20
_GPU_SHARE = 0.3
_COPIES_OF_THE_WEIGHTS = 8


def largest_group(network: Network, examples: Examples, recipe: Recipe) -> int:
    """How many devices to train at once; 1 where more would be slower or change the result."""
    weights = network.initial.weights
    # A user's Dataset and dropout draw from one global generator; optimisers and buffers
    # belong to one model.
    if not isinstance(examples, TensorExamples) or recipe.optimizer or network.initial.buffers:
        return 1
    if weights.is_cuda:
        budget = _GPU_SHARE * memory_of(weights.device)
    elif len(weights) > _CPU_LARGEST_MODEL or _has_convolutions(network.module):
        return 1  # one device already keeps the cores busy
    else:
        budget = _CPU_BYTES
    with suppress(RuntimeError):  # vmap refuses randomness and data-dependent branches
        activations = _activation_bytes(network, examples, recipe) * recipe.batch_size
        return max(1, int(budget // (_COPIES_OF_THE_WEIGHTS * weights.nbytes + 2 * activations)))
    return 1


def form_groups(jobs: Sequence[Job], recipe: Recipe, largest: int) -> Iterator[list[int]]:
    """Positions in `jobs`, in groups of even size that take equally many steps."""
    alike = defaultdict(list)
    for position, job in enumerate(jobs):
        sizes = batch_sizes(len(job.rows), recipe)
        # Only the built-in losses can leave out the filling of a short batch.
        alike[sizes if recipe.loss else len(sizes)].append(position)
    for members in alike.values():
        count = -(-len(members) // largest)
        yield from (members[start::count] for start in range(count))


def _has_convolutions(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) for layer in module.modules())


def _activation_bytes(network: Network, examples: Examples, recipe: Recipe) -> int:
    """What one more example adds to a backward pass, found by trying two devices."""
    weights = network.initial.weights.repeat(2, 1)

    def saved_bytes(width: int) -> int:
        sizes = []

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor.detach()

        rows = torch.zeros(2 * width, dtype=torch.int64, device=weights.device)
        inputs, targets = (
            t.unflatten(0, (2, width)) for t in (examples.inputs_at(rows), examples.targets[rows])
        )
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            network.gradients(
                weights, {}, Batch(inputs, targets, weights.new_ones(2, width)), recipe
            )
        return sum(sizes)

    with seeded(0, weights.device):
        return max(0, saved_bytes(3) - saved_bytes(2)) // 2
