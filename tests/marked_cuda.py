"""A GPU that is only a mark on CPU memory, with CUDA's rules about mixing devices.

A function mode answers `.device` and performs transfers. A dispatch mode, which also sees the
backward pass and the inside of `vmap`, passes marks on and refuses what CUDA would refuse.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def marked(tensor):
    return getattr(_storage(tensor), "on_gpu", False)


def _mark(result, on_gpu=True):
    for tensor in _tensors(result):
        _storage(tensor).on_gpu = on_gpu
    return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = CUDA if _is_cuda(device) else torch.device("cpu")

    @property
    def device(self):
        return self._device


class _Transfers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and marked(args[0]):
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := function.__self__.__name__) in answers:
                return answers[attribute]
        if name in ("numpy", "__array__") and marked(args[0]):
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        if name in ("cpu", "cuda"):
            return self._moved(args[0], name == "cuda")
        if name in ("to", "type_as"):
            return self._to(*args, **kwargs)
        device = kwargs.get("device")
        if _is_cuda(device):
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if device is not None or name == "new_tensor":
            on_gpu = marked(args[0]) if device is None else _is_cuda(device)
            shares_memory = name in ("as_tensor", "asarray")
            result = self._moved(result, on_gpu) if shares_memory else _mark(result, on_gpu)
        draws = kwargs.get("generator")
        if draws is not None and any(marked(t) != _is_cuda(draws.device) for t in _tensors(result)):
            raise RuntimeError(f"{name} got a generator for {draws.device}")
        return result

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        converted = tensor.to(dtype or tensor.dtype, copy=copy)
        if args and isinstance(args[0], Tensor):
            return self._moved(converted, marked(args[0]))
        return converted if device is None else self._moved(converted, _is_cuda(device))

    def _moved(self, tensor, on_gpu):
        if not isinstance(tensor, Tensor) or marked(tensor) == on_gpu:
            return tensor
        return _Transfer.apply(tensor, on_gpu)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, on_gpu):
        context.on_gpu = on_gpu
        return _mark(tensor.clone(), on_gpu)

    @staticmethod
    def backward(context, gradient):
        return _mark(gradient.clone(), not context.on_gpu), None


class _Mixing(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kind, kwargs = operation.overloadpacket, kwargs or {}
        given = _tensors((args, kwargs))
        if kind is aten.copy_:
            given = given[:1]
        elif kind in _INDEXING and marked(args[0]):  # indices may come from the CPU
            given = _tensors([args[0], *args[2:]])
        on_gpu = any(map(marked, given))
        if on_gpu:
            written = given[:1] if operation._schema.is_mutable else []
            # A single number from the CPU is allowed, unless it is what is written to.
            needed = [t for t in given if t.ndim and t.numel()] + written
            if not all(map(marked, needed)):
                raise RuntimeError(f"{operation} found tensors on cuda:0 and on the CPU")
        result = operation(*args, **kwargs)
        return _mark(result) if on_gpu else result


@contextmanager
def marked_cuda(memory=2**33):
    answers = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=memory),
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: None,
        "manual_seed": lambda seed: None,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **answers))
        # An optimiser asks the driver whether a CUDA graph is being recorded.
        stack.enter_context(patch.object(torch.accelerator, "is_available", lambda: False))
        stack.enter_context(patch.object(torch, "Generator", _Generator))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
        stack.enter_context(_Transfers())
        stack.enter_context(_Mixing())
        yield
