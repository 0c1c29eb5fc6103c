"""Short cuts for the built-in kinds of model. Each gives what the module gives, up to rounding."""

from collections.abc import Collection

from torch import nn


def is_untouched(module: nn.Module) -> bool:
    """Whether all of it is trained, and no hook could notice a short cut."""
    return all(parameter.requires_grad for parameter in module.parameters()) and not any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        for part in module.modules()
    )


def is_plain_stack(module: nn.Module, first: type, others: Collection[type]) -> bool:
    """Whether it is an untouched `Sequential` of these kinds of layer, which share no tensor."""
    if type(module) is not nn.Sequential or len(list(module.children())) != len(module):
        return False
    kinds = [type(layer) for layer in module]
    return (
        kinds[:1] == [first]
        and all(kind in others for kind in kinds[1:])
        and list(module.state_dict()) == [name for name, _ in module.named_parameters()]
        and is_untouched(module)
    )
