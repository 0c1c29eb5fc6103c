"""The end of a deployed run: the sites choose the model, get it, and say how good it is."""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass

from pydantic import ValidationError

from floa_app.data.survey import comparing
from floa_app.deploy.figures import ALONE, MODELS, Report, combined
from floa_app.deploy.link import DELIVERY, EVALUATE, VOTE
from floa_app.deploy.models import version_of
from floa_app.deploy.party import FIGURES
from floa_app.deploy.signatures import SIGN
from floa_app.deploy.transport import DeployedNodes
from floa_app.parties.experiment import ERRAND
from floa_app.runs.ending import Ending
from floa_app.runs.finish_file import file_hash
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.model_file import SIGNATURES, ModelFile
from floa_app.runs.summary import ROOT
from floa_app.runs.versions import Versions
from floa_app.support.files import write_json
from strategies.flower.nodes import AUDIT
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, prefixed

_CANDIDATES = 4


@dataclass(kw_only=True)
class DeployedEnding(Ending):
    """`warnings` grows by each site that did not get the model."""

    nodes: DeployedNodes

    def evaluate(self, model: GlobalModel) -> Line:
        """Without test data, the median of the auditors' figures, as `root-loss` and so on."""
        if self._has_test_data:
            return super().evaluate(model)
        return self._of_the_auditors(model.pack())

    def consider(self, round_: int, model: GlobalModel) -> None:
        """Keep a few models on the way. Figures in every round would give the sites' rows away."""
        every = math.ceil(self.settings.run.num_server_rounds / _CANDIDATES)
        if self.settings.training.keep_best and round_ % every == 0:
            ModelFile(self.experiment, self._candidate(round_)).save(model)

    def chosen(
        self, round_: int, last: GlobalModel, suspects: Collection[int]
    ) -> tuple[Line, GlobalModel]:
        """The latest earlier model that most sites, and two at least, clearly prefer."""
        if not self.settings.training.keep_best:
            return {}, last
        members = self.nodes.link.party.roster().active("device")
        voters = [own for own in self.nodes.present() if members[own].device not in suspects]
        named = {
            line["round"]: line["model"]
            for line in self.folder.lines("audit.jsonl")
            if "model" in line
        }
        for earlier in reversed([own for own in named if own < round_]):
            path = self._candidate(earlier).path / "model.safetensors"
            if not path.exists() or file_hash(path) != named[earlier]:
                continue
            model, packet = self.file.load(path), last.pack()
            both = Packet(
                packet.header, {**packet.tensors, **prefixed("earlier", model.pack().tensors)}
            )
            replies = self.nodes.link.ask(VOTE, self.nodes.stamped(both), voters)
            votes = sum(
                isinstance(own, Packet) and own.header.get("prefers") is True for _, own in replies
            )
            if votes > max(1, len(voters) / 2):
                return {"best-round": earlier}, model
        return {"best-round": round_}, last

    def assess(self, model: GlobalModel, final: Line, suspects: Collection[int], ok: bool) -> Line:
        """Make the saved model a version, and deliver the current one."""
        found = super().assess(model, final, suspects, ok) if self._has_test_data else {}
        briefing = self.nodes.briefing
        briefing.flush(self.nodes.link.online("device"))
        self.warnings += [
            f"{name} is held back: {why}." for name, why in briefing.survey.held_back.items()
        ]
        if briefing.survey.answers:
            write_json(self.folder.path / comparing.FILE, briefing.survey.as_record())
        if not ok:
            return found
        versions = Versions(self.nodes.link.party.folder)
        number = version_of(self.folder, versions)
        self._deliver(versions, suspects)
        told = versions.folder(number).summary()
        found |= {"version": number} | ({"sites": told["sites"]} if told["sites"] else {})
        if self._has_test_data:
            versions.folder(number).write_summary(told | {"final": found["final"]})
        elif told["final"]:
            found |= {key: told[key] for key in ("final", *MODELS) if told.get(key)}
            found["final"] = {k: v for k, v in final.items() if k.startswith(ROOT)} | found["final"]
        return found

    @property
    def _has_test_data(self) -> bool:
        return bool(self.nodes.link.party.config.data)

    def _candidate(self, round_: int) -> RunFolder:
        return RunFolder(self.folder.path / "candidates" / str(round_))

    def _root_alone(self) -> Line:
        """Cross-validated at the auditors, as the server has no root data."""
        request = self.experiment.initial_model.pack().with_header({ERRAND: ALONE})
        return {"root-alone": self._of_the_auditors(request)}

    def _of_the_auditors(self, request: Packet) -> Line:
        replies = self.nodes.ask_auditors(EVALUATE, request)
        reports = [r.header.get("evaluation") for r in replies.values() if isinstance(r, Packet)]
        medians = {}
        for name in (f"{ROOT}{figure}" for figure in FIGURES):
            values = [report.get(name) for report in reports if isinstance(report, dict)]
            numbers = [value for value in values if isinstance(value, float)]
            finite = list(filter(math.isfinite, numbers))
            if numbers:
                diverged = 2 * len(finite) < len(numbers)
                medians[name] = math.nan if diverged else statistics.median(finite)
        return medians

    def _deliver(self, versions: Versions, suspects: Collection[int]) -> None:
        link, number = self.nodes.link, versions.current
        summary = (folder := versions.folder(number)).summary()
        members, held = link.party.roster().active("device"), self.nodes.briefing.survey.held_back
        lacking = dict.fromkeys(members.keys() - summary["delivered"], "it is not connected")
        if not lacking:
            return
        present = self.nodes.present(even_held_back=True)
        request = self.file.load(folder.saved_model()).pack().with_header({"model-version": number})
        request = request.with_header({"signatures": self._signatures(folder, request)})
        sites = {own["device"]: own for own in summary["sites"]}
        names = link.party.roster().device_names()
        for name, reply in link.ask(
            DELIVERY, self.nodes.stamped(request), lacking.keys() & present
        ):
            if isinstance(reply, Failure):
                lacking[name] = reply.reason
                continue
            del lacking[name]
            summary["delivered"].append(name)
            device = members[name].device
            if (report := _report_in(reply)) and report.figures:
                sites[device] = report.as_site(names[device], device)
        doubted = {*suspects, *(members[own].device for own in held if own in members)}
        counted = [own for device, own in sites.items() if device not in doubted]
        summary |= {
            "sites": [sites[own] for own in sorted(sites)],
            "final": combined(counted) or summary["final"],
        }
        folder.write_summary(
            summary | {m: combined([own.get(m, {}) for own in counted]) for m in MODELS}
        )
        link.say(f"{len(summary['delivered'])} sites have version {number} of the model.")
        self.warnings += [
            f"{name} lacks version {number} ({why}). To deliver it, start the server again."
            for name, why in sorted(lacking.items())
        ]

    def _signatures(self, folder: RunFolder, request: Packet) -> Line:
        """By auditor. They are asked once, unless some were away."""
        auditors = self.nodes.link.party.roster().active("auditor")
        kept = folder.read_json(SIGNATURES)["signatures"] if folder.size(SIGNATURES) else {}
        if auditors.keys() - kept.keys():
            for name, reply in self.nodes.ask_auditors(
                AUDIT, request.with_header({ERRAND: SIGN})
            ).items():
                if isinstance(reply, Packet):
                    kept[name] = {"key": auditors[name].signing_key, "signed": reply.header}
            folder.write(SIGNATURES, {"signatures": kept})
        return dict(kept)


def _report_in(reply: Packet) -> Report | None:
    try:
        return Report.model_validate(reply.header.get("report"))
    except ValidationError:
        return None
