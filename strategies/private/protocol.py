"""The private protocol. The server's half of its audit is here: two exchanges, then the step."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from strategies.audit.auditor import Auditor
from strategies.audit.messages import Answer, AuditRequest
from strategies.audit.protocol import AskAuditors, Encode, Replies, RoundProtocol, valid_replies
from strategies.audit.root import RootTraining
from strategies.private import length_check, questions
from strategies.private.auditor import PrivateAuditor
from strategies.private.contributors import (
    FEWEST,
    MOST_DEVICES,
    are_whole_weights,
    largest_part,
    require_contributors,
    require_fewest,
)
from strategies.private.directions import hide_examples
from strategies.private.keys import Keyring
from strategies.private.measuring import SKETCH_SIZE, measure, weighted_total
from strategies.private.sealing import Occasion
from strategies.private.shares import Masker, Parts, admit_share, unmasked
from strategies.protocol.admission import admit_all, check_buffers, check_form, forms_of
from strategies.protocol.buffers import Buffers
from strategies.protocol.encodings import encode_upload
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import (
    Failure,
    Packet,
    RefusedError,
    Reply,
    prefixed,
    printable,
    under,
)
from strategies.protocol.spool import Spool
from strategies.protocol.updates import Admitted
from strategies.results import RoundResult
from strategies.rules import CannotAggregateError, Rule
from strategies.rules.updates import MOST_DIRECTIONS


@dataclass(frozen=True)
class Private(RoundProtocol):
    """Secure aggregation: the server gets masked updates, and the auditor only the masks' seeds.

    Attributes:
        keys: This party's keys and secret draws.
        fewest: The fewest devices that this party lets carry a step.
        most_directions: The server measures along no more, since the devices' guards count on it.
        most_rounds: How many the auditor ever audits.
    """

    keys: Keyring
    fewest: int = FEWEST
    most_directions: int = MOST_DIRECTIONS
    most_rounds: int = questions.MOST_ROUNDS

    always_audited = True
    allows_repeats = False  # two steps that shared one update would help to isolate it
    reply_models = MOST_DIRECTIONS // 2 + 1  # a direction takes two bytes for each value

    def __post_init__(self) -> None:
        require_fewest(self.fewest)

    @property
    def largest_share(self) -> float:
        return float(largest_part(self.fewest))

    def check_rule(self, rule: Rule) -> None:
        if not rule.needs.runs_privately:
            where = " in its own judge or aggregate" if rule.declared.runs_privately else ""
            raise ValueError(
                f"{rule.name} reads the updates' values{where}, and a private round masks them; "
                "fedavg, fltrust and fl-oa-cone can run privately, as can subclasses that "
                "override weigh in place of judge"
            )

    def check_count(self, count: int) -> None:
        if not self.fewest <= count <= MOST_DEVICES:
            raise CannotAggregateError(
                f"private needs from {self.fewest} (fewest-contributors) to {MOST_DEVICES:,} "
                f"devices in a round, not {count}"
            )

    def check_key(self, is_auditor: bool) -> None:
        if is_auditor:
            self.keys.secret_key()
            self.keys.roster(())
        else:
            self._masker(0)

    def count_evaluation(self) -> None:
        questions.count_evaluation(self.keys.ledger, self.most_rounds)

    def may_show_training(self, root: RootTraining) -> bool:
        return not hide_examples(root, self.keys.secret_key().private_bytes_raw())

    def _masker(self, device: int) -> Masker:
        return Masker(self.keys.public_key(), self.keys.signing_key(device), self.fewest)

    def encoder(self, round_: int, model: GlobalModel) -> Encode:
        occasion = Occasion(self.keys.run, round_, model)

        def encode(update: Tensor, buffers: Buffers, device: int) -> Reply:
            try:
                draws = self.keys.draw("masking", round_, device)
                return self._masker(device).mask(update, occasion, device, draws)
            except RefusedError as error:
                return Failure(f"it cannot mask its update: {error}")

        return encode

    def revealed(self, round_: int, model: GlobalModel, replies: Replies) -> Replies:
        occasion, key = Occasion(self.keys.run, round_, model), self.keys.secret_key()
        return (
            (
                device,
                encode_upload(unmasked(reply, occasion, device, key), model.buffers, "float32"),
            )
            for device, reply in replies
            if isinstance(reply, Packet)
        )

    def admit(self, replies: Replies, model: GlobalModel, spool: Spool | None) -> Admitted:
        return admit_all(replies, model.to("cpu"), spool=spool, admit=admit_share)

    def consult(
        self, rule: Rule, round_: int, updates: Admitted, ask: AskAuditors, result: RoundResult
    ) -> Answer:
        def read(row: int, columns: slice) -> np.ndarray:
            return updates.row(row)[columns].numpy().view(np.uint32)

        size = result.model.layout.size
        request = AuditRequest(round_, rule.name, result.model, {}, rows=result.rows)
        # Drawn only now, when no device can change its share or its deal any more.
        sketch = self.keys.draw("sketch", round_)
        about = {"run": self.keys.run, "devices": updates.devices, "sketch": sketch.hex()}
        common = request.pack().with_header({**about, "fewest": self.fewest})
        ends = [Parts.of(updates.row(k)[size:].clone()) for k in range(len(updates))]
        seals = np.stack([own.seal for own in ends])

        first = _with_shares(common, "directions", seals=seals)
        named = partial(self._read_directions, (len(updates), size))
        ((directions, of_masks),) = valid_replies(ask, first, named, result).values()
        result.directions = len(directions)
        measured = measure(read, (len(updates), size), directions, sketch)
        sketches, products = np.hsplit(measured, [SKETCH_SIZE])
        pairs = zip(sketches + of_masks, ends, strict=True)
        mixed = np.stack([length_check.mixed(whole, own.deal, sketch) for whole, own in pairs])

        second = _with_shares(common, "verdict", seals=seals, mixed=mixed, products=products)
        reader = partial(_read_verdict, replace(request, uploads=updates.packets))
        ((name, (answer, reply)),) = valid_replies(ask, second, reader, result).items()
        result.verdicts = {name: reply.header}
        result.record(updates.devices, answer.verdict)
        if withheld := reply.header.get("withheld"):
            raise CannotAggregateError(printable(withheld))
        require_contributors(weights := reply.header["whole-weights"], self.fewest)
        total = weighted_total(read, size, weights) + reply.tensors["masks"].numpy()
        step = torch.from_numpy(total * reply.header["unit"]).float()
        return replace(answer, step=step, buffers=under("buffer", reply.tensors))

    def answer(self, auditor: Auditor, packet: Packet) -> Packet:
        return PrivateAuditor(auditor, self.keys, self.fewest, self.most_rounds).answer(packet)

    def _read_directions(
        self, shape: tuple[int, int], reply: Packet
    ) -> tuple[np.ndarray, np.ndarray]:
        """Them, and the masks' sketches. Their number bounds what the auditor learns."""
        (count, size), tensors, most = shape, dict(reply.tensors), self.most_directions
        found = tensors.pop("directions", torch.zeros(0, size, dtype=torch.int16))
        if found.dtype != torch.int16 or found.shape[1:] != (size,) or len(found) > most:
            raise RefusedError(f"it must ask for at most {most} directions of the model")
        check_form(tensors, {"sketches": ((count, SKETCH_SIZE), torch.int32)})
        return found.numpy(), tensors["sketches"].numpy()


def _with_shares(common: Packet, wanted: str, **shares: np.ndarray) -> Packet:
    tensors = {name: torch.from_numpy(own.copy()) for name, own in shares.items()}
    header = {**common.header, "private": wanted}
    return Packet(header, {**common.tensors, **prefixed("shares", tensors)})


def _read_verdict(request: AuditRequest, reply: Packet) -> tuple[Answer, Packet]:
    answer, model = request.read_answer(reply), request.model
    if not reply.header.get("withheld"):
        unit = reply.header.get("unit")
        if not are_whole_weights(reply.header.get("whole-weights"), len(request.uploads)) or not (
            isinstance(unit, float) and 0 < unit < math.inf
        ):
            raise RefusedError("the verdict's whole weights are malformed")
        masks = {"masks": ((model.layout.size,), torch.int32)}
        check_form(reply.tensors, masks | forms_of(prefixed("buffer", model.buffers)))
        check_buffers(under("buffer", reply.tensors), model.to("cpu"))
    return answer, reply
