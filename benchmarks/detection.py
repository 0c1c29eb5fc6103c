"""DeepSA's detection and false-alarm rates by noise, beside a plain distance threshold.

python -m benchmarks.detection --data-dir FASHION_MNIST
"""

import argparse
from dataclasses import dataclass, field, replace

from torch import Tensor

from benchmarks.handmade import play
from benchmarks.reference import UNRELIABLE
from floa_app.assembly.experiment import assemble
from floa_app.runs.display import Display
from floa_app.settings.model import Settings, validate
from floa_app.simulation.detectors import with_detector
from strategies.rules import Context, Rule, Verdict
from strategies.rules.numerics.arithmetic import norms


@dataclass
class Threshold(Rule):
    """Refuse an update that is longer than `limit`."""

    limit: float
    longest: float = field(default=0.0, init=False)

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        self.longest = max(self.longest, float(norms(updates).max()))
        return Verdict.of(norms(updates) <= self.limit, refusal="too long")


def rates(settings: Settings, rule: Rule | None = None) -> str:
    experiment = assemble(settings)
    if rule is not None:
        experiment = replace(experiment, make_rule=lambda: rule)
    refused: dict[bool, list[bool]] = {True: [], False: []}
    for round_, result in play(experiment, settings.run.num_server_rounds):
        for record in result.records:
            refused[experiment.threats.misbehaves(round_, record.device)].append(not record.score)
    return " / ".join(f"{100 * sum(own) / max(1, len(own)):.1f}" for own in refused.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="")
    chosen = {
        "strategy": "deepsa",
        "attack": "unreliable-2",
        "data-dir": parser.parse_args().data_dir,
    }
    settings = with_detector(validate(UNRELIABLE | chosen), Display())
    # Like the detector, the threshold is set on a clean run with another seed.
    rates(settings.changed(attack="none", seed=100), clean := Threshold(float("inf")))
    print("| σ | deepsa | distance threshold |\n|---|---|---|")
    for noise in (0.0, 0.01, 0.05, 0.22):
        faulty = settings.changed(attack_options=f"scale=0.8 noise={noise}")
        print(
            f"| {noise} | {rates(faulty)} | {rates(faulty, Threshold(2 * clean.longest))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
