"""Image models, through timm."""

import json

import safetensors.torch
import timm
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from floa_app.pretrained.backbone import Backbone, require_room
from floa_app.pretrained.hub import CONFIG, Source
from floa_app.support.errors import InputError


class ImageBackbone(Backbone):
    """timm's own loader would fall back on a pickle, so the two files are read here."""

    takes = "image"

    def __init__(self, source: Source, next_word: bool, side: int = 0) -> None:
        if not 0 <= side <= 4096:
            raise InputError("side must be from 0 to 4,096")
        config = json.loads((source.folder / CONFIG).read_bytes())
        if not (how := config.get("pretrained_cfg")):
            raise InputError("it is no model of timm's; for texts use hf:")
        options = {"num_classes": config["num_classes"], **config.get("model_args", {})}
        if not timm.is_model(architecture := config["architecture"].partition(".")[0]):
            raise InputError(f"timm has no architecture {architecture!r}")
        # These would load another file.
        options = {k: v for k, v in options.items() if not k.startswith(("pretrained", "checkp"))}
        with torch.device("meta"):
            require_room(timm.create_model(architecture, **options))
        self.module = timm.create_model(architecture, **options)
        source.fetch_weights()
        weights = safetensors.torch.load_file(source.folder / "model.safetensors")
        missing, strange = self.module.load_state_dict(weights, strict=False)
        self.module.reset_classifier(0)  # type: ignore[operator]
        self.missing = sorted(self.module.state_dict().keys() & missing)
        if strange and not self.missing:
            raise InputError(f"its checkpoint has {strange[0]}, which {architecture} has not")
        self.source, self.files = source, source.digests([CONFIG])
        self._size = (side, side) if side else tuple(how["input_size"][1:])
        self._mode = "bicubic" if how.get("interpolation") == "bicubic" else "bilinear"
        self._mean, self._std = (255 * torch.tensor(how[k])[:, None, None] for k in ("mean", "std"))

    def prepare(self, raw: Tensor) -> Tensor:
        """They are scaled a batch at a time, since small images grow many times over."""
        return raw.float()

    def features(self, prepared: Tensor) -> Tensor:
        pixels = interpolate(prepared, self._size, mode=self._mode, antialias=True).clamp(0, 255)
        pixels = (pixels - self._mean.to(pixels)) / self._std.to(pixels)  # grey becomes colour
        return self.module(pixels.contiguous(memory_format=torch.channels_last))
