"""A module as a function of flat weights, for one device or for many at once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from floa_app.training.batches import Batch
from floa_app.training.fast.cnn import cnn_outputs, is_cnn, suits_threads
from floa_app.training.fast.dense import dense_outputs, is_dense, stacked_outputs
from floa_app.training.fast.threads import a_core_each
from floa_app.training.recipe import Loss, Recipe, example_losses
from strategies.protocol.global_model import GlobalModel
from strategies.rules import Layout
from strategies.rules.numerics.modes import bearing_one_row, without_cudnn

Forward = Callable[[Mapping[str, Tensor], Tensor], Tensor]

_EVALUATION_VALUES = 1 << 20


class Network:
    """Frozen parameters stay in the module: they are neither trained nor sent."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not trained:
            raise ValueError("it has no parameters to train")
        self.layout = Layout.of(trained)
        saved = module.state_dict()
        buffers = {name: b.clone() for name, b in module.named_buffers() if name in saved}
        self.initial = GlobalModel(self.layout, self.layout.flatten(trained), buffers)
        self._dense, self._cnn = is_dense(module), is_cnn(module)
        self._recurrent = [own for own in module.modules() if isinstance(own, nn.RNNBase)]
        self._tied = len(dict(module.named_parameters(remove_duplicate=False))) > len(
            dict(module.named_parameters())
        )

    def outputs(self, tensors: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
        if self._dense:
            return dense_outputs(self.module, tensors, inputs)
        refused = torch.is_grad_enabled() and not all(own.training for own in self._recurrent)
        with without_cudnn() if refused else nullcontext():
            return functional_call(self.module, dict(tensors), (inputs,), tie_weights=self._tied)

    def allows_threads(self, inputs: Tensor) -> bool:
        """Whether several threads may run it at once on such inputs, and gain by that."""
        return self._cnn and suits_threads(inputs)

    def predict(self, model: GlobalModel, inputs: Tensor) -> Tensor:
        """Outputs in evaluation mode, which leaves the buffers alone."""
        self.set_mode(training=False)
        tensors = model.state_dict()
        pieces = inputs.split(max(1, _EVALUATION_VALUES // inputs[0].numel()))
        run = partial(self._forward_for(inputs), tensors)
        # A caller's hooks on the backward pass would not reach other threads.
        if self.allows_threads(inputs) and not torch.is_grad_enabled():
            return torch.cat(a_core_each(run, pieces))
        return torch.cat([run(piece) for piece in pieces])

    def gradients(
        self, weights: Tensor, buffers: Mapping[str, Tensor], batch: Batch, recipe: Recipe
    ) -> Tensor:
        """The `(n, d)` gradients of n devices' losses. Only a lone device may have buffers."""
        self.set_mode(training=True)
        if self._dense:
            return self._gradients(partial(stacked_outputs, self.module), weights, batch, recipe)
        if len(weights) > 1:
            return self._gradients(vmap(self.outputs), weights, batch, recipe)
        forward = self._forward_for(batch.inputs)
        with bearing_one_row(self.module) if batch.targets.shape[1] == 1 else nullcontext():
            return self._gradients(
                lambda leaves, inputs: forward({**leaves, **buffers}, inputs),
                weights[0],
                batch,
                recipe,
            )

    def _forward_for(self, inputs: Tensor) -> Forward:
        return partial(cnn_outputs, self.module) if self.allows_threads(inputs) else self.outputs

    def _gradients(self, forward: Forward, weights: Tensor, batch: Batch, recipe: Recipe) -> Tensor:
        """With `(d,)` weights, `forward` gets tensors that have no axis for the devices."""
        leaves = {
            name: w.detach().requires_grad_() for name, w in self.layout.views(weights).items()
        }
        lower = recipe.precision != torch.float32
        with torch.enable_grad():
            with torch.autocast(weights.device.type, recipe.precision) if lower else nullcontext():
                outputs = forward(leaves, batch.inputs if weights.ndim > 1 else batch.inputs[0])
            outputs = outputs if weights.ndim > 1 else outputs[None]
            total = _total_loss(outputs.float() if lower else outputs, batch, recipe.loss)
        pieces = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        return torch.cat([piece.reshape(len(batch.targets), -1) for piece in pieces], dim=1)

    def state_dict(self, model: GlobalModel) -> dict[str, Tensor]:
        """All that `module.load_state_dict` needs, frozen and tied tensors too."""
        own = self.module.state_dict(keep_vars=True)
        current = {id(own[name]): tensor for name, tensor in model.state_dict().items()}
        return {name: current.get(id(tensor), tensor).detach() for name, tensor in own.items()}

    def set_mode(self, training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)


def _total_loss(outputs: Tensor, batch: Batch, loss: Loss | None) -> Tensor:
    if loss is not None:
        pairs = zip(outputs, batch.targets, strict=True)
        return torch.stack([loss(*pair) for pair in pairs]).sum()
    losses = example_losses(outputs.flatten(0, 1), batch.targets.flatten(0, 1))
    return (losses * batch.shares.flatten()).sum()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed PyTorch's global generators, which dropout, transforms and initialisers draw from."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
