"""A site's half of the survey: its answer, and its check of what the server proposes."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from floa_app.assembly.privacy import build_budget
from floa_app.assembly.proposal import Proposal
from floa_app.assembly.survey import describe
from floa_app.data.cache import fingerprint
from floa_app.data.names import names_in
from floa_app.data.survey.answer import Answer
from floa_app.data.survey.counting import Counting, NoisyCounting
from floa_app.data.survey.describing import MakeCounting
from floa_app.deploy.party import PROPOSAL_FILE, Config, Party
from floa_app.deploy.trouble import Trouble, TroubleError
from floa_app.parties.accounts import AccountFile, pay
from floa_app.parties.secrecy import ACCOUNT
from floa_app.runs.finish_file import file_hash
from floa_app.support.errors import InputError, blame
from floa_app.support.files import read_json, write_json
from strategies.private.keys import SEED_SIZE
from strategies.private.keystream import Keystream
from strategies.protocol.packets import Packet, canonical

FORMAT_VERSION = 1
FILE = "survey-answer.json"
LARGEST_ANSWER = 1 << 22


def as_packet(content: Mapping[str, Any]) -> Packet:
    """JSON that may be too long for a header."""
    return Packet(
        {}, {"json": torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)}
    )


def content_of(packet: Packet) -> bytes:
    """The JSON in a packet of `as_packet`."""
    return packet.tensors["json"].numpy().tobytes()


def data_of(party: Party, config: Config) -> Path:
    """Where the node's data lies."""
    if not config.data:
        raise InputError(f"{party.folder / 'party.toml'} must name this node's data")
    if not (path := party.folder / config.data).exists():
        raise InputError(f"data {path}: it does not exist")
    return path


def exact_answer(party: Party, counting: MakeCounting | None = None) -> Answer:
    """The site's answer, made anew. Without `counting` it has no noise, and nothing is stored."""
    config, known = party.config, None if party.is_surveyed else party.schema
    with blame(f"data {(path := data_of(party, config))}"):
        settings = party.as_the_operator_gave_it().changed(decimal=config.decimal)
        found = describe(settings, path, known, counting)
    return found.model_copy(update={"confirmed": names_in(config.confirmed)})


def answer_of(party: Party, is_sent: bool) -> Answer:
    """What the site sends. It is kept until the data changes, since noise is paid for each time."""
    path, state = party.folder / FILE, state_of(party)
    kept = _kept(party)
    if kept.get("data") != state:
        answer = exact_answer(party, _paid_noise(party)).model_dump(exclude_defaults=True)
        if len(json.dumps(answer)) > LARGEST_ANSWER:
            raise InputError(
                f"its answer to the survey has over {LARGEST_ANSWER:,} bytes; set ignore-columns"
            )
        kept = {"format-version": FORMAT_VERSION, "data": state, "sent": False, "answer": answer}
        write_json(path, kept)
    if is_sent and not kept["sent"]:
        write_json(path, kept | {"sent": True})
    return Answer.model_validate(kept["answer"] | {"confirmed": names_in(party.config.confirmed)})


def require_surveyed(party: Party) -> None:
    """Raise unless the server has been told of the data as it is now."""
    kept = _kept(party)
    if not kept.get("sent") or kept["data"] != state_of(party):
        raise TroubleError(Trouble.CHANGED)


def _kept(party: Party) -> dict[str, Any]:
    """The site's last answer, and the state of the data that it is of. Empty if it has none."""
    path = party.folder / FILE
    return read_json(path, FORMAT_VERSION) if path.exists() else {}


def take_proposal(party: Party, request: Packet) -> None:
    """Store the server's proposal, if it is plain data within its limits."""
    if not party.is_surveyed:
        raise InputError("this federation's preprocessing comes from its schema.json")
    proposal = Proposal.model_validate_json(content_of(request))
    proposal.check(party.as_the_operator_gave_it())
    if proposal.as_record() != party.proposal:
        write_json(party.folder / PROPOSAL_FILE, proposal.as_record())


def state_of(party: Party) -> str:
    """Changes with the data's content, and with what says how to read it."""
    path = data_of(party, party.config)
    how = {
        "decimal": party.config.decimal,
        **party.as_the_operator_gave_it().data.model_dump(mode="json"),
    }
    return hashlib.sha256(
        canonical(how | {"content": _content(path, fingerprint([path]))})
    ).hexdigest()


@lru_cache(maxsize=1)
def _content(path: Path, stamp: str) -> str:
    return stamp if path.is_dir() else file_hash(path)


def _paid_noise(party: Party) -> MakeCounting | None:
    if not (budget := build_budget(party.settings)):
        return None

    def counting(counts: int) -> Counting:
        if pay(AccountFile(party.folder / ACCOUNT), budget, cost := budget.for_a_survey()) is None:
            raise TroubleError(Trouble.SPENT)
        draws = Keystream(secrets.token_bytes(SEED_SIZE))
        return NoisyCounting(cost.multiplier * counts**0.5, budget.spare_delta / counts, draws)

    return counting
