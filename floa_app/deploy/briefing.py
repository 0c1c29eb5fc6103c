"""The server's half of the survey: ask, compare, propose, and tell each site how it stands."""

import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from floa_app.assembly.proposal import proposal_for
from floa_app.data.survey import comparing
from floa_app.data.survey.answer import Answer
from floa_app.data.survey.comparing import Survey
from floa_app.deploy.link import NOTICE, PROPOSAL, SURVEY, Link
from floa_app.deploy.notices import Notice
from floa_app.deploy.party import PROPOSAL_FILE, Party
from floa_app.deploy.site_survey import LARGEST_ANSWER, as_packet, content_of
from floa_app.deploy.trouble import Trouble
from floa_app.support.files import read_json, write_json
from floa_app.support.spreadsheets import one_line
from strategies.flower.exchange import LATE
from strategies.flower_internals.gate import ReplyLimit
from strategies.protocol.packets import Failure, Packet, RefusedError, Reply

ANSWERS = ReplyLimit.for_model(LARGEST_ANSWER, 1)

_TO_MEND = "mend its data, or if that is right, list the column under `confirmed` in party.toml"


class Briefing:
    """Keeps track of which sites may train."""

    def __init__(self, link: Link) -> None:
        self._link, self._path = link, link.party.folder / comparing.FILE
        self.start = secrets.token_hex(8)
        self.survey = Survey({})
        if self._path.exists():  # so that a site is also compared with those that are away
            self.survey = Survey.of_record(read_json(self._path, comparing.FORMAT_VERSION))
        self._answered: dict[str, int] = {}
        """By name, the node that has answered since the server started."""
        self._proposed_to: dict[str, int] = {}
        self._told: dict[str, Notice] = {}
        self._news: dict[str, Notice] = {}

    def propose(self, fewest: int) -> None:
        """Survey the sites until `fewest` are in order, and store the proposal."""
        link = self._link
        ANSWERS.write(link.party.folder)
        link.wait_until(lambda devices, _: len(devices) >= fewest)
        while (count := len(self.cleared(link.online("device")))) < fewest:
            link.pause(f"Waiting: {count} devices are in order, and a run needs {fewest}")
        rows = {name: own.rows for name, own in link.party.roster().active("device").items()}
        proposal = proposal_for(link.party.as_the_operator_gave_it(), self.survey, rows)
        write_json(link.party.folder / PROPOSAL_FILE, proposal.as_record())
        link.party = Party(link.party.folder)
        chosen = " ".join(f"{key}={value}" for key, value in proposal.settings.items())
        link.say(f"Proposed from the answers of {len(self.survey.answers)} sites: {chosen}")

    def cleared(self, devices: Collection[str]) -> list[str]:
        """Those of these connected devices that may train. A new or held one is asked first."""
        if not self._link.party.settings.data.survey:
            self.flush(devices)
            return list(devices)
        held = self.survey.held_back
        asked = [own for own in devices if not self._has_answered(own) or own in held]
        failures = self._ask(asked) if asked else {}
        held = {
            name: f"{why}; {_TO_MEND}" for name, why in self.survey.held_back.items()
        } | failures
        for name in devices:
            if name in held:
                self._hold_back(name, held[name])
            elif self._standing(name).state == "held back":
                self._link.say(f"{name} is no longer held back.")
                self._news[name] = Notice(round=self._link.round)
        self.flush(devices)
        return [own for own in devices if own not in held]

    def hand_out_proposal(self, names: Iterable[str]) -> None:
        """To those of these connected nodes that may lack it."""
        link = self._link
        lacking = [own for own in names if self._proposed_to.get(own) != link.node_of(own)]
        if lacking and (proposal := link.party.proposal):
            request = as_packet(proposal).with_header(self._envelope)
            for name, reply in link.ask(PROPOSAL, request, lacking):
                if isinstance(reply, Packet):
                    self._proposed_to[name] = link.node_of(name)

    def note_round(self, lines: Iterable[Mapping[str, Any]], skipped: str) -> None:
        """From a round's lines of the audit log: who is to be told what, and asked again."""
        names = {
            own.device: name for name, own in self._link.party.roster().active("device").items()
        }
        for line in (own for own in lines if own["device"] in names):
            name = names[line["device"]]
            if line["reason"].endswith((Trouble.CHANGED, Trouble.AGREEMENT)):
                self._answered.pop(name, None)
                self._proposed_to.pop(name, None)
            if notice := Notice.after(line, skipped):
                self._news[name] = notice

    def flush(self, devices: Collection[str]) -> None:
        """Tell these connected devices what is new to them. A silent one would not hear it."""
        link = self._link
        requests = {
            name: Packet({**self._envelope, "start": self.start, **own.model_dump()})
            for name, own in self._news.items()
            if name in devices
            and own.is_news_after(self._told.get(name, Notice()))
            and not any(late.reason in own.why for late in LATE)
        }
        for name, _ in link.exchange(NOTICE, requests) if requests else ():
            self._told[name] = self._news[name]

    @property
    def _envelope(self) -> dict[str, Any]:
        return {"agreement": self._link.party.first_agreement}

    def _standing(self, name: str) -> Notice:
        return self._news.get(name, Notice())

    def _has_answered(self, name: str) -> bool:
        return self._answered.get(name) == self._link.node_of(name)

    def _hold_back(self, name: str, why: str) -> None:
        if (
            notice := Notice(state="held back", why=why[:10_000], round=self._link.round)
        ).is_news_after(self._standing(name)):
            self._news[name] = notice
            self._link.say(one_line(f"Warning: {name} is held back: {why}."))

    def _ask(self, names: Collection[str]) -> dict[str, str]:
        """Renew their answers, and return by name why one gave none."""
        link, failures = self._link, {}
        active = link.party.roster().active("device")
        answers = {name: own for name, own in self.survey.answers.items() if name in active}
        for name, reply in link.ask(SURVEY, Packet(self._envelope), names, ANSWERS):
            try:
                answers[name], self._answered[name] = _answer_in(reply), link.node_of(name)
            except RefusedError as error:
                failures[name] = f"it gave no answer to the survey: {error}"
                self._answered.pop(name, None)
        if answers != self.survey.answers:
            self.survey = Survey(dict(sorted(answers.items())))
            write_json(self._path, self.survey.as_record())
        return failures


def _answer_in(reply: Reply) -> Answer:
    if isinstance(reply, Failure):
        raise RefusedError(reply.reason)
    try:
        return Answer.model_validate_json(content_of(reply))
    except (ValidationError, KeyError, TypeError):
        raise RefusedError("what it sent is malformed") from None
