"""The part of a pretrained model that is trained."""

import torch
from torch import Tensor, nn

from floa_app.data.examples import Data
from floa_app.pretrained.opening import frozen_backbone, open_backbone
from floa_app.settings.model import Settings


def module_for(settings: Settings, data: Data) -> nn.Module:
    about = data.preprocessing["backbone"]
    if not about["lora-rank"]:
        return nn.Sequential(nn.Flatten(), nn.Linear(len(about["mean"]), data.num_outputs))
    from floa_app.pretrained.lora import Head, Tuned  # slow to import

    # The shared one has measured the head's scale on the GPU, and now only prepares inputs.
    frozen_backbone(settings, about).module.cpu()
    backbone = open_backbone(settings, about)
    has_head = data.objective != "next-word"
    head = Head(about["mean"], about["std"], data.num_outputs) if has_head else None
    return Tuned(backbone, about["lora-rank"], head)


def word_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean over a batch's tokens."""
    sums, counts = torch.unbind(outputs, dim=1)
    return sums.sum() / counts.sum().clamp(min=1)
