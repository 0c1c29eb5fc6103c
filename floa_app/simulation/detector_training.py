"""Train DeepSA's detector on the uploads of a clean run, and on corruptions of them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from floa_app.parties.attackers import Threats
from floa_app.parties.experiment import Experiment
from floa_app.runs.rounds import rounds
from floa_app.simulation.local_engine import local_engine
from floa_app.support.errors import RunError
from floa_app.training.network import seeded
from floa_app.training.state import StateStore
from strategies.rules import Context, Rule, Verdict
from strategies.rules.detector import DEPTH, SAMPLED, Detector, with_history
from strategies.seeding import derive_seed

_STEPS = 400
_BATCH = 32
_MOST_UPLOADS = 4000
_COST_OF_A_FALSE_ALARM = 3.0
_VARIATION = 2.0
_VISIBLE = 4.0  # times the upload's own change; a smaller corruption is no fault worth the name


class _Recorder(Rule):
    """Averages, and keeps each upload with what the detector would see beside it."""

    def __init__(self, coordinates: Tensor) -> None:
        self.seen: list[Tensor] = []
        self._coordinates = coordinates
        self._histories: dict[int, Tensor] = {}

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        current = context.require_weights()[self._coordinates].cpu()
        for device, upload in zip(
            context.devices, current + updates[:, self._coordinates].cpu(), strict=True
        ):
            history = self._histories.get(device, current.new_zeros(0, SAMPLED))
            self.seen.append(torch.cat([upload[None], with_history(current, history)]))
            self._histories[device] = torch.cat([upload[None], history[: DEPTH - 1]])
        return Verdict.of(updates.new_ones(len(updates)))


def train_detector(clean: Experiment, count: int, store: StateStore) -> Detector:
    """`clean` must have another seed than any run that the detector is to judge."""
    with seeded(derive_seed(clean.seed, "detector")):
        detector = Detector(clean.initial_model.layout)
        seen = _record(clean, count, store, detector.coordinates)
        detector.unit.fill_(max(float(_size(seen[:, 0] - seen[:, 1]).median()), 1e-12))
        optimizer = torch.optim.Adam(detector.parameters(), lr=0.01)
        for _ in range(_STEPS):
            batch = seen[torch.randint(len(seen), (_BATCH,))]
            uploads, earlier, faulty, weights = _examples(batch, detector.unit)
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(detector(uploads, earlier), faulty, weights).backward()
            optimizer.step()
    return detector


def _record(clean: Experiment, count: int, store: StateStore, coordinates: Tensor) -> Tensor:
    recorder = _Recorder(coordinates)
    engine = local_engine(replace(clean, threats=Threats(()), make_rule=lambda: recorder), store)
    cause = ""
    for _, result in rounds(engine, clean.initial_model, count):
        cause = result.records[0].reason
        if len(recorder.seen) > _MOST_UPLOADS:
            recorder.seen = recorder.seen[::2]
    if not recorder.seen:
        raise RunError(f"the clean run that trains the detector failed: {cause}")
    return torch.stack(recorder.seen)


def _size(values: Tensor) -> Tensor:
    return values.square().mean(dim=-1).sqrt()


def _examples(seen: Tensor, unit: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each clean upload, and a corruption of it by Equation 4: inputs, labels and loss weights."""
    count, current = len(seen), seen[:, 1:2]
    # Another run's devices move somewhat more or less than these did, and in other directions.
    factors = _VARIATION ** (2 * torch.rand(count, 1, 1) - 1) * torch.randn(count, 1, 1).sign()
    moves = (seen - current) * factors
    moves[::2] = moves[::2].roll(int(torch.randint(SAMPLED, ())), dims=2)
    seen = current + moves
    clean, earlier = seen[:, 0], seen[:, 1:]
    kind = torch.randint(3, (count, 1))  # scaled, noisy, or both
    scale = torch.where(kind == 1, 1.0, 1 - 2 * torch.rand(count, 1) ** 2)
    noise = torch.where(kind == 0, 0.0, unit * 10 ** (0.6 + 3 * torch.rand(count, 1) ** 2))
    corrupted = scale * clean + noise * torch.randn_like(clean)
    least = _VISIBLE * _size(clean - earlier[:, 0]).clamp(min=unit)
    # The convolutions learn every visible fault, and the dense layers every visible scaling.
    visible = torch.stack([_size(corrupted - clean) > least, _size((1 - scale) * clean) > least], 1)
    weights = torch.cat([torch.full((count, 2), _COST_OF_A_FALSE_ALARM), visible])
    faulty = torch.cat([torch.zeros(count, 2), torch.ones(count, 2)])
    return torch.cat([clean, corrupted]), earlier.repeat(2, 1, 1), faulty, weights
