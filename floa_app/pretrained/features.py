"""A frozen backbone runs once over each data set. What it gives is kept on disk."""

from contextlib import suppress

import torch
from torch import Tensor

from floa_app.data.cache import cache_folder, keep
from floa_app.pretrained.backbone import Backbone
from floa_app.support.errors import InputError
from floa_app.support.tensor_files import read_tensors
from strategies.protocol.packets import digest

_VERSION = 2


def features_of(backbone: Backbone, raw: Tensor, choices: object, device: torch.device) -> Tensor:
    """`choices` is whatever shapes the features beside the backbone's files, as JSON."""
    is_text = backbone.takes == "text"
    kept = backbone.prepare(raw) if is_text else raw
    name = digest({"inputs": kept}, {"of": [backbone.digest, backbone.files, choices]})[:32]
    path = cache_folder() / "features" / f"{name}.safetensors"
    with suppress(InputError):  # absent or damaged: compute again
        return read_tensors(path, _VERSION)[0]["features"]

    def compute(piece: Tensor) -> Tensor:
        piece = piece.to(device)
        return backbone.features(piece if is_text else backbone.prepare(piece)).cpu()

    backbone.module.to(device)
    with torch.no_grad():
        features = backbone.in_pieces(compute, kept)
    keep(path, {"features": features}, _VERSION)
    return features
