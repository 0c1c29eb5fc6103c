"""All that a run adds to its saved model: the calibration, the threshold and the sites' models."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from floa_app.finishing.adapting import Site
from floa_app.finishing.calibration import Calibration, threshold_for
from floa_app.finishing.validation import Validation
from floa_app.training.scores import Threshold, probabilities
from strategies.protocol.global_model import GlobalModel


@dataclass(frozen=True)
class SiteModel:
    """A site's `adapted` or `alone` model, by the tensors in which it differs from the shared."""

    kind: str
    tensors: Mapping[str, Tensor]
    calibration: Calibration = field(default_factory=Calibration)

    def over(self, shared: GlobalModel) -> GlobalModel:
        """The whole model."""
        state = {n: self.tensors.get(n, own).to(own) for n, own in shared.state_dict().items()}
        return shared.with_state(state)


@dataclass(frozen=True)
class Finish:
    """`Finish()` leaves a model as it is. A site that is not in `sites` keeps the shared one."""

    calibration: Calibration = field(default_factory=Calibration)
    threshold: Threshold | None = None
    sites: Mapping[str, SiteModel] = field(default_factory=dict)
    alone: Mapping[str, GlobalModel] = field(default_factory=dict, compare=False)
    """What each site learnt without the others, for comparison. It is not stored."""

    def outputs(
        self,
        shared: GlobalModel,
        of_shared: Tensor,
        rows: Mapping[str, Tensor],
        run: Callable[[GlobalModel, Tensor], Tensor],
    ) -> Tensor:
        """The calibrated outputs, each by its own site's model.

        Args:
            shared: The saved model.
            of_shared: Its outputs for all the examples.
            rows: The positions of each site's examples, by its name.
            run: Gives a model's outputs for the examples at some positions.
        """
        found = self.calibration(of_shared).clone()
        for name, own in self.sites.items():
            if len(rows.get(name, ())):
                found[rows[name]] = own.calibration(run(own.over(shared), rows[name]))
        return found


def finished(
    validation: Validation,
    model: GlobalModel,
    suspects: Collection[int],
    calibrate: bool,
    adapt: bool,
) -> Finish:
    """Decide it all on the validation rows. Those of `suspects` have no say in what is shared."""
    experiment, finish = validation.experiment, Finish()
    calibrate = calibrate and bool(experiment.data.classes)
    if calibrate and len(rows := validation.trusted(model, suspects)):
        outputs = validation.evaluator.kept_outputs(model)[rows]
        finish = Finish(Calibration.fitted(outputs, validation.targets[rows]))
        if len(experiment.data.classes) == 2:
            chances = probabilities(finish.calibration(outputs))[:, experiment.positive]
            finish = replace(
                finish, threshold=Threshold(experiment.positive, threshold_for(chances))
            )
    sites, alone = {}, {}
    for device, positions in validation.sites.items() if adapt else ():
        own = replace(validation.evaluator, rows=validation.evaluator.rows[positions])
        site, name = Site(experiment, device, own), experiment.names[device]
        alone[name] = site.rivals(model)["alone"]
        if chosen := own_model(site, model, finish.calibration, calibrate):
            sites[name] = chosen
    return replace(finish, sites=sites, alone=alone)


def own_model(
    site: Site, shared: GlobalModel, calibration: Calibration, calibrate: bool
) -> SiteModel | None:
    """The site's best model, unless that is the `shared` one with this calibration."""
    kind, chosen = site.best(shared, calibration)
    if kind == "shared":
        return None
    own = site.validation
    targets = own.examples.targets[own.rows]
    fitted = Calibration.fitted(own.outputs(chosen), targets) if calibrate else Calibration()
    return SiteModel(kind, _differing(chosen, shared), fitted)


def _differing(model: GlobalModel, shared: GlobalModel) -> dict[str, Tensor]:
    before = shared.state_dict()
    return {n: own.clone() for n, own in model.state_dict().items() if not own.equal(before[n])}
