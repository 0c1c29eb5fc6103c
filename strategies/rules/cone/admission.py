"""Admission beside pretend devices: refuse what is odd, and gather evidence from it."""

from collections.abc import MutableMapping, Sequence

import torch
from torch import Tensor

from strategies.rules.base import Context, Verdict
from strategies.rules.cone import signs
from strategies.rules.cone.clues import Clues
from strategies.rules.cone.confusion import Confusion
from strategies.rules.cone.evidence import Evidence, gather
from strategies.rules.cone.harm import leanings
from strategies.rules.cone.sketch import Sketch
from strategies.rules.cone.view import View
from strategies.rules.cone.weighing import typical
from strategies.rules.root_data import Rehearsal

PRETENDED = "pretended"
"""Where the memory has the signs of the latest pretend devices."""

_PRETENDERS_KEPT = 96

Memory = MutableMapping[str, Tensor]


def by_evidence(
    memory: Memory,
    view: View,
    rehearsal: Rehearsal,
    devices: Sequence[int],
    context: Context,
    left_out: Sequence[str],
    over_bar: Tensor,
) -> Verdict:
    """A score of 0 for an odd update or a suspect's. The other scores say how typical each is.

    `left_out` names signs that do not count. `over_bar` has the fixed bar's scores.
    """
    leaning = leanings(memory, devices, view, context.weights, _sketch(memory, view, context))
    measured, sizes = signs.measure(view, rehearsal, leaning.harm), context.sizes
    confusion = Confusion(view, rehearsal)
    if sizes and rehearsal.mislabelled is None:  # it takes many rows, so they must be known
        measured[:, signs.COLUMN["swapped"]] = confusion.wrong_shares()
    own, pretended = measured.split([len(devices), len(rehearsal.updates)])
    honest = torch.cat([memory.get(PRETENDED, pretended[:0]).to(pretended), pretended])
    honest = memory[PRETENDED] = honest[-_PRETENDERS_KEPT:].clone()
    longest = memory["longest"] = memory.get("longest", view.bound).cpu().max(view.bound)

    rows = torch.tensor([sizes.rows[device] if sizes else 0 for device in devices])
    limits = signs.limits(honest, view, rehearsal, rows)
    limits[:, [signs.COLUMN[name] for name in left_out]] = torch.inf
    is_wrong = signs.wrong(view, rehearsal, leaning.opposed, longest)
    against = own > signs.incriminating(limits, is_wrong, view, by_size=sizes is not None)
    # A site keeps the weight of its size unless there is evidence against it.
    odd = against if sizes else own > limits

    clues = Clues(memory, view, rehearsal, confusion, own[:, signs.COLUMN["swapped"]])
    cases, findings = gather(memory, devices, against, clues, context.round)
    reasons = [_reason(row, case) for row, case in zip(odd.tolist(), cases, strict=True)]

    # A good record excuses nothing.
    far = view.remainder[: len(devices)].max(
        torch.tensor([case.remainders / case.updates for case in cases])
    )
    usual = honest[:, signs.COLUMN["remainder"]].median().clamp(min=1e-30)
    leads = leaning.overall.minimum(leaning.recent) * leaning.counts.sqrt()
    scores = typical(far / usual, None if "harm" in left_out else leads, over_bar, view.coverage)
    scores *= torch.tensor([not reason for reason in reasons])
    return Verdict(scores, torch.ones_like(scores), reasons, findings)


def _reason(shown: Sequence[bool], case: Evidence) -> str:
    if any(shown):
        return f"it {signs.SIGNS[shown.index(True)].words}"
    return "its earlier updates make it a suspect" if case.suspect else ""


def _sketch(memory: Memory, view: View, context: Context) -> Sketch:
    if "sketch-seed" not in memory:
        memory["sketch-seed"] = torch.randint(2**62, (), generator=context.generator)
    return Sketch(view.size, view.body, int(memory["sketch-seed"]))
