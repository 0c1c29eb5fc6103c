"""The loop of rounds (Algorithm 1, line 2), for runs and studies on any engine."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from floa_app.training.state import StateStore
from strategies.protocol.global_model import GlobalModel
from strategies.results import RoundResult
from strategies.round import Server, Transport, play_round


@dataclass
class Engine:
    server: Server
    transport: Transport
    store: StateStore
    """The state of those parties that this machine plays."""

    def play(self, round_: int, model: GlobalModel) -> RoundResult:
        return play_round(self.server, self.transport, round_, model)


def rounds(
    engine: Engine,
    model: GlobalModel,
    last: int,
    after: int = 0,
    checkpoints: Callable[[], Collection[int]] = tuple,
) -> Iterator[tuple[int, RoundResult]]:
    """Each round's number and result. `model` is that of round `after`.

    When the caller goes on, state that neither the next round nor a checkpoint needs is dropped.
    """
    for round_ in range(after + 1, last + 1):
        result = engine.play(round_, model)
        model = result.model
        yield round_, result
        engine.store.prune(round_, checkpoints())
