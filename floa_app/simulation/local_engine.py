"""A round in one process: the same packets as on Flower, handed over without a copy."""

from floa_app.errors import describe
from floa_app.parties.device import Node, train_request
from floa_app.parties.experiment import Experiment
from floa_app.simulation.collusion import collude
from floa_app.training.state import StateStore
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, Reply, unbundle
from strategies.results import RoundResult
from strategies.sampling import select_devices


class LocalEngine:
    def __init__(self, experiment: Experiment, store: StateStore) -> None:
        self.store = store
        self.aggregator = experiment.make_aggregator()
        self._experiment = experiment
        self._node = Node(experiment, store)

    def play(self, round_: int, model: GlobalModel) -> RoundResult:
        experiment = self._experiment
        everyone = range(len(experiment.split.devices))
        selected = select_devices(everyone, experiment.fraction_train, experiment.seed, round_)
        sent = unbundle(self._node.train(train_request(round_, model, selected)))
        replies = collude(experiment, self.store, round_, model, sent)
        return self.aggregator.aggregate(round_, model, replies, self._ask_auditors)

    def _ask_auditors(self, request: Packet) -> list[Reply]:
        return [self._ask(request, auditor) for auditor in range(self._experiment.auditors)]

    def _ask(self, request: Packet, auditor: int) -> Reply:
        try:
            return self._node.audit(request, auditor)
        except OSError:
            raise
        except Exception as error:
            return Failure(f"the auditor failed: {describe(error)}")
