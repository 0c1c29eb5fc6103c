"""A real node: one device or one auditor. It trusts no request, and reads no run config.

Only the fields that are put together here leave it, and of a failure only a `Trouble`.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from logging import INFO, WARNING
from pathlib import Path
from typing import Any

from flwr.common import log
from pydantic import BaseModel, Field

from floa_app.data.cache import fingerprint
from floa_app.deploy import notices, site_survey
from floa_app.deploy.assembly import assemble_party
from floa_app.deploy.draws import secret_seed_of
from floa_app.deploy.figures import ALONE, Report
from floa_app.deploy.party import FIGURES, PROPOSAL_FILE, RELEASE, Config, Party
from floa_app.deploy.pieces import Gathering
from floa_app.deploy.receiving import Receiver
from floa_app.deploy.signatures import SIGN, has_noted, note_signed
from floa_app.deploy.trouble import Trouble, TroubleError, told_as
from floa_app.parties.accounts import SPENT, AccountFile, rounds_left
from floa_app.parties.disk_store import FORMAT_VERSION, DiskStore
from floa_app.parties.experiment import CLEANSE, ERRAND, Experiment
from floa_app.parties.secrecy import ACCOUNT, Real
from floa_app.runs import measures
from floa_app.runs.exposure import ADVICE
from floa_app.runs.folder import RunFolder
from floa_app.runs.model_file import ModelFile
from floa_app.settings.checking import validate_as
from floa_app.support.files import write_json
from floa_app.support.spreadsheets import one_line
from strategies.audit import signing
from strategies.private import ledger
from strategies.private.keys import read_signing_key
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, printable, under
from strategies.protocol.spool import Spool

_MOST_QUESTIONS = 40


class _Envelope(BaseModel):
    experiment: str = Field(pattern=r"^[0-9a-f]{16}$")  # it names a folder
    round: int = Field(ge=1, lt=2**31)
    checkpoints: list[int]
    rewinds: list[int]
    """The round that the server went on from, at each of its starts."""


class _BudgetQuery(BaseModel):
    rounds: int = Field(ge=0, lt=2**31)
    experiment: str = ""


class _Delivery(BaseModel):
    number: int = Field(ge=1, lt=2**31, alias="model-version")
    signatures: dict[str, Any] = Field(max_length=15)


class DeployedNode:
    """The party whose folder the node's own config names."""

    def __init__(self, node_config: Mapping[str, Any]) -> None:
        if "party" not in node_config:
            raise TroubleError(Trouble.NOT_STARTED)
        self._party = Party(Path(node_config["party"]))
        self._config = validate_as(
            Config, {k: v for k, v in node_config.items() if k != "party"}, "key"
        )
        self._gathering = Gathering(Spool(self._party.folder / "flwr"))
        self._loaded: tuple[str, Experiment] | None = None

    def train(self, request: Packet) -> Packet:
        """This device's update, from the request's model."""
        experiment, store, model = self._open(request, "device")
        if self._party.settings.data.survey:
            with told_as(Trouble.DATA):
                site_survey.require_surveyed(self._party)
        if notices.standing(self._party.folder).get("start", 0) not in (
            0,
            request.header.get("start"),
        ):
            (self._party.folder / notices.FILE).unlink()  # the server has started again since
        with told_as(Trouble.KEYS):  # before it pays for a round that it could not send
            experiment.protocol.check_key(is_auditor=False)
        if experiment.learner.budget:
            with told_as(Trouble.STATE):
                self._account.read()
        devices = _as_far_as_allowed(experiment, request).make_devices(store)
        (reply,) = devices.train(request.header["round"], model, [self._config.device]).values()
        if isinstance(reply, Failure):
            raise TroubleError(Trouble.SPENT if reply.reason == SPENT else Trouble.UNMASKABLE)
        return reply

    def tell_budget(self, request: Packet) -> Packet:
        """The ε that this device has spent, and for how many of the `rounds` it can still pay.

        Without noise, its guard decides that.
        """
        self._require_agreement(request, "device")
        with told_as(Trouble.ENVELOPE):
            query = validate_as(_BudgetQuery, request.header, "field")
        experiment = replace(self._experiment(), secrecy=Real(self._party.folder, query.experiment))
        left, epsilon = query.rounds, 0.0
        if guard := _as_far_as_allowed(experiment, request).guard_of(self._config.device):
            left = min(left, guard.rounds_left())
            if objection := guard.objection():
                log(WARNING, "This device takes no part, since %s; %s", objection, ADVICE)
        if budget := experiment.learner.budget:
            cost = experiment.learner.cost(len(experiment.split.devices[self._config.device]))
            left = rounds_left(self._account, budget, cost, left)
            epsilon = budget.epsilon_of(spent) if (spent := self._account.read()) else 0.0
        return Packet({"rounds-left": left, "epsilon": epsilon})

    def answer_survey(self, request: Packet) -> Packet:
        """This site's counts."""
        self._require_agreement(request, "device", is_first=True)
        if not self._party.settings.data.survey:
            raise TroubleError(Trouble.AGREEMENT)
        answer = site_survey.answer_of(self._party, is_sent=True)
        return site_survey.as_packet(answer.model_dump(exclude_defaults=True))

    def take_proposal(self, request: Packet) -> Packet:
        """Check and store the preprocessing and the recipe that the server proposes."""
        self._require_agreement(request, self._config.role, is_first=True)
        site_survey.take_proposal(self._party, request)
        return Packet()

    def take_notice(self, request: Packet) -> Packet:
        """Log how this site stands with the server, and keep that for `floa status`."""
        self._require_agreement(request, "device", is_first=True)
        notice = validate_as(notices.Notice, request.header, "field")
        log(INFO if notice.state == "ok" else WARNING, "%s", notice)
        notices.keep(self._party.folder, notice, printable(request.header["start"]))
        return Packet()

    def vote(self, request: Packet) -> Packet:
        """Whether this site's validation rows prefer the request's `earlier` model."""
        experiment, _, last = self._open(request, "device")
        earlier = GlobalModel.unpack(Packet(request.header, under("earlier", request.tensors)))
        receiver, place = Receiver(self._party, self._config, experiment), experiment.device
        return Packet(
            {"prefers": self._may_tell() and receiver.prefers(earlier.to(place), last.to(place))}
        )

    def take_model(self, request: Packet) -> Packet:
        """Keep a finished model, and report its figures on this site's test rows."""
        experiment, _, model = self._open(request, "device")
        with told_as(Trouble.ENVELOPE):
            about = validate_as(_Delivery, request.header, "field")
        receiver = Receiver(self._party, self._config, experiment)
        site = receiver.receive(model.to(experiment.device), about.number, about.signatures)
        return Packet(
            {"report": Report.of(site).model_dump(by_alias=True)} if self._may_tell() else {}
        )

    def _may_tell(self) -> bool:
        """Whether it answers one more question about its test or validation rows."""
        path, name = self._party.folder / "questions.sqlite", site_survey.state_of(self._party)
        if (
            self._party.settings.defence.privacy_epsilon
            or ledger.spent(path).get(name, 0) >= _MOST_QUESTIONS
        ):
            return False
        ledger.spend(path, name, 1)
        return True

    def audit(self, request: Packet) -> Packet:
        """This auditor's signed answer, to a request whose earlier pieces `gather` has kept."""
        experiment, store, _ = self._open(request, "auditor")
        with told_as(Trouble.KEYS):
            seed = secret_seed_of(self._party.folder, request.header["experiment"])
            experiment.protocol.check_key(is_auditor=True)
        request, spool = self._gathering.whole(request), self._gathering.spool
        try:
            experiment = replace(experiment, seed=seed)
            if (errand := request.header.get(ERRAND)) in (SIGN, CLEANSE):
                return self._signed(self._about_a_model(errand, experiment, request), request)
            verdict = experiment.audit(store, request, 0, spool)
            fresh = {"reinstated": own} if (own := request.header.get("reinstated")) else {}
            return self._signed(verdict.with_header(fresh), request)
        finally:
            self._gathering.clear()

    def _about_a_model(self, errand: str, experiment: Experiment, request: Packet) -> Packet:
        """A cleansed model, or the hash of one. An auditor that cleanses signs only its own."""
        folder, model = self._party.folder, GlobalModel.unpack(request)
        digest_of, is_first = ModelFile(experiment, RunFolder(folder)).hash, not self._config.device
        if errand == CLEANSE:
            if not is_first:
                return Packet()
            experiment.protocol.count_evaluation()
            digest = digest_of(model := experiment.cleansed(model))
            note_signed(folder, f"cleansed {digest}", digest)
            return model.pack()
        digest, number = digest_of(model), int(request.header["model-version"])
        if experiment.cleanser and is_first and not has_noted(folder, f"cleansed {digest}"):
            raise TroubleError(Trouble.NOT_CLEANSED)
        note_signed(folder, f"{request.header['experiment']} {number}", digest)
        return Packet({"model": digest, "model-version": number})

    def gather(self, piece: Packet) -> Packet:
        """Keep one piece of a request that is too large for one message."""
        self._check(piece, "auditor")
        self._gathering.add(piece)
        return Packet()

    def evaluate(self, request: Packet) -> Packet:
        """The model's listed figures on the root data. A task's own metrics stay here."""
        experiment, _, model = self._open(request, "auditor")
        experiment.protocol.count_evaluation()
        evaluator = measures.evaluator_of(experiment)
        if request.header.get(ERRAND) == ALONE and experiment.cleanser:
            inputs, targets = experiment.root_examples()
            outputs = experiment.cleanser.cross_validated(
                inputs, targets, evaluator.recipe.mean_loss
            )
            measured = evaluator.figures(outputs, targets)
        else:
            measured = evaluator(model.to(experiment.device))
        figures = {
            f"root-{name}": float(measured[name])
            for name in FIGURES
            if measured.get(name) is not None
        }
        return self._signed(Packet({"evaluation": figures}), request)

    @property
    def _account(self) -> AccountFile:
        return AccountFile(self._party.folder / ACCOUNT)

    def _require_agreement(self, request: Packet, role: str, is_first: bool = False) -> None:
        """`is_first` is for the requests that may come before a proposal."""
        self._party = Party(self._party.folder)  # its owner may have changed its files
        with told_as(Trouble.RELEASE):
            request.check_version()
        if not (agreement := str(request.header.get("agreement"))).startswith(RELEASE):
            raise TroubleError(Trouble.RELEASE)
        if self._config.role != role:
            raise TroubleError(Trouble.IS_AN_AUDITOR if role == "device" else Trouble.IS_A_DEVICE)
        with told_as(Trouble.FILES):
            if agreement != (self._party.first_agreement if is_first else self._party.agreement):
                raise TroubleError(Trouble.AGREEMENT)

    def _check(self, request: Packet, role: str) -> _Envelope:
        self._require_agreement(request, role)
        with told_as(Trouble.ENVELOPE):
            return validate_as(_Envelope, request.header, "field")

    def _experiment(self) -> Experiment:
        """It stays loaded, until the settings, the schema or the data change."""
        names = ["settings.toml", "schema.json", PROPOSAL_FILE, self._config.data or "party.toml"]
        names += [self._config.test_data] if self._config.test_data else []
        with told_as(Trouble.DATA):
            key = fingerprint(filter(Path.exists, (self._party.folder / name for name in names)))
            if self._loaded is None or self._loaded[0] != key:
                self._loaded = None  # so that two are never held
                self._loaded = key, assemble_party(self._party, self._config)
                for warning in self._warnings(self._loaded[1]):
                    log(WARNING, "%s", one_line(warning))
        return self._loaded[1]

    def _warnings(self, experiment: Experiment) -> list[str]:
        cleanser = experiment.cleanser if self._config.role == "auditor" else None
        caution = cleanser.caution(len(experiment.split.root)) if cleanser else ""
        return [*experiment.data.warnings, *filter(None, [caution])]

    def _open(self, request: Packet, role: str) -> tuple[Experiment, DiskStore, GlobalModel]:
        envelope = self._check(request, role)
        experiment = self._experiment()
        with told_as(Trouble.MODEL):
            model = GlobalModel.unpack(request)
        own = experiment.initial_model
        if model.layout != own.layout or _forms(model) != _forms(own):
            raise TroubleError(Trouble.MODEL)
        real = Real(self._party.folder, envelope.experiment)
        with told_as(Trouble.STATE):
            return replace(experiment, secrecy=real), self._store(envelope), model

    def _store(self, envelope: _Envelope) -> DiskStore:
        folder = self._party.folder / "state" / envelope.experiment
        store, marker = DiskStore(folder, durable=True), folder / "rewinds.json"
        seen = json.loads(marker.read_text(encoding="utf-8"))["seen"] if marker.exists() else 0
        if len(envelope.rewinds) < seen:
            raise TroubleError(Trouble.STALE)
        if missed := envelope.rewinds[seen:]:
            store.rewind(min(missed))
            write_json(marker, {"format-version": FORMAT_VERSION, "seen": len(envelope.rewinds)})
        store.prune(envelope.round - 1, envelope.checkpoints)
        return store

    def _signed(self, reply: Packet, request: Packet) -> Packet:
        with told_as(Trouble.KEYS):
            key = read_signing_key(self._party.folder)
        # So that whoever rewrites the run's folder cannot add auditors of their own.
        reply = reply.with_header({"panel-size": self._party.settings.defence.num_auditors})
        return signing.sign(reply, signing.binding(request, self._gathering.spool), key)


def _as_far_as_allowed(experiment: Experiment, request: Packet) -> Experiment:
    """In a retraining a site takes part until its guard stops it, and need not last to the end."""
    if experiment.guard and request.header.get("retrains") is True:
        return replace(experiment, guard=replace(experiment.guard, rounds=0))
    return experiment


def _forms(model: GlobalModel) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in model.pack().tensors.items()}
