"""The rule's verdict on masked updates, as whole weights that single nobody out."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from strategies.findings import UNSEEN
from strategies.private.contributors import whole_weights
from strategies.private.sealing import Secret
from strategies.protocol.packets import RefusedError
from strategies.rules import Context, Rule, Verdict
from strategies.rules.base import decide
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.updates import Masked


class Weighed(NamedTuple):
    """A verdict as it is carried out, with each update's whole weight and their unit."""

    verdict: Verdict
    weights: np.ndarray
    unit: float


def weighed(
    rule: Rule,
    context: Context,
    updates: Masked,
    secrets: Mapping[int, Secret],
    refused: Mapping[int, str],
    fewest: int,
) -> Weighed:
    """For all of `context.devices`. `updates` has a row for each, of which `secrets` are judged."""
    secrets, refused, memory = dict(secrets), dict(refused), deepcopy(rule.state_dict())
    while True:
        rows, used = list(secrets), list(secrets.values())
        own = replace(context, devices=[context.devices[row] for row in rows])
        verdict, weights, unit = _judge(rule, own, updates.only(rows), used, fewest)
        demands = torch.tensor([secret.fewest for secret in used])
        carriers = max(fewest, int(np.count_nonzero(weights)))
        withdraws = (demands > carriers) & (verdict.scores > 0)
        if not withdraws.any():
            break
        # Judge again without them, or the weight that they took would shorten the step.
        for row in torch.tensor(rows)[withdraws].tolist():
            refused[row] = f"fewer than {secrets.pop(row).fewest} devices would carry the step"
        rule.load_state_dict(deepcopy(memory))
    listed = np.zeros(len(context.devices), np.int64)
    listed[rows] = weights
    return Weighed(_for_all(verdict, rows, refused), listed, unit)


def _judge(
    rule: Rule, context: Context, updates: Masked, secrets: Sequence[Secret], fewest: int
) -> Weighed:
    if not secrets:
        return Weighed(Verdict.of(torch.zeros(0)), np.zeros(0, np.int64), 0.0)
    verdict, step = decide(rule, updates, context)
    if step is not None:
        raise RefusedError(f"{rule.name} returns a step, which no private round can take")
    lengths = np.array([secret.length for secret in secrets])
    demands = np.array([max(fewest, secret.fewest) for secret in secrets])
    wanted = (verdict.weights * verdict.scales).cpu().numpy() * lengths
    weights, unit = whole_weights(wanted, demands)
    verdict = replace(verdict, scores=verdict.scores.cpu())
    scales = ratio(torch.from_numpy(weights * unit / lengths), verdict.weights)
    return Weighed(replace(verdict, scales=scales), weights, unit)


def _for_all(verdict: Verdict, rows: Sequence[int], refused: Mapping[int, str]) -> Verdict:
    """With a score of 0 for each share that the rule never saw."""
    everyone = range(len(rows) + len(refused))
    scores, scales = torch.zeros(2, len(everyone), dtype=torch.float64)
    scores[rows], scales[rows] = verdict.scores, verdict.scales
    reasons = {**dict(zip(rows, verdict.reasons, strict=True)), **refused}
    found = dict(zip(rows, verdict.findings, strict=False))
    findings = [found.get(row, UNSEEN) for row in everyone] if found else []
    return Verdict(scores, scales, [reasons[row] for row in everyone], findings)
