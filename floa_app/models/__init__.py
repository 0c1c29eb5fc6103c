"""The built-in models. A factory takes one example's shape and the number of outputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from floa_app.models.tables import linear, tabular


class ChannelsLast(nn.Module):
    """Pooling is several times faster on the CPU in this memory order."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def mlp(input_shape: Sequence[int], num_classes: int, hidden_size: int = 64) -> nn.Module:
    """One hidden layer of `hidden-size` units."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, num_classes),
    )


def cnn(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    """Three convolutions and two dense layers: about 100,000 parameters."""
    channels, height, width = _image_shape(input_shape)
    layers: list[nn.Module] = [ChannelsLast()]
    for filters in (16, 32, 64):
        convolution = nn.Conv2d(channels, filters, 3, padding=1)
        layers += [
            convolution,
            nn.MaxPool2d(2, ceil_mode=True),
            nn.GroupNorm(2, filters),
            nn.ReLU(),
        ]
        channels, height, width = filters, math.ceil(height / 2), math.ceil(width / 2)
    if max(height, width) > 4:
        layers.append(nn.AdaptiveAvgPool2d(4))
        height = width = 4
    return nn.Sequential(*layers, *mlp((channels, height, width), num_classes, 72).children())


def resnet18(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    """torchvision's ResNet-18, with GroupNorm in two groups."""
    return _resnet("resnet18", input_shape, num_classes)


def resnet50(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    """torchvision's ResNet-50, with GroupNorm in two groups."""
    return _resnet("resnet50", input_shape, num_classes)


def _resnet(name: str, input_shape: Sequence[int], num_classes: int) -> nn.Module:
    from torchvision.models import get_model  # a second of start-up that other models are spared

    channels = _image_shape(input_shape)[0]
    model = get_model(name, num_classes=num_classes, norm_layer=partial(nn.GroupNorm, 2))
    if channels != 3:
        model.conv1 = nn.Conv2d(channels, 64, kernel_size=7, stride=2, padding=3, bias=False)
    return model


def _image_shape(shape: Sequence[int]) -> Sequence[int]:
    if len(shape) != 3:
        raise ValueError(f"it needs images, but an example has shape {tuple(shape)}; use 'mlp'")
    return shape


MODELS: dict[str, Callable[..., nn.Module]] = {
    "mlp": mlp,
    "tabular": tabular,
    "linear": linear,
    "cnn": cnn,
    "resnet18": resnet18,
    "resnet50": resnet50,
}
