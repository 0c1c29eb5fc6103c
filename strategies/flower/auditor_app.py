"""Make one node of anyone's Flower app the auditor."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from torch import Tensor, nn

from strategies import rules
from strategies.audit.auditor import answer_audit
from strategies.audit.divergence import require_finite
from strategies.flower import wire
from strategies.flower.discretion import clear_to_leave, discreetly
from strategies.flower.named_rule import rule_named
from strategies.flower.roles import has_auditor_role, serve_role
from strategies.flower.root_training import RootTraining
from strategies.private import keys, ledger
from strategies.private.auditor import PrivateAuditor
from strategies.private.contributors import FEWEST, require_fewest, require_private
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, RefusedError, prefixed, under
from strategies.rules.base import require
from strategies.rules.numerics.cudnn import without_cudnn
from strategies.seeding import secret_seed

StateDict = dict[str, Tensor]
Train = Callable[[StateDict, Context], Mapping[str, Tensor]]
TrainClasses = Callable[[StateDict, Context], Iterable[Mapping[str, Tensor]]]
Loss = Callable[[StateDict, Context], Tensor | float]

_FAILED = "the auditor failed; its own log has the cause"
_RULE_STATE = "floa-rule"
_TRAINING = "floa-training"
_SECRET = "floa-secret"


def serve_auditor(
    app: ClientApp,
    rule: str | rules.Rule,
    train: Train | None = None,
    *,
    model: nn.Module | Callable[[], nn.Module] | None = None,
    data: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    train_classes: TrainClasses | None = None,
    is_auditor: Callable[[Context], bool] = has_auditor_role,
    seed: int | None = None,
    private: str | Path | None = None,
    fewest_contributors: int = FEWEST,
    **recipe: Any,
) -> None:
    """Add the auditor's message handlers to `app`.

    Give `model` and `data`, with `loss(outputs, targets)` unless it is cross-entropy. Or give
    `train`, and the other functions that the rule needs. If one of them raises, the server learns
    only that the auditor failed, and the cause goes to the node's own log.

    Args:
        rule: The same rule as the strategy's.
        model: A module, or a function that makes one.
        data: The root data: a data set or a loader, or a function from the context to one.
        recipe: With `model`, how to train: `optimizer(parameters)`, `steps` and `batch_size`.
        train: Trains from a state dict on the root data, and returns the new state dict.
        loss: With `train`, the root data's loss under a state dict, for rules that need it.
            Some differentiate it, so compute it with `torch.func.functional_call`.
        train_classes: Like `train`, but gives a state dict for each class of the root data.
        is_auditor: Whether this node holds the root data. By default, the node whose config has
            `role="auditor"`, or else the last partition.
        seed: Seeds rules that draw at random. By default it is 0 in a simulation, and a secret
            of this node in deployment.
        private: For a private federation, the folder that was given to `make_auditor_key`.
            The record of opened masks is kept there too. The server then sees updates from the
            root data, and can rebuild examples from them.
        fewest_contributors: With `private`, refuse a step that fewer devices carry.
    """
    judge = rule_named(rule) if isinstance(rule, str) else rule
    if private is not None:
        require_private(judge)
        require_fewest(fewest_contributors)
    if train is None and model is None and private is not None and not judge.needs_root:
        train = _without_root_data
    elif train is None:
        require(model is not None and data is not None, "pass model= and data=, or else train")
        assert model is not None
        own = RootTraining(model, data, loss or nn.functional.cross_entropy, **recipe)
        train, loss, train_classes = own.train, own.loss, own.train_classes
    else:
        require(
            model is None and data is None and not recipe, "pass train, or else model= and data="
        )
    serve_role(app, is_auditor)

    def answer(message: Message, context: Context) -> Message:
        if not is_auditor(context):
            raise RefusedError("this node is not the auditor")
        # In simulation one process plays many nodes, so memory belongs in the context.
        saved = context.state.array_records.get(_RULE_STATE, ArrayRecord())
        judge.load_state_dict(saved.to_torch_state_dict())
        request = wire.from_content(message.content)
        begun, phase = context.state.pop(_TRAINING, None), request.header.get("private")
        kept: StateDict = {}
        if isinstance(begun, ArrayRecord) and phase == "verdict":
            kept |= begun.to_torch_state_dict()

        def root_for(model: GlobalModel, round_: int) -> _UsersRoot:
            assert train is not None
            return _UsersRoot(model, context, train, loss, train_classes, kept)

        own = request, judge, root_for, _own_seed(context, request) if seed is None else seed
        if private is None:
            reply = answer_audit(*own)
        else:
            reply = _private(Path(private), fewest_contributors).answer(*own, kept=kept)
        if phase == "directions":
            context.state[_TRAINING] = ArrayRecord(kept)
        context.state[_RULE_STATE] = ArrayRecord(judge.state_dict())
        return Message(wire.to_content(reply), reply_to=message)

    @app.query("audit")
    def audit(message: Message, context: Context) -> Message:
        if private is not None:
            clear_to_leave(context)
        harmless = RefusedError, rules.CannotAggregateError
        return discreetly(partial(answer, message, context), message, _FAILED, harmless)


def _private(folder: Path, fewest: int) -> PrivateAuditor:
    key = keys.read_secret_key(folder / keys.SECRET_KEY)
    return PrivateAuditor(key, folder / ledger.FILE, fewest)


def _without_root_data(state: StateDict, context: Context) -> StateDict:
    raise RefusedError("a private model's buffers come from the root data: pass model= and data=")


def _own_seed(context: Context, request: Packet) -> int:
    # Real nodes may have a simulation's config, and a server alone must not fix their draws.
    looks_simulated = context.node_config.keys() == {"partition-id", "num-partitions"}
    if looks_simulated and request.header.get("simulated") is True:
        return 0
    if _SECRET not in context.state:
        context.state[_SECRET] = ConfigRecord({"seed": str(secret_seed())})
    return int(str(context.state.config_records[_SECRET]["seed"]))


@dataclass
class _UsersRoot:
    model: GlobalModel
    context: Context
    train: Train
    measure: Loss | None
    train_classes: TrainClasses | None
    done: StateDict
    """The results of training so far."""

    @property
    def _trained(self) -> StateDict:
        if not under("trained", self.done):
            trained = prefixed("trained", self.train(self._start(), self.context))
            self.done |= {name: own.detach().to("cpu", copy=True) for name, own in trained.items()}
        return under("trained", self.done)

    def _start(self) -> StateDict:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def references(self, most: int) -> rules.References:
        if self.train_classes is None:
            raise RefusedError(
                "this rule needs training by class: pass train_classes= to serve_auditor"
            )
        if "classes" not in self.done:
            states = self.train_classes(self._start(), self.context)
            self.done["classes"] = torch.stack([self.model.layout.flatten(s).cpu() for s in states])
        updates = require_finite(self.done["classes"] - self.model.weights)
        return rules.References(updates, torch.full((len(updates),), torch.inf))

    def update(self) -> Tensor:
        return require_finite(self.model.layout.flatten(self._trained) - self.model.weights)

    def buffers(self) -> StateDict:
        return {name: self._trained[name] for name in self.model.buffers}

    def loss(self, weights: Tensor, balanced: bool = False) -> Tensor:
        if self.measure is None:
            raise RefusedError("this rule needs the root loss: pass loss= to serve_auditor")
        state = GlobalModel(self.model.layout, weights, self.model.buffers).state_dict()
        # The model is out of sight, and may be recurrent.
        with without_cudnn() if weights.requires_grad else nullcontext():
            return weights.new_zeros(()) + self.measure(state, self.context)
