"""A run: its rounds, on any engine, and what is recorded and committed after each."""

import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from floa_app.assembly.warnings import warnings_about
from floa_app.parties.accounts import SPENT
from floa_app.parties.disk_store import DiskStore
from floa_app.parties.experiment import Experiment
from floa_app.runs import measures, trail
from floa_app.runs.checkpoints import Checkpoint, Checkpoints
from floa_app.runs.devices import device_rows, suspicion, write_devices
from floa_app.runs.display import Display
from floa_app.runs.ending import Ending
from floa_app.runs.errands import cleansed_by_auditor, started_on_root
from floa_app.runs.exposure import left_out, objections, require_round
from floa_app.runs.failures import RunFailure, diverged, failure_of
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.privacy import RunPrivacy
from floa_app.runs.rounds import Engine, rounds
from floa_app.runs.summary import (
    evaluation_in,
    is_complete,
    of_the_saved_model,
    resumed,
    summarise,
    with_model,
    with_new_model,
)
from floa_app.runs.tracking import Send, require_tracker, tracking
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, RunError, describe
from floa_app.support.files import write_json
from floa_app.support.spreadsheets import one_line
from strategies.audit.judge import DIVERGED, AuditorLostError
from strategies.private.opening import UNKNOWN
from strategies.private.sealing import SHUT
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import prefixed, under
from strategies.results import RoundResult

_ROUNDS_WITHOUT_DEVICES = 3
_MOST_WARNINGS = 30


@dataclass
class Run:
    """A run in its folder, simulated or deployed, from wherever it last stopped."""

    settings: Settings
    experiment: Experiment
    folder: RunFolder
    display: Display
    deployed: bool = False
    """Whether the nodes are real. Then nobody knows who attacks, and every round is committed."""
    names: Callable[[], Mapping[int, str]] | None = None
    """The devices' names, where they have their own."""
    reinstated: Callable[[], Mapping[int, str]] = dict
    """The devices that the present round judges afresh, each with a note for the log."""
    facts: Line = field(default_factory=dict)
    """What is noted in `run.json` as the run starts."""
    started: float = field(default_factory=time.monotonic)
    lines: list[Line] = field(default_factory=list)
    devices: list[Line] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    """Warnings from before the start, which are given with the others."""
    warnings: list[str] = field(default_factory=list)
    summary: Line = field(default_factory=dict)
    head: trail.LogEnd = field(default_factory=trail.LogEnd)
    _silent_rounds: int = 0
    _is_saved: bool = False
    """Whether a server has only its finished model to deliver, to sites that were away."""
    _of_the_model: Line = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_tracker(self.settings)
        self.checkpoints, self.model = Checkpoints(self.folder), self.experiment.initial_model
        last = self.checkpoints.choose(self.settings.run.resume_from).round
        if last > self.settings.run.num_server_rounds:
            raise InputError(f"the run is at round {last}, past num-server-rounds; use resume-from")
        self.privacy = RunPrivacy(self.settings, self.experiment, self.folder, last, self.deployed)
        self.experiment = self.privacy.checked_experiment()
        self.ending = Ending(self.settings, self.experiment, self.folder)
        if not self.deployed and last < self.settings.run.num_server_rounds:
            require_round(self.experiment)
            counts = len(self.experiment.split.devices), self.experiment.protocol.fewest
            self.cautions += left_out(objections(self.experiment), *counts)

    def complete(self, start_engine: Callable[[], Engine]) -> Line:
        """Train to the end and return the summary, which a failure leaves too."""
        for _ in self.stepwise(start_engine):
            pass
        return self.summary

    def stepwise(self, start_engine: Callable[[], Engine]) -> Generator[list[Line], None, None]:
        """Each round's lines of the audit log, once the round is recorded."""
        private = self.deployed or self.settings.is_confidential
        with self.folder.opened(self.settings, self.experiment.data.description(), private):
            self.privacy.carry_over_accounts()
            start = self._rewind()
            self.display.begin(self.settings, self.experiment, self.folder, len(self._names()))
            self.warn(
                [*self.cautions, *warnings_about(self.settings, self.experiment, self.deployed)]
            )
            self.folder.note(self.facts)
            if survey := self.experiment.data.survey:
                write_json(self.folder.path / "survey.json", survey)
            if start.round:
                self.display.say(f"Resuming after round {start.round}")
            try:
                with (
                    tracking(self.settings, self.folder, start.round, self.warn) as send,
                    self.display.progress(self.settings.run.num_server_rounds),
                ):
                    failure = yield from self._train(start_engine(), start, send)
                    final = self._of_the_model.get("final") or {}
                    send(len(self.lines), {f"final-{key}": own for key, own in final.items()})
                self.display.plot(self.lines, self.folder)
            except BaseException as error:
                if not (isinstance(error, AuditorLostError) and DIVERGED in str(error)):
                    stopped = isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit)
                    with suppress(OSError):  # on a full disk, the first error is the one to show
                        self._conclude("the run was interrupted" if stopped else describe(error))
                    raise
                failure = diverged("the update from the root data is not finite")
            if not self.settings.run.checkpoint_every:
                self.folder.remove_state()
            kind, cause = failure or ("", "")
            self.summary = self._conclude(cause, kind)
        if failure:
            raise RunError(cause)
        self.display.list_devices(self.devices)
        self.display.end(self.summary, self.folder)

    def warn(self, warnings: Iterable[str]) -> None:
        """Say those that are new, and keep them for the summary."""
        for warning in map(one_line, warnings):
            if warning not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
                self.warnings.append(warning)
                self.display.say(f"Warning: {warning}")

    def _rewind(self) -> Checkpoint:
        start = self.checkpoints.choose(self.settings.run.resume_from)
        self.checkpoints.rewind(start)
        if earlier := self.folder.summary():
            self.folder.write_summary(resumed(earlier))
            self._of_the_model = of_the_saved_model(earlier)
            self._is_saved = self.deployed and is_complete(earlier, self.settings, start.head.hash)
            if self._is_saved:
                del self._of_the_model["model-round"]
        DiskStore(self.folder.parties).rewind(start.round)
        self.lines, self.head = self.folder.read_lines("metrics.jsonl"), start.head
        return start

    def _train(
        self, engine: Engine, start: Checkpoint, send: Send
    ) -> Generator[list[Line], None, RunFailure | None]:
        settings, model = self.settings, self.experiment.initial_model
        if start.round:
            saved = GlobalModel(
                model.layout, start.tensors["weights"], under("buffer", start.tensors)
            )
            model = saved.to(self.experiment.device)
            engine.server.load_state_dict(under("server", start.tensors))
        elif settings.training.root_start:
            model = started_on_root(engine, model)
        self.ending.load_state_dict(under("best", start.tensors))
        misbehaves = None if self.deployed else self.experiment.threats.misbehaves
        last, began = settings.run.num_server_rounds, time.monotonic()
        audit: list[Line] = []
        for round_, result in rounds(engine, model, last, start.round, self.checkpoints.rounds):
            model = result.model
            audit = measures.audit_lines(round_, result, misbehaves)
            reinstated = self.reinstated()
            for own in audit:
                if own["score"] is not None and (note := reinstated.get(own["device"])):
                    own["reinstated"] = note
            line = measures.round_line(round_, result, audit, time.monotonic() - began)
            due = round_ >= settings.run.evaluate_from and round_ % settings.run.evaluate_every == 0
            if due or round_ == last:
                line = self.ending.evaluate(model) | line
                if not result.skipped:
                    self.ending.consider(round_, model)
            self._record(audit, line, model)
            self._commit(round_, model, engine)
            send(round_, line)
            self.warn(result.warnings)
            self.display.advance(line, result, self._names)
            self._require_devices(result)
            self.model = model
            yield audit
            began = time.monotonic()
        if engine.server.judge.unaudited_rounds == len(self.lines) and not settings.defence.observe:
            raise AuditorLostError(f"every round was skipped: {self.lines[-1]['skipped']}")
        self.model = model
        first = partial(self.ending.evaluate, self.experiment.initial_model)
        failure = failure_of(self.lines, audit, first)
        if not (failure and failure.kind == "diverged" and self.ending.file.exists):
            # A run that resumes at its end has not evaluated its last round, or not as today.
            self._end(
                engine, evaluation_in(self.lines[-1]) if start.round < last else None, failure
            )
        return failure

    def _record(self, audit: list[Line], line: Line, model: GlobalModel) -> None:
        last = [own | {"model": self.ending.file.hash(model)} for own in audit[-1:]]
        head, chained = trail.extend(self.head, audit[:-1] + last)
        self.folder.append("audit.jsonl", chained)
        self.head = head
        self.folder.append("metrics.jsonl", [line])
        self.lines.append(line)

    def _commit(self, round_: int, model: GlobalModel, engine: Engine) -> None:
        spec = self.settings.run
        every, last = spec.checkpoint_every, round_ == spec.num_server_rounds
        # With secret noise, a round that is played again is paid again.
        always = self.deployed or (every and self.experiment.has_secret_noise)
        if always or (every and (last or round_ % every == 0)):
            engine.store.flush()
            tensors = {**model.pack().tensors, **prefixed("server", engine.server.state_dict())}
            tensors |= prefixed("best", self.ending.state_dict())
            self.checkpoints.write(round_, tensors, self.head)
        self.checkpoints.thin(every or round_, spec.keep_checkpoints)

    def _require_devices(self, result: RoundResult) -> None:
        """Stop a run whose devices have not answered for some rounds. Refused updates count."""
        answered = result.device_bytes or any(SPENT in own.reason for own in result.records)
        # Or their keys are wrong, and each round would use up what their guards allow.
        shut = [own for own in result.records if own.reason in (SHUT, UNKNOWN)]
        if shut and len(result.records) - len(shut) < self.experiment.protocol.fewest:
            answered = False
        self._silent_rounds = 0 if answered else self._silent_rounds + 1
        if self._silent_rounds >= min(_ROUNDS_WITHOUT_DEVICES, self.settings.run.num_server_rounds):
            if shut:
                name = self._names().get(shut[0].device)
                raise RunError(f"the auditor opens too few updates. Of {name}: {shut[0].reason}")
            cause = result.records[0].reason if result.records else result.skipped
            raise RunError(
                f"no device sent an update in the last {self._silent_rounds} rounds: {cause}"
            )

    def _end(self, engine: Engine, final: Line | None, failure: RunFailure | None) -> None:
        """Save, finish and measure a model. `final` is the last one's evaluation, if known."""
        ending, last, suspects = self.ending, self.model, self._suspects()
        if self._is_saved:
            self.model, final = (
                ending.file.load(self.folder.saved_model()),
                self._of_the_model["final"],
            )
        else:
            kept, self.model = ending.chosen(len(self.lines), last, suspects)
            if self.settings.defence.cleanse and not failure:
                self.display.say("The auditor cleanses the model.")
                student = cleansed_by_auditor(engine, self.model, len(self.lines))
                kept |= ending.save_cleansed(student, self.model)
                self.model = student
            else:
                ending.file.save(self.model)
            self._of_the_model = kept
            if final is None or self.model is not last:
                final = ending.evaluate(self.model)
            kept["final"] = final or None
            if earlier := self.folder.summary():  # a delivery to the sites may take long
                self.folder.write_summary(with_new_model(earlier, kept, len(self.lines)))
        self._of_the_model |= ending.assess(self.model, final, suspects, not failure)
        self.warn(ending.warnings)

    def _suspects(self) -> set[int]:
        return {row["device"] for row in self._device_rows() if row["finding"] == "suspect"}

    def _names(self) -> Mapping[int, str]:
        return self.names() if self.names else self.experiment.names

    def _conclude(self, error: str, failure: str = "") -> Line:
        summary = summarise(self.lines, time.monotonic() - self.started, error)
        summary = with_model(summary | {"warnings": self.warnings}, self._of_the_model)
        if self.settings.data.positive_class:
            summary["positive-class"] = self.settings.data.positive_class
        summary["epsilon"] = self.privacy.spent(summary["epsilon"])
        if summary["epsilon"]:
            summary["outside-epsilon"] = self.privacy.outside_epsilon()
        self.devices = self._device_rows()
        summary |= suspicion(self.devices)
        summary |= {"failure": failure} if failure else {}
        summary |= {"audit-lines": self.head.lines, "audit-hash": self.head.hash}
        write_devices(self.folder.path / "devices.csv", self.devices)
        self.folder.write_summary(summary)
        return summary

    def _device_rows(self) -> list[Line]:
        attackers = {k for threat in self.experiment.threats.all for k in threat.members}
        return device_rows(
            self.folder.lines("audit.jsonl", self.head.lines),
            self._names(),
            None if self.deployed else attackers,
        )
