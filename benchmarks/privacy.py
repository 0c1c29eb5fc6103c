"""What the private audit costs at ResNet-18's size, and what a share that is too long gains.

python -m benchmarks.privacy time passing stretching --data-dir FOLDER
"""

import argparse
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import floa_app
from benchmarks.kernels import COUNT, SIZE
from benchmarks.timing import compare, seconds
from floa_app.parties.secrecy import Simulated
from floa_app.simulation.adversary import Adversary
from floa_app.training.state import MemoryStore
from strategies.audit.auditor import Auditor
from strategies.audit.judge import Judge
from strategies.private import length_check
from strategies.private.auditor import STRETCH
from strategies.private.keystream import repeatable_seed
from strategies.private.measuring import measure
from strategies.private.protocol import Private
from strategies.private.sealing import Occasion
from strategies.private.shares import LENGTH, Masker, rounded, unmasked
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, Reply
from strategies.round import Server, play_round
from strategies.rules import build
from strategies.rules.root_data import References

YARDSTICK = Path(__file__).parent / "sweeps/yardstick.toml"
CLASSES = 10
PROTOCOL = Private(Simulated(seed=0))


@dataclass
class Parties:
    """Devices that have masked their updates, and an auditor that has trained."""

    rule: str
    shares: Mapping[int, Reply]
    classes: Tensor
    auditing: list[float] = field(default_factory=list)
    memory: MemoryStore = field(default_factory=MemoryStore)

    def update(self) -> Tensor:
        return self.classes[0]

    def references(self, most: int) -> References:
        return References(self.classes, torch.full([CLASSES], 30))

    def loss(self, weights: Tensor, balanced: bool = False) -> Tensor:
        return -weights @ self.classes[0]

    def buffers(self) -> dict[str, Tensor]:
        return {}

    def devices(self) -> Sequence[int]:
        return list(self.shares)

    def collect(self, *_: object) -> Iterable[tuple[int, Reply]]:
        return self.shares.items()

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        started = time.perf_counter()
        reply = PROTOCOL.answer(
            Auditor(build(self.rule), lambda *_: cast(Any, self), self.memory), request
        )
        self.auditing.append(time.perf_counter() - started)
        return {"auditor": reply}


def cost(_: str) -> None:
    model = GlobalModel.of({"w": torch.zeros(SIZE)})
    classes = torch.randn(CLASSES, SIZE)
    updates = torch.rand(COUNT, CLASSES) @ classes + torch.randn(COUNT, SIZE)
    encode = PROTOCOL.encoder(1, model)
    shares = {k: encode(update, {}, k) for k, update in enumerate(updates)}
    mean = seconds(partial(torch.matmul, torch.rand(COUNT), updates))
    compare("a weighted mean", mean, "masking one", seconds(lambda: encode(updates[0], {}, 0)))
    for rule in ("fedavg", "fltrust", "fl-oa-cone"):
        parties = Parties(rule, shares, classes)
        play = partial(play_round, Server(Judge(build(rule), protocol=PROTOCOL)), parties, 1, model)
        result = play()
        applied = torch.tensor([own.weight * (own.scale or 0) for own in result.records]) @ updates
        error = (result.model.weights - applied).norm() / applied.norm()
        compare("a weighted mean", mean, f"a round of {rule}", seconds(play, 3, 0))
        print(
            f"  the auditor's part {sum(parties.auditing[2:]) / 3:.2f} s; the step's error "
            f"{error:.2%}; {result.bytes_to_auditor / 1e6:.0f} MB to the auditor, and "
            f"{result.bytes_from_auditor / 1e6:.0f} MB back"
        )


def passing(_: str) -> None:
    size, stretches = 3000, (1, 1.1, 1.2, 1.25, 1.3, 1.4, 1.5, 2)
    shapes = {"dense": torch.randn(size), "two values": torch.eye(2, size).sum(dim=0)}
    print("Of 20,000 sketches, how many a share passes at these times the length:", stretches)
    rows = np.stack([rounded(own, LENGTH, bytes(32)) for own in shapes.values()]).view(np.uint32)
    sketch = partial(measure, lambda k, at: rows[k, at], rows.shape, np.zeros((0, size), np.int16))

    def lengths(seed: bytes) -> list[float]:
        dealt, pad = length_check.deal(seed, seed), partial(length_check.padded, mask_seed=seed)
        mixed = (
            length_check.mixed(pad(own, sketch_seed=seed), dealt, seed) for own in sketch(seed)
        )
        return [length_check.length_of(own, seed, seed) for own in mixed]

    seen = np.array([lengths(repeatable_seed(k)) for k in range(20_000)])
    for name, own in zip(shapes, seen.T / LENGTH, strict=True):
        print(f"  {name}:", [int((stretch * own <= STRETCH).sum()) for stretch in stretches])


def stretching(data_dir: str) -> None:
    collect = Adversary.collect

    def stretched(
        stretch: float, self: Adversary, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterable[tuple[int, Reply]]:
        occasion, key = Occasion("", round_, model), self.experiment.secrecy
        for device, reply in collect(self, round_, model, selected):
            if isinstance(reply, Packet) and self.experiment.threats.misbehaves(round_, device):
                update = unmasked(reply, occasion, device, key.secret_key())
                values = rounded(update, int(stretch * LENGTH), key.draw(round_, device))
                masker = Masker(key.public_key(), key.signing_key(device))
                claim = float(update.norm()), occasion, device, key.draw("matrix", round_, device)
                reply = masker.mask_values(values, *claim)
            yield device, reply

    def outcome(stretch: float, **settings: Any) -> str:
        with patch.object(Adversary, "collect", lambda *own: stretched(stretch, *own)):
            run = partial(floa_app.run, YARDSTICK, data_dir=data_dir, private=True, progress=False)
            found = [run(seed=seed, evaluate_from=91, **settings).summary for seed in range(3)]
        accuracy, weight = (
            statistics.mean(own[name] for own in found) for name in ("accuracy", "attacker-weight")
        )
        return f"{accuracy:.1f} with {weight:.1%} of the weight at {stretch}"

    for strategy in ("fltrust", "fl-oa-cone"):
        for attack in ("label-flip", "alie"):
            outcomes = [outcome(own, strategy=strategy, attack=attack) for own in (1, 1.2)]
            print(f"{strategy}, {attack}:", "; ".join(outcomes), flush=True)


if __name__ == "__main__":
    parts = {"time": cost, "passing": passing, "stretching": stretching}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data-dir", default="", help="Fashion-MNIST's, for `stretching`")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for part in arguments.parts:
        parts[part](arguments.data_dir)
