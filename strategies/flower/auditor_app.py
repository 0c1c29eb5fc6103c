"""Make one node of anyone's Flower app the auditor."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from torch import nn

from strategies import rules
from strategies.audit.auditor import Auditor
from strategies.audit.backend import Tensors
from strategies.audit.callbacks import CallbackRoot, Train, TrainClasses
from strategies.audit.module_backend import ModuleBackend, RootRecipe
from strategies.audit.protocol import Clear, RoundProtocol
from strategies.audit.root import Root, RootTraining
from strategies.flower import wire
from strategies.flower.discretion import clear_to_leave, discreetly
from strategies.flower.memory import InContext, InFolder
from strategies.flower.roles import has_auditor_role, serve_role
from strategies.private.contributors import FEWEST
from strategies.private.keys import KeyFolder
from strategies.private.protocol import Private
from strategies.private.questions import MOST_ROUNDS
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, RefusedError
from strategies.rules.base import require
from strategies.seeding import secret_seed

_FAILED = "the auditor failed; its own log has the cause"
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
    folder: str | Path | None = None,
    private: str | Path | None = None,
    fewest_contributors: int = FEWEST,
    most_audited_rounds: int = MOST_ROUNDS,
    **recipe: Any,
) -> None:
    """Add the auditor's message handlers to `app`.

    Give `model` and `data`, with `loss(outputs, targets)` unless it is cross-entropy. Or give
    `train`, and the other functions that the rule needs. If one of them raises, the server learns
    only that the auditor failed, and the cause goes to the node's own log.

    Args:
        app: Your `ClientApp`.
        rule: The same rule as the strategy's.
        model: A module, or a function that makes one.
        data: The root data: a data set or a loader, or a function from the context to one.
        recipe: With `model`, how your clients train: `steps` (5) of `optimizer(parameters)` (SGD
            at 0.1) on `batch_size` (32) examples. Add `num_classes` if the model has more outputs
            than the task has classes.
        train: Trains from a state dict on the root data, and returns the new state dict.
        loss: With `train`, the root data's loss under a state dict, for rules that need it.
            Some differentiate it, so compute it with `torch.func.functional_call`.
        train_classes: Like `train`, but gives a state dict for each class of the root data.
        is_auditor: Whether this node holds the root data. By default, the node whose config has
            `role="auditor"`, or else the last partition.
        seed: Seeds rules that draw at random. By default it is 0 in a simulation, and a secret
            of this node in deployment.
        folder: Where the evidence against devices is kept, by run, so that it survives a restart
            of this node. Without one it is in `context.state`.
        private: For a private federation, the folder that was given to `make_auditor_key`.
            Its `devices` folder holds the approved devices' public keys, and the record of opened
            masks is kept there too. Give `model` and `data`, which hide the root data better.
        fewest_contributors: With `private`, refuse a step that fewer devices carry.
        most_audited_rounds: With `private`, how many a real node audits over all runs.

    Example:
        ```python
        serve_auditor(client, "fl-oa-cone", model=make_model, data=root_set, folder="evidence")
        ```
    """
    judge = rules.for_an_app(rule)
    protocol: RoundProtocol = Clear()
    if private is not None:
        keys = KeyFolder(Path(private))
        protocol = Private(keys, fewest_contributors, most_rounds=most_audited_rounds)
    protocol.check_rule(judge)
    if train is not None or (model is None and protocol.always_audited and not judge.needs_root):
        given = model is not None or data is not None or recipe
        require(not given, "pass train, or else model= and data=")
    else:
        require(model is not None and data is not None, "pass model= and data=, or else train")
    own_recipe = RootRecipe(loss or nn.functional.cross_entropy, **recipe)
    backend: ModuleBackend | None = None
    serve_role(app, is_auditor)

    def make_root(
        context: Context, *own: *tuple[GlobalModel, int, Tensors, int, str]
    ) -> RootTraining:
        nonlocal backend
        if model is None:
            return CallbackRoot(*own, context, train, loss, train_classes)
        if backend is None:  # on the auditor's node alone, and once
            module = model if isinstance(model, nn.Module) else model()
            backend = ModuleBackend(module, data(context) if callable(data) else data, own_recipe)
        return Root(*own, backend)

    def answer(message: Message, context: Context) -> Message:
        if not is_auditor(context):
            raise RefusedError("this node is not the auditor")
        request = wire.from_content(message.content)
        memory = InFolder(Path(folder, f"run-{context.run_id}")) if folder else InContext(context)
        own_seed = _own_seed(context, request) if seed is None else seed
        auditor = Auditor(judge, partial(make_root, context), memory, own_seed)
        own = protocol
        if isinstance(protocol, Private) and _is_simulated(context, request):
            own = replace(protocol, most_rounds=sys.maxsize)
        return Message(wire.to_content(own.answer(auditor, request)), reply_to=message)

    @app.query("audit")
    def audit(message: Message, context: Context) -> Message:
        if private is not None:
            clear_to_leave(context)
        harmless = RefusedError, rules.CannotAggregateError
        return discreetly(partial(answer, message, context), message, _FAILED, harmless)


def _is_simulated(context: Context, request: Packet) -> bool:
    """Real nodes may have a simulation's config, and a server alone must not fix their draws."""
    looks_simulated = context.node_config.keys() == {"partition-id", "num-partitions"}
    return looks_simulated and request.header.get("simulated") is True


def _own_seed(context: Context, request: Packet) -> int:
    if _is_simulated(context, request):
        return 0
    if _SECRET not in context.state:
        context.state[_SECRET] = ConfigRecord({"seed": str(secret_seed())})
    return int(str(context.state.config_records[_SECRET]["seed"]))
