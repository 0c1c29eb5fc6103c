"""What becomes of a run's models: their figures, the choice of one, and its finish."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from floa_app.finishing.best import Best
from floa_app.finishing.finish import Finish, finished
from floa_app.finishing.validation import Validation
from floa_app.parties.experiment import Experiment
from floa_app.runs import measures
from floa_app.runs.assessment import assess
from floa_app.runs.finish_file import write_finish
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.model_file import ModelFile
from floa_app.settings.model import Settings
from floa_app.training.evaluation import Evaluator
from strategies.protocol.global_model import GlobalModel
from strategies.seeding import derive_seed


@dataclass
class Ending:
    """On the test and validation rows that this machine has."""

    settings: Settings
    experiment: Experiment
    folder: RunFolder
    finish: Finish = field(default_factory=Finish)
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def file(self) -> ModelFile:
        """Where the model is saved."""
        return ModelFile(self.experiment, self.folder)

    def evaluate(self, model: GlobalModel) -> Line:
        """The figures for a round's line of `metrics.jsonl`."""
        return measures.evaluation(self.experiment, self._test, self._validation)(model)

    def consider(self, round_: int, model: GlobalModel) -> None:
        """Note an evaluated round's model, which may turn out to be the best."""
        if self._best:
            self._best.consider(round_, model)

    def state_dict(self) -> dict[str, Tensor]:
        """What `consider` has kept, for a checkpoint."""
        return self._best.state_dict() if self._best else {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave."""
        if self._best:
            self._best.load_state_dict(state)

    def chosen(
        self, round_: int, last: GlobalModel, suspects: Collection[int]
    ) -> tuple[Line, GlobalModel]:
        """What the summary says of the choice, and the model to save."""
        if not self._best:
            return {}, last
        round_, model = self._best.or_last(round_, last, suspects)
        return {"best-round": round_}, model

    def save_cleansed(self, student: GlobalModel, teacher: GlobalModel) -> Line:
        """Save the student, and return what the summary says that this cost."""
        cost: Line = {"from": self.file.hash(teacher), "to": self.file.hash(student)}
        cost |= {"before": self.evaluate(teacher)} | self._root_alone()
        self.file.save(student, teacher)
        return {"cleansed": cost}

    def assess(self, model: GlobalModel, final: Line, suspects: Collection[int], ok: bool) -> Line:
        """Finish the saved model if the run went `ok`, and measure it.

        `final` is its plain evaluation.
        """
        spec = self.settings.training
        if self._validation and (spec.calibrate or spec.adapt) and ok:
            self.finish = finished(self._validation, model, suspects, spec.calibrate, spec.adapt)
            write_finish(self.folder, self.finish)
        found, errors = assess(self.experiment, self._test, model, self.finish, spec.adapt)
        self.folder.write("errors.json", errors)
        return found | {"final": final | found["final"]}

    def _root_alone(self) -> Line:
        experiment = self.experiment
        assert experiment.cleanser is not None
        inputs, targets = experiment.root_examples()
        loss, seed = experiment.learner.recipe.mean_loss, derive_seed(experiment.seed, "alone")
        alone = experiment.cleanser.alone(inputs, targets, loss, seed)
        return {"examples": experiment.cleanser.count(len(inputs)), "root-alone": self._test(alone)}

    @cached_property
    def _validation(self) -> Validation | None:
        return Validation.of(self.experiment, self._test)

    @cached_property
    def _best(self) -> Best | None:
        keeps_best = self.settings.training.keep_best
        return Best(self._validation) if keeps_best and self._validation else None

    @cached_property
    def _test(self) -> Evaluator:
        return measures.evaluator_of(self.experiment)
