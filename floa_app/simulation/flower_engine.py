"""Rounds on Flower's simulation, through the strategy that other people's apps use."""

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from floa_app.parties.experiment import Experiment
from floa_app.runs.rounds import Engine
from floa_app.simulation.adversary import Adversary
from floa_app.simulation.shared_nodes import SharedNodes
from floa_app.simulation.workspace import Workspace
from strategies import RobustStrategy
from strategies.flower.guarded_grid import GuardedGrid
from strategies.protocol.global_model import GlobalModel
from strategies.results import RoundResult


class FlowerEngine(Engine):
    """Calls the strategy as Flower's own loop does, which cannot resume a run."""

    def __init__(
        self, experiment: Experiment, grid: Grid, workspace: Workspace, timeout: float
    ) -> None:
        nodes, store = SharedNodes(experiment, grid, workspace, timeout), workspace.store()
        super().__init__(experiment.make_server(), Adversary(nodes, experiment, store), store)
        self._strategy = _Strategy(self, nodes, experiment.initial_model)
        self._grid, self._timeout = GuardedGrid(grid), timeout

    def play(self, round_: int, model: GlobalModel) -> RoundResult:
        strategy, arrays = self._strategy, ArrayRecord(model.state_dict())
        requests = strategy.configure_train(round_, arrays, ConfigRecord(), self._grid)
        strategy.aggregate_train(
            round_, self._grid.send_and_receive(requests, timeout=self._timeout)
        )
        assert strategy.last_round is not None
        return strategy.last_round


class _Strategy(RobustStrategy):
    """With the run's own server and transport. The run also does its own logging."""

    def __init__(self, engine: Engine, nodes: SharedNodes, model: GlobalModel) -> None:
        super().__init__(engine.server.judge.rule, auditor=nodes.auditor, buffers=model.buffers)
        self._server, self._nodes, self._transport = engine.server, nodes, engine.transport
        self._device, self._secret = model.weights.device, engine.server.judge.seed

    def _log_round(self, server_round: int, result: RoundResult) -> None:
        pass
