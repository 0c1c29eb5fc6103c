"""The auditor's half of a private audit. It sees the masks, and never a share.

Of each update it learns the length, and the products with the directions that it asked for.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from strategies.audit.auditor import Auditor
from strategies.audit.backend import Tensors
from strategies.audit.messages import Answer, AuditRequest, read_sizes
from strategies.private import directions, length_check, questions
from strategies.private.contributors import MOST_DEVICES, largest_part, require_contributors
from strategies.private.keys import Keyring
from strategies.private.keystream import Keystream
from strategies.private.measuring import SKETCH_SIZE, Read, measure, weighted_total
from strategies.private.opening import open_seals
from strategies.private.sealing import SEALED_WORDS, Occasion, Secret
from strategies.private.shares import LENGTH
from strategies.private.weighing import weighed
from strategies.protocol.admission import check_form
from strategies.protocol.packets import Packet, RefusedError, digest, prefixed, under
from strategies.rules import CannotAggregateError
from strategies.rules.composition import options_of
from strategies.rules.numerics.arithmetic import norms
from strategies.rules.updates import Masked

STRETCH = 1.25
"""How much longer than it should be an update may look."""

_SHORTEST = 0.5  # of its length. A share of zeros would count as a contributor, and hide nobody
_ANY_ROUND = 2**31


@dataclass(frozen=True)
class PrivateAuditor:
    """Answers the two requests of a round: for the directions, and for the verdict.

    The first leaves its training in the auditor's memory for the second. On a GPU, or on other
    threads, the same arithmetic need not give the same bits again.

    Attributes:
        auditor: The rule, its memory and the root data.
        keys: The auditor's own, and its roster.
        fewest: The fewest devices that it lets carry a step.
        most_rounds: How many it ever audits.
    """

    auditor: Auditor
    keys: Keyring
    fewest: int
    most_rounds: int

    def answer(self, packet: Packet) -> Packet:
        """The reply to either request."""
        if "private" not in (header := packet.header):
            raise RefusedError("this auditor is private, and the server is not")
        devices, request = header["devices"], AuditRequest.unpack(packet)
        if not 0 < len(devices) <= MOST_DEVICES or devices != sorted(set(devices)):
            raise RefusedError(f"the request must list up to {MOST_DEVICES:,} devices, each once")
        occasion = Occasion(header["run"], request.round, request.model)
        asked = questions.question(request.round, occasion.model_digest)
        last = self.auditor.memory.load(self._key, _ANY_ROUND)
        kept = dict(last) if questions.is_repeated(asked, last) else asked
        if header["private"] == "directions":
            return self._directions(packet, occasion, kept)
        if "begun" not in kept or not torch.equal(kept["begun"].cpu(), _identity(packet)):
            raise RefusedError("it has named no directions for these shares")
        self.auditor.memory.save(self._key, request.round, asked)
        return self._verdict(packet, occasion, kept)

    def _directions(self, packet: Packet, occasion: Occasion, kept: Tensors) -> Packet:
        """The directions, and each mask's padded sketch."""
        devices, seals = packet.header["devices"], _shares(packet, seals=SEALED_WORDS)["seals"]
        if "directions" not in kept:
            questions.count_audit(self.keys.ledger, self.most_rounds)
            _, root, context = self.auditor.open(packet, kept)
            noise = directions.hide_examples(root, self._secret)
            wanted = self.auditor.rule.directions(context)
            kept["directions"] = directions.in_whole_numbers(wanted, noise, self._secret)
        whole, sketch = kept["directions"].cpu(), bytes.fromhex(packet.header["sketch"])
        secrets, _ = open_seals(occasion, devices, seals, self.keys, "sketch")
        found = np.zeros((len(devices), SKETCH_SIZE + len(whole)), np.int32)
        shape = len(secrets), occasion.model.layout.size
        found[list(secrets)] = measure(_masks(list(secrets.values())), shape, whole.numpy(), sketch)
        sketches, products = (
            torch.from_numpy(own.copy()) for own in np.hsplit(found, [SKETCH_SIZE])
        )
        for row, own in secrets.items():
            sketches[row] = torch.from_numpy(
                length_check.padded(found[row, :SKETCH_SIZE], own.seed, sketch)
            )
        kept |= {"begun": _identity(packet), "products": products}
        self.auditor.memory.save(self._key, occasion.round, kept)
        return Packet({}, {"sketches": sketches} | ({"directions": whole} if len(whole) else {}))

    def _verdict(self, packet: Packet, occasion: Occasion, kept: Tensors) -> Packet:
        """The verdict, with the weighted sum of the masks unless that would single anyone out."""
        header, rule = packet.header, self.auditor.rule
        devices, fewest = header["devices"], max(self.fewest, header["fewest"])
        widths = {"mixed": length_check.MIXED_SIZE, "products": len(kept["directions"])}
        shares = _shares(packet, seals=SEALED_WORDS, **widths)
        secrets, refused = open_seals(occasion, devices, shares["seals"], self.keys, "sum")
        refused |= _of_wrong_length(secrets, shares["mixed"], bytes.fromhex(header["sketch"]))
        secrets = {row: own for row, own in secrets.items() if row not in refused}

        request, root, context = self.auditor.open(packet, kept)
        sizes = read_sizes(request.rows, devices, float(largest_part(fewest)))
        context = replace(context, devices=devices, sizes=sizes)
        noise = directions.hide_examples(root, self._secret)
        products = shares["products"] + kept["products"].cpu()
        updates = _masked(products, secrets, rule.directions(context), noise)
        verdict, weights, unit = weighed(rule, context, updates, secrets, refused, fewest)
        self.auditor.remember(request.round)
        asked = replace(request, uploads=dict.fromkeys(devices, Packet()))
        reply = asked.pack_answer(Answer(verdict, [True] * len(devices)), options_of(rule))
        try:
            require_contributors(weights.tolist(), fewest)
        except CannotAggregateError as obstacle:
            return reply.with_header({"withheld": str(obstacle)})
        read, size = _masks(list(secrets.values())), request.model.layout.size
        masks = torch.from_numpy(weighted_total(read, size, weights[list(secrets)].tolist()))
        # The devices' own would give their data away.
        buffers = {n: b.cpu() for n, b in root.buffers().items()} if request.model.buffers else {}
        return Packet(
            {**reply.header, "whole-weights": weights.tolist(), "unit": unit / LENGTH},
            {"masks": masks, **prefixed("buffer", buffers)},
        )

    @property
    def _key(self) -> str:
        return f"{self.auditor.name}-begun"

    @property
    def _secret(self) -> bytes:
        """It outlasts the run, so that new runs give the server nothing new to average over."""
        return self.keys.secret_key().private_bytes_raw()


def _identity(packet: Packet) -> Tensor:
    """What both requests of a round must have in common."""
    header = {key: packet.header[key] for key in ("run", "devices", "sketch")}
    return questions.as_tensor(digest({"seals": under("shares", packet.tensors)["seals"]}, header))


def _shares(packet: Packet, **widths: int) -> dict[str, Tensor]:
    shares, count = under("shares", packet.tensors), len(packet.header["devices"])
    check_form(shares, {name: ((count, n), torch.int32) for name, n in widths.items()})
    return shares


def _masks(secrets: list[Secret]) -> Read:
    streams = [Keystream(secret.seed) for secret in secrets]
    return lambda row, columns: streams[row].words(columns.stop - columns.start)


def _of_wrong_length(secrets: Mapping[int, Secret], mixed: Tensor, sketch: bytes) -> dict[int, str]:
    found = {}
    for row, secret in secrets.items():
        stretch = length_check.length_of(mixed[row].numpy(), secret.seed, sketch) / LENGTH
        if stretch > STRETCH:
            found[row] = "its share is too long, wraps around, or has a false deal"
        elif stretch < _SHORTEST:
            found[row] = "its share is too short"
    return found


def _masked(products: Tensor, secrets: Mapping[int, Secret], asked: Tensor, noise: float) -> Masked:
    claimed = [secrets[row].length if row in secrets else 0 for row in range(len(products))]
    lengths = torch.tensor(claimed, dtype=torch.float64)
    cosines = (products.double() / (LENGTH * directions.LENGTH)).clamp(-1, 1)
    return Masked(lengths, asked, cosines * lengths[:, None] * norms(asked).cpu(), noise)
