"""A finished model at a site: check its signatures, adapt it, measure it, and keep it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from logging import INFO
from typing import Any

from flwr.common import log
from torch import Tensor

from floa_app.deploy.assembly import has_test_rows
from floa_app.deploy.party import Config, Party
from floa_app.deploy.signatures import require_signed
from floa_app.deploy.trouble import Trouble, TroubleError, told_as
from floa_app.finishing.adapting import Site
from floa_app.finishing.finish import Finish, finished, own_model
from floa_app.finishing.validation import Validation, is_better
from floa_app.parties.experiment import Experiment
from floa_app.runs.assessment import errors_of, importances
from floa_app.runs.finish_file import file_hash, read_finish, write_finish
from floa_app.runs.folder import FORMAT_VERSION, Line, RunFolder
from floa_app.runs.measures import evaluator_of
from floa_app.runs.model_file import SIGNATURES, ModelFile
from floa_app.runs.versions import Versions
from floa_app.support.files import write_toml
from floa_app.support.tensor_files import read_tensors
from floa_app.training.evaluation import Evaluator
from strategies.protocol.global_model import GlobalModel

_FEWEST_TO_VOTE = 10


@dataclass
class Receiver:
    """The site with this folder, its config and its experiment."""

    party: Party
    config: Config
    experiment: Experiment

    def prefers(self, earlier: GlobalModel, last: GlobalModel) -> bool:
        """Whether the earlier model is clearly the better on its validation rows."""
        if not (own := self._validation) or len(own.targets) < _FEWEST_TO_VOTE:
            return False
        outputs = own.evaluator.outputs(earlier), own.evaluator.outputs(last)
        return is_better(*outputs, own.targets, own.evaluator.recipe.mean_loss)

    def receive(self, model: GlobalModel, number: int, signatures: Mapping[str, Any]) -> Line:
        """Make the model the current version, and return the site's entry in its summary."""
        versions = Versions(self.party.folder)
        digest = ModelFile(self.experiment, folder := versions.folder(number)).hash(model)
        with told_as(Trouble.UNSIGNED):
            require_signed(self.party, self.experiment, signatures, digest, number)
        if number not in versions.numbers():
            previous = versions.folder(versions.current) if versions.current else None
            with versions.adding(number) as new:
                self._store(new, model, number, previous)
                new.write(SIGNATURES, {"signatures": signatures})
        elif file_hash(folder.saved_model()) != digest:
            raise TroubleError(Trouble.VERSION)
        versions.use(number)
        log(
            INFO,
            "This site has version %d of the model: floa predict %s FILE",
            number,
            self.party.folder,
        )
        return dict(folder.summary()["sites"][0])

    def _store(
        self, folder: RunFolder, model: GlobalModel, number: int, previous: RunFolder | None
    ) -> None:
        experiment, name, settings = self.experiment, self.config.name, self.party.settings
        ModelFile(experiment, folder).save(model)
        write_toml(folder.path / "settings.toml", settings.as_config())
        folder.note({"device-names": [name], "site": name})
        write_finish(folder, finish := self._finish(model))
        kind = finish.sites[name].kind if finish.sites else "shared"
        site: Line = {"name": name, "device": self.config.device, "model": kind}
        site |= {"train-examples": len(experiment.split.root), "test-examples": self._tested}
        summary: Line = {"status": "finished", "error": "", "version": number, "final": None}
        if self._tested:
            outputs = self._outputs(model, finish)
            summary["final"] = self._figures(outputs, finish)
            site |= summary["final"] | self._of_the_others(model, finish, previous)
            folder.write(
                "errors.json",
                errors_of(experiment.data, outputs, finish.threshold)
                | importances(experiment.data, self._test, model),
            )
        summary |= {"threshold": finish.threshold.value} if finish.threshold else {}
        summary |= {"positive-class": own} if (own := settings.data.positive_class) else {}
        folder.write_summary(summary | {"sites": [site], "warnings": [*experiment.data.warnings]})

    def _finish(self, model: GlobalModel) -> Finish:
        if not (self._validation and self._site):
            return Finish()
        spec = self.party.settings.training
        finish = finished(self._validation, model, (), spec.calibrate, adapt=False)
        calibrate = spec.calibrate and bool(self.experiment.data.classes)
        own = own_model(self._site, model, finish.calibration, calibrate) if spec.adapt else None
        return replace(finish, sites={self.config.name: own} if own else {})

    def _of_the_others(
        self, model: GlobalModel, finish: Finish, previous: RunFolder | None
    ) -> Line:
        found = {"shared": self._figures(finish.calibration(self._test.outputs(model)), finish)}
        if self._site and self.party.settings.training.adapt:
            rivals = self._site.rivals(model).items()
            found |= {kind: self._figures(self._test.outputs(own), finish) for kind, own in rivals}
        if previous and self._has_same_inputs(previous):
            before = ModelFile(self.experiment, previous).load(previous.saved_model())
            theirs = read_finish(previous)
            found["previous"] = self._figures(self._outputs(before, theirs), theirs)
        return found

    def _has_same_inputs(self, folder: RunFolder) -> bool:
        state, about = read_tensors(folder.saved_model(), FORMAT_VERSION)
        own = self.experiment.initial_model.state_dict().items()
        fits = all(name in state and state[name].shape == like.shape for name, like in own)
        return fits and all(
            about.get(k) == v for k, v in self.experiment.data.description().items()
        )

    def _outputs(self, model: GlobalModel, finish: Finish) -> Tensor:
        rows = dict.fromkeys(finish.sites, self._test.rows)
        return finish.outputs(model, self._test.outputs(model), rows, self._test.outputs_at)

    def _figures(self, outputs: Tensor, finish: Finish) -> Line:
        test = replace(self._test, threshold=finish.threshold)
        return test.figures(outputs, self.experiment.data.test.targets)

    @property
    def _tested(self) -> int:
        return len(self._test.rows) if has_test_rows(self.party.settings, self.config) else 0

    @cached_property
    def _test(self) -> Evaluator:
        return evaluator_of(self.experiment)

    @cached_property
    def _validation(self) -> Validation | None:
        return Validation.of(self.experiment, self._test)

    @cached_property
    def _site(self) -> Site | None:
        own = self._validation
        return Site(self.experiment, self.config.device, own.evaluator) if own else None
