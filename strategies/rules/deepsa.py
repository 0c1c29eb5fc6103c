"""DeepSA (Ma et al., "Federated Learning with Unreliable Clients"): Algorithm 1."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Verdict, require
from strategies.rules.detector import DEPTH, SAMPLED, Detector, with_history
from strategies.rules.layout import Layout
from strategies.rules.memory import Remembering


@dataclass
class DeepSA(Remembering):
    """Average the uploads that a neural detector, trained beforehand, finds free of faults.

    Args:
        detector: A trained detector, or its file.
        combine: Whether a fault needs either of its two pipelines (`or`), or exactly one (`xor`).
        renormalise: Whether to average over the kept uploads alone. Otherwise the model shrinks.
    """

    detector: str | Detector = ""
    combine: Literal["or", "xor"] = "or"
    renormalise: bool = True

    @cached_property
    def _network(self) -> Detector:
        require(self.detector != "", "deepsa needs a trained detector: pass detector=FILE")
        return (
            self.detector
            if isinstance(self.detector, Detector)
            else Detector.load(Path(self.detector))
        )

    def check_layout(self, layout: Layout) -> None:
        own = self._network.layout
        require(
            own.shapes == layout.shapes,
            f"the detector does not fit: it is for a model of {own.size:,} parameters in "
            f"{len(own.shapes)} tensors, and this one has {layout.size:,} in {len(layout.shapes)}",
        )

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        weights, network = context.require_weights(), self._network
        self.check_layout(context.layout or network.layout)
        require(
            updates.shape[1] == network.layout.size, "the detector is for a model of another size"
        )
        current = weights[network.coordinates].cpu()
        uploads = current + updates[:, network.coordinates].cpu()
        keys = [f"uploads/{device}" for device in context.device_ids(updates)]
        histories = [self.recall(key, current.new_zeros(0, SAMPLED)) for key in keys]
        with torch.no_grad():
            logits = network(uploads, torch.stack([with_history(current, h) for h in histories]))
        noisy, scaled = (logits > 0).unbind(dim=1)
        faulty = (noisy ^ scaled) if self.combine == "xor" else (noisy | scaled)

        # A faulty upload stays out of the history, so that a verdict holds for its round only.
        for key, history, upload, bad in zip(keys, histories, uploads, faulty, strict=True):
            if not bad:
                self.memory[key] = torch.cat([upload[None], history[: DEPTH - 1]])
        verdict = Verdict.of(~faulty.to(updates.device), refusal="the detector finds it faulty")
        share_kept, verdict = float(verdict.scores.mean()), context.sized(verdict)
        step = verdict.combine(updates)
        if not self.renormalise:  # line 6 as printed, under which the model shrinks
            step = share_kept * (weights + step) - weights
        return Outcome(step, verdict)
