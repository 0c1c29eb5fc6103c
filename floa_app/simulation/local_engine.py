"""All parties in one process: the same packets as on Flower, handed over without a copy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from floa_app.parties.experiment import Experiment
from floa_app.runs.rounds import Engine
from floa_app.simulation.adversary import Adversary
from floa_app.support.errors import describe
from floa_app.support.own_code import survived
from floa_app.training.state import StateStore
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, Reply
from strategies.rules import CannotAggregateError


def local_engine(experiment: Experiment, store: StateStore) -> Engine:
    """The engine that plays every party of the experiment, with their state in `store`."""
    transport = Adversary(InProcess(experiment, store), experiment, store)
    return Engine(experiment.make_server(), transport, store)


@dataclass(frozen=True)
class InProcess:
    """The `Transport` that calls the parties itself."""

    experiment: Experiment
    store: StateStore

    def devices(self) -> Sequence[int]:
        return range(len(self.experiment.split.devices))

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterable[tuple[int, Reply]]:
        return self.experiment.make_devices(self.store).train(round_, model, selected).items()

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        return {f"auditor-{k}": self._ask(request, k) for k in range(self.experiment.auditors)}

    def _ask(self, request: Packet, number: int) -> Reply:
        try:
            return self.experiment.audit(self.store, request, number)
        except OSError:
            raise
        except Exception as error:
            is_meant = isinstance(error, CannotAggregateError)
            return Failure(f"the auditor failed: {(describe if is_meant else survived)(error)}")
