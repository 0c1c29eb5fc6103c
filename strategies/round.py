"""One round, as every engine and the Flower strategy play it: FL-OA's Algorithm 1."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from strategies.audit.judge import Judge
from strategies.audit.messages import Answer
from strategies.protocol.buffers import Buffers, combine_buffers, held_to_peers
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, Reply, prefixed, printable, under
from strategies.protocol.spool import Spool
from strategies.protocol.updates import Admitted
from strategies.results import RoundResult
from strategies.rules import CannotAggregateError
from strategies.sampling import select_devices
from strategies.server_steps import About, ServerStep, State, apply_steps


class Transport(Protocol):
    """How the server reaches the other parties. Engines differ in this alone."""

    def devices(self) -> Sequence[int]:
        """Those that can take part now."""

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterable[tuple[int, Reply]]:
        """Have them train. Each comes under its true id, with its reply or why not."""

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        """Each auditor's reply, by its name."""


def play_round(
    server: "Server", transport: Transport, round_: int, model: GlobalModel
) -> RoundResult:
    """Select, collect, admit, judge and step, and return the new model with each device's record.

    Whatever goes wrong, nothing is averaged unjudged: the model then stays as it is.
    """
    selected = server.select(transport.devices(), round_)  # line 4
    replies = transport.collect(round_, model, selected)  # lines 5 to 10
    updates = server.judge.protocol.admit(replies, model, server.spool)
    result = RoundResult.before_audit(model, updates, server.judge.observe)
    try:
        server.require_quorum(len(updates))
        answer = server.judge.audit(round_, updates, transport.audit, result)  # lines 11 to 15
        step, buffers = combine(server, model, updates, answer, result)
        result.model = server.step(model, step, buffers, answer)  # line 17
        result.divergence = updates.divergence(
            answer.verdict.scales, result.model.weights - model.weights
        )
    except CannotAggregateError as obstacle:
        result.skip(printable(obstacle))
    return result


def combine(
    server: "Server", model: GlobalModel, updates: Admitted, answer: Answer, result: RoundResult
) -> tuple[Tensor, Buffers]:
    """The step (u_g of Equation 7) and the buffers that the verdict gives."""
    needs, verdict, step = server.judge.rule.needs, answer.verdict, answer.step
    if step is None:
        step = updates.weighted_sum(verdict.weights * verdict.scales)
    if step.shape != model.weights.shape:
        raise CannotAggregateError(f"the rule's step has the wrong shape, {tuple(step.shape)}")
    if not verdict.scores.any() and not (needs.returns_step and step.any()):
        raise CannotAggregateError("no update was trusted")
    if needs.root and server.quorum > 1 == verdict.scores.count_nonzero():
        raise CannotAggregateError(f"only one update was trusted, with a quorum of {server.quorum}")
    shares = verdict.weights.cpu() * torch.tensor(answer.buffers_pass)
    buffers = answer.buffers or combine_buffers(model.buffers, updates.buffers, shares)
    if server.judge.observe or not (server.judge.has_auditor or needs.knows_attackers):
        buffers, far = held_to_peers(model.buffers, updates.buffers, buffers)
        far_devices = [updates.devices[k] for k in far]
        result.remark(far_devices, "its buffers are far from the others', and were left out")
    return step.detach().to(model.weights), buffers


@dataclass
class Server:
    """The task server's choices, and what it remembers across rounds.

    Args:
        judge: Gets the verdicts.
        fraction_train: The share of the devices that train in a round.
        fewest_selected: It selects at least so many.
        quorum: A round with fewer admitted updates leaves the model as it is. Above 1, so does a
            round in which the auditor trusts only one.
        learning_rate: The factor on the step.
        steps: Transforms of the rule's step, in their order.
    """

    judge: Judge
    fraction_train: float = 1.0
    fewest_selected: int = 1
    quorum: int = 1
    learning_rate: float = 1.0
    steps: Sequence[ServerStep] = ()
    spool: Spool | None = None
    """Without one, a round's updates stay in memory."""
    _steps_state: State = field(default_factory=dict, init=False)

    def select(self, devices: Sequence[int], round_: int) -> list[int]:
        """The devices that train in this round, sorted."""
        return select_devices(
            devices, self.fraction_train, self.judge.seed, round_, self.fewest_selected
        )

    def require_quorum(self, admitted: int) -> None:
        """Raise `CannotAggregateError` if too few updates were admitted."""
        if not admitted:
            raise CannotAggregateError("no update was admitted")
        if admitted < self.quorum:
            raise CannotAggregateError(
                f"{admitted} updates were admitted, below the quorum of {self.quorum}"
            )

    def step(
        self, model: GlobalModel, step: Tensor, buffers: Buffers, answer: Answer
    ) -> GlobalModel:
        """The model after the transformed step. The transforms' state moves only if it does."""
        rows = sum(self.judge.rows().values()) if self.judge.rows else 0
        about = About(model, int(answer.verdict.scores.count_nonzero()), rows)
        step, state = apply_steps(self.steps, step, about, self._steps_state)
        weights = torch.add(model.weights, step, alpha=self.learning_rate)  # Equation 7
        if not torch.stack(weights.aminmax()).isfinite().all():
            raise CannotAggregateError("the step would make the model infinite")
        self._steps_state = state
        return GlobalModel(model.layout, weights, buffers).to(weights.device)

    def state_dict(self) -> dict[str, Tensor]:
        """What its rule and its transforms remember, for a checkpoint."""
        return {**prefixed("rule", self.judge.rule.state_dict()), **self._steps_state}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave."""
        self.judge.rule.load_state_dict(under("rule", state))
        self._steps_state = {name: t for name, t in state.items() if not name.startswith("rule/")}
