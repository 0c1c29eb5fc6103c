"""The auditor's half of a private audit. It sees the masks, and never a share.

It learns each update's length, sketches and products with the directions. Over a few rounds,
those can be enough to rebuild the examples of a small device.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from strategies.audit.auditor import Auditor
from strategies.audit.divergence import require_finite
from strategies.audit.messages import Answer, read_sizes
from strategies.findings import UNSEEN
from strategies.private.contributors import (
    MOST_DEVICES,
    largest_part,
    require_contributors,
    whole_weights,
)
from strategies.private.keys import Keyring
from strategies.private.keystream import Keystream, repeatable_seed
from strategies.private.ledger import first_openings
from strategies.private.measuring import SKETCH_SIZE, SKETCHES, Read, measure, weighted_total
from strategies.private.sealing import SEALED_WORDS, Occasion, Secret
from strategies.private.shares import LENGTH, rounded
from strategies.protocol.admission import LARGEST_SQUARE, check_form
from strategies.protocol.packets import Packet, RefusedError, digest, prefixed, under
from strategies.rules import CannotAggregateError, Context, Rule, Verdict
from strategies.rules.base import decide
from strategies.rules.composition import options_of
from strategies.rules.numerics.arithmetic import norms, ratio
from strategies.rules.updates import MOST_DIRECTIONS, Masked

STRETCH = 1.25
"""How much longer than it should be an update may look in the sketch."""

_SHORTEST = 0.5  # of its length. A share of zeros would count as a contributor, and hide nobody
_DIRECTION_LENGTH = 1 << 14  # so that a product with an update does not wrap around


def answer_privately(auditor: Auditor, packet: Packet, keys: Keyring, fewest: int) -> Packet:
    """The answer to either request of a round: the directions, or the verdict.

    The first leaves its training in the auditor's memory for the second. On a GPU, or on other
    threads, the same arithmetic need not give the same bits again.
    """
    if "private" not in (header := packet.header):
        raise RefusedError("this auditor is private, and the server is not")
    rule, begun = auditor.rule, f"{auditor.name}-begun"
    is_first = header["private"] == "directions"
    kept = {} if is_first else dict(auditor.memory.load(begun, header["round"]))
    request, root, context = auditor.open(packet, kept)
    model, directions = request.model, rule.directions(context)
    if "directions" not in kept:
        kept["directions"] = _in_whole_numbers(directions)
    whole = kept["directions"]
    auditor.memory.save(begun, request.round, kept if is_first else {})
    if is_first:
        return Packet({}, {"directions": whole} if len(whole) else {})
    if header["directions"] != digest({"directions": whole}, {}):
        raise RefusedError("the shares were measured along other directions than it asked for")

    devices, shares = _read_shares(packet, len(whole))
    fewest = max(fewest, header["fewest"])
    context = replace(context, sizes=read_sizes(request.rows, devices, float(largest_part(fewest))))
    occasion = Occasion(header["run"], request.round, request.model)
    secrets, refused = _open(occasion, devices, shares["seals"], keys)
    shape, sketch = (len(secrets), model.layout.size), bytes.fromhex(header["sketch"])
    of_masks = measure(_masks(list(secrets.values())), shape, whole.numpy(), sketch)
    measured = (shares["measured"][list(secrets)] + torch.from_numpy(of_masks)).double()
    stretches = measured[:, :SKETCH_SIZE].norm(dim=1) / (LENGTH * SKETCHES**0.5)
    fits = (stretches >= _SHORTEST) & (stretches <= STRETCH)
    for row, fit, stretch in zip(list(secrets), fits, stretches, strict=True):
        if not fit:
            fault = "too long, or wraps around" if stretch > STRETCH else "too short"
            refused[row] = f"its share is {fault}"
            del secrets[row]

    measured, memory = measured[fits], deepcopy(rule.state_dict())
    while True:
        used = list(secrets.values())
        context = replace(context, devices=[devices[row] for row in secrets])
        verdict, weights, unit = _judge(rule, context, directions, measured, used, fewest)
        demands = torch.tensor([secret.fewest for secret in used])
        carriers = max(fewest, int(np.count_nonzero(weights)))
        withdraws = (demands > carriers) & (verdict.scores > 0)
        if not withdraws.any():
            break
        # Judge again without them, or the weight that they took would shorten the step.
        for row in torch.tensor(list(secrets))[withdraws].tolist():
            refused[row] = f"fewer than {secrets.pop(row).fewest} devices would carry the step"
        measured = measured[~withdraws]
        rule.load_state_dict(deepcopy(memory))
    auditor.remember(request.round)
    answer = Answer(_for_all(verdict, list(secrets), refused), [True] * len(devices))
    asked = replace(request, uploads=dict.fromkeys(devices, Packet()))
    reply = asked.pack_answer(answer, options_of(rule))
    try:
        require_contributors(weights.tolist(), fewest)
    except CannotAggregateError as obstacle:
        return reply.with_header({"withheld": str(obstacle)})
    by_row = dict(zip(secrets, weights.tolist(), strict=True))
    listed = [by_row.get(row, 0) for row in range(len(devices))]
    masks = torch.from_numpy(weighted_total(_masks(used), shape[1], weights.tolist()))
    # The devices' own would give their data away.
    buffers = {n: b.cpu() for n, b in root.buffers().items()} if model.buffers else {}
    return Packet(
        {**reply.header, "whole-weights": listed, "unit": unit / LENGTH},
        {"masks": masks, **prefixed("buffer", buffers)},
    )


def _open(
    occasion: Occasion, devices: Sequence[int], seals: Tensor, keys: Keyring
) -> tuple[dict[int, Secret], dict[int, str]]:
    """By row: the secrets that may be used, and why the others may not."""
    opened, refused, key = {}, {}, keys.secret_key()
    for row, (device, sealed) in enumerate(zip(devices, seals, strict=True)):
        try:
            opened[row] = occasion.open(sealed.numpy().tobytes(), device, key)
        except RefusedError as error:
            refused[row] = str(error)
    are_new = first_openings([secret.seed for secret in opened.values()], keys.ledger)
    for (row, secret), is_new in zip(opened.items(), are_new, strict=True):
        if not is_new:
            refused[row] = "its mask has been opened before"
        elif not 0 < secret.length < LARGEST_SQUARE**0.5:
            refused[row] = f"it claims a length of {secret.length:.3g}"
    return {row: secret for row, secret in opened.items() if row not in refused}, refused


def _read_shares(packet: Packet, directions: int) -> tuple[list[int], dict[str, Tensor]]:
    devices, shares = packet.header["devices"], under("shares", packet.tensors)
    if len(devices) > MOST_DEVICES or devices != sorted(set(devices)):
        raise RefusedError(f"the request must list up to {MOST_DEVICES:,} devices, each once")
    widths = {"seals": SEALED_WORDS, "measured": SKETCH_SIZE + directions}
    check_form(shares, {name: ((len(devices), n), torch.int32) for name, n in widths.items()})
    return devices, shares


def _in_whole_numbers(directions: Tensor) -> Tensor:
    if len(directions) > MOST_DIRECTIONS:
        raise RefusedError(f"the rule asks for over {MOST_DIRECTIONS} directions")
    require_finite(directions)
    whole = np.zeros(directions.shape, np.int16)
    for k, direction in enumerate(directions):
        whole[k] = rounded(direction, _DIRECTION_LENGTH, repeatable_seed(k))
    return torch.from_numpy(whole)


def _masks(secrets: Sequence[Secret]) -> Read:
    streams = [Keystream(secret.seed) for secret in secrets]
    return lambda row, columns: streams[row].words(columns.stop - columns.start)


def _masked(measured: Tensor, secrets: Sequence[Secret], directions: Tensor) -> Masked:
    lengths = torch.tensor([secret.length for secret in secrets], dtype=torch.float64)
    cosines = (measured[:, SKETCH_SIZE:] / (LENGTH * _DIRECTION_LENGTH)).clamp(-1, 1)
    products = cosines * lengths[:, None] * norms(directions).cpu()
    return Masked(lengths, directions, products, measured[:, :SKETCH_SIZE])


def _judge(
    rule: Rule,
    context: Context,
    directions: Tensor,
    measured: Tensor,
    secrets: Sequence[Secret],
    fewest: int,
) -> tuple[Verdict, np.ndarray, float]:
    """The verdict as it is carried out, with its whole weights and their unit."""
    if not secrets:
        return Verdict.of(torch.zeros(0)), np.zeros(0, np.int64), 0.0
    verdict, step = decide(rule, _masked(measured, secrets, directions), context)
    if step is not None:
        raise RefusedError(f"{rule.name} returns a step, which no private round can take")
    lengths = np.array([secret.length for secret in secrets])
    demands = np.array([max(fewest, secret.fewest) for secret in secrets])
    wanted = (verdict.weights * verdict.scales).cpu().numpy() * lengths
    weights, unit = whole_weights(wanted, demands)
    verdict = replace(verdict, scores=verdict.scores.cpu())
    scales = ratio(torch.from_numpy(weights * unit / lengths), verdict.weights)
    return replace(verdict, scales=scales), weights, unit


def _for_all(verdict: Verdict, rows: Sequence[int], refused: Mapping[int, str]) -> Verdict:
    """With a score of 0 for each share that the rule never saw."""
    everyone = range(len(rows) + len(refused))
    scores, scales = torch.zeros(2, len(everyone), dtype=torch.float64)
    scores[rows], scales[rows] = verdict.scores, verdict.scales
    reasons = {**dict(zip(rows, verdict.reasons, strict=True)), **refused}
    found = dict(zip(rows, verdict.findings, strict=False))
    findings = [found.get(row, UNSEEN) for row in everyone] if found else []
    return Verdict(scores, scales, [reasons[row] for row in everyone], findings)
