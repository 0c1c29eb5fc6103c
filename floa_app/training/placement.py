"""A user's loss or metrics on the GPU, whatever tensors they were made with."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from floa_app.support.errors import InputError

Result = TypeVar("Result")

_IN_PLACE = re.compile(r"[a-z]\w*_|__setitem__")  # a change to a copy would be lost


class _Moving(TorchFunctionMode):
    """Where an operation mixes the CPU with the GPU, it gets copies on the GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        given = args, kwargs or {}
        changes_first = _IN_PLACE.fullmatch(function.__name__)
        if tree_any_only(Tensor, lambda t: t.is_cuda, args[0] if changes_first else given):
            given = tree_map_only(Tensor, lambda t: t.to(self._device), given)
        return function(*given[0], **given[1])


def on_device(
    measure: Callable[[Tensor, Tensor], Result] | None, device: torch.device
) -> Callable[[Tensor, Tensor], Result] | None:
    """A closure's class weights are out of reach of `to`, so they move as they are used."""
    if measure is None or device.type != "cuda":
        return measure

    def moved(outputs: Tensor, targets: Tensor) -> Result:
        with _Moving(device):
            return measure(outputs, targets)

    return moved


def accelerator(choice: str) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("accelerator = 'cuda', but PyTorch finds no GPU")
    # Else cuDNN may sum in another order each time, and a resumed run would not be the same.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return torch.device("cuda", torch.cuda.current_device())
