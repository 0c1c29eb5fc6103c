"""A new defence against every attack in the catalogue, beside three known ones."""

from typing import Any

import torch
from torch import Tensor

import floa_app
from attacks import ATTACKS
from strategies.rules import RootData, Verdict


def agreeing(updates: Tensor, root: RootData, least: float = 0.1) -> Verdict:
    """Keep the updates that point the auditor's way, and make none longer than its own."""
    own = root.update()
    cosines = torch.cosine_similarity(updates, own[None])
    scales = (own.norm() / updates.norm(dim=1)).clamp(max=1)
    return Verdict.of(cosines > least, scales, refusal="it points another way")


def main(**settings: Any) -> None:
    usual: dict[str, Any] = {
        "strategy": [agreeing, "median", "fltrust", "fl-oa-cone"],
        "attack": [name for name in ATTACKS if "rare" not in name],  # for texts and tables
        "attack_fraction": 0.4,
        "num_server_rounds": 20,
    }
    cells = floa_app.sweep(**usual | settings).summary
    accuracy = cells.pivot_table("final-accuracy", "attack", "strategy", sort=False)
    print(accuracy.round(1).to_string())

    # The worst case is the claim, and false alarms are its price.
    by_strategy = cells.groupby("strategy", sort=False)
    figures = {"final-accuracy": "min", "final-backdoor-success": "max", "false-alarm-rate": "max"}
    print("\nThe worst of each, with the attacks at their default strengths:")
    print(by_strategy.agg(figures).round(2).to_string())


if __name__ == "__main__":
    main()
