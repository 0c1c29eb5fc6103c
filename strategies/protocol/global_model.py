"""The global model as the server sees it: one flat vector of weights, and buffers beside it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from strategies.protocol.packets import Packet, prefixed, under
from strategies.rules.layout import Layout


@dataclass(frozen=True)
class GlobalModel:
    """The state that a round starts from.

    Attributes:
        layout: Where each trained tensor lies in the weights.
        weights: The `(d,)` trained values, in float32.
        buffers: What is not trained, such as BatchNorm's statistics, by name.
    """

    layout: Layout
    weights: Tensor
    buffers: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, state: Mapping[str, Tensor], buffers: Collection[str] = ()) -> "GlobalModel":
        """Split a state dict. BatchNorm statistics and integers are buffers even if not named."""
        kept = {
            name: tensor.detach().clone()
            for name, tensor in state.items()
            if name in buffers
            or name.endswith(("running_mean", "running_var"))
            or not tensor.is_floating_point()
        }
        layout = Layout.of({name: tensor for name, tensor in state.items() if name not in kept})
        return cls(layout, layout.flatten(state), kept)

    def state_dict(self) -> dict[str, Tensor]:
        """Views of the weights under their tensors' names, and the buffers."""
        return {**self.layout.views(self.weights), **self.buffers}

    def with_state(self, state: Mapping[str, Tensor]) -> "GlobalModel":
        """The same model with the values in this state dict, which may hold others too."""
        buffers = {name: state[name] for name in self.buffers}
        return GlobalModel(self.layout, self.layout.flatten(state), buffers)

    def to(self, device: torch.device | str) -> "GlobalModel":
        """The same model on that device."""
        buffers = {name: buffer.to(device) for name, buffer in self.buffers.items()}
        return GlobalModel(self.layout, self.weights.to(device), buffers)

    def pack(self) -> Packet:
        """The model as a packet, which shares its tensors."""
        header = {"layers": dict(zip(self.layout.names, self.layout.shapes, strict=True))}
        return Packet(header, {"weights": self.weights, **prefixed("buffer", self.buffers)})

    @classmethod
    def unpack(cls, packet: Packet) -> "GlobalModel":
        """The inverse of `pack`."""
        layers = packet.header["layers"]
        layout = Layout(tuple(layers), tuple(tuple(shape) for shape in layers.values()))
        return cls(layout, packet.tensors["weights"], under("buffer", packet.tensors))
