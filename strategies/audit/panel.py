"""One verdict from several auditors, so that a minority that lies or is down changes little."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from strategies.audit.messages import Answer
from strategies.findings import Finding
from strategies.rules import Verdict
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.sizes import capped

_FAR = 3  # times the distance from the median within which most auditors are


def pull(verdict: Verdict) -> Tensor:
    """Each update's factor in the step: its normalised score times its scale."""
    return verdict.weights * verdict.scales


def merge(answers: Sequence[Answer], by_size: bool = False) -> Answer:
    """Each update's median pull, or less if an auditor is far from the others.

    Of an even number the lower middle one counts, since a mean would let one of two auditors
    make it as large as it likes. If weights are `by_size`, their medians are held to its cap.
    """
    if len(answers) == 1:
        return answers[0]
    verdicts = [answer.verdict for answer in answers]
    near = _without_outliers(verdicts)
    # A liar makes the median the most generous honest value for the updates that it favours.
    pulls = _median(list(map(pull, verdicts))).minimum(_median(list(map(pull, near))))
    scores = torch.where(pulls > 0, _median([verdict.weights for verdict in near]), 0.0)
    scores = capped(scores) if by_size else scores
    reasons = [
        next((verdict.reasons[k] for verdict in verdicts if verdict.reasons[k]), "")
        if score == 0
        else ""
        for k, score in enumerate(scores.tolist())
    ]
    passes = _median([torch.tensor(answer.buffers_pass).int() for answer in answers]).bool()
    steps = [answer.step for answer in answers if answer.step is not None]
    return Answer(
        Verdict(scores, ratio(pulls * scores.sum(), scores), reasons, _findings(verdicts)),
        passes.tolist(),
        _median(steps) if steps else None,
        {
            name: _median([(a.buffers or {})[name] for a in answers])
            for name in answers[0].buffers or {}
        }
        if all(answer.buffers for answer in answers)
        else None,
    )


def _findings(verdicts: Sequence[Verdict]) -> list[Finding]:
    """It takes most of the auditors to suspect a device, and most to clear it."""

    def agreed(found: Sequence[Finding]) -> Finding:
        kinds = Counter(finding.kind for finding in found)
        # Of those who agree, in the words that most use: a liar may choose any.
        common = Counter(own for own in found if 2 * kinds[own.kind] > len(verdicts)).most_common(1)
        return common[0][0] if common else Finding("unclear", "the auditors do not agree")

    return list(map(agreed, zip(*(v.findings for v in verdicts if v.findings), strict=True)))


def _without_outliers(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """More than half of them always stay."""
    pulls = torch.stack([pull(verdict) for verdict in verdicts])
    distances = (pulls - _median(list(pulls))).abs().sum(dim=1)
    limit = _FAR * distances.sort().values[len(verdicts) // 2]
    return [verdict for verdict, own in zip(verdicts, distances, strict=True) if own <= limit]


def _median(values: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(values)).sort(dim=0).values[(len(values) - 1) // 2]
