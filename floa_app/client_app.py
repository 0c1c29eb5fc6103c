"""Flower's entry point for a node, as devices or as the auditor."""

from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from floa_app.parties.experiment import Experiment
from floa_app.simulation.workspace import Workspace, open_experiment
from floa_app.support.errors import RunError
from floa_app.training.state import StateStore
from strategies.flower import wire
from strategies.flower.roles import serve_role
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, bundle

app = ClientApp()
serve_role(app)


@app.query("prepare")
def prepare(message: Message, context: Context) -> Message:
    """Load the experiment, so that no round's timeout has to cover that."""
    _open(wire.from_content(message.content), context)
    return Message(wire.to_content(Packet()), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the devices that the request names, and reply with all their updates."""
    request = wire.from_content(message.content)
    experiment, store = _open(request, context)
    model = GlobalModel.of(request.tensors, experiment.initial_model.buffers)
    header = request.header
    replies = experiment.make_devices(store).train(header["round"], model, header["devices"])
    return Message(wire.to_content(bundle(replies)), reply_to=message)


@app.query("audit")
def audit(message: Message, context: Context) -> Message:
    """Answer as the auditor that the request names."""
    request = wire.from_content(message.content)
    experiment, store = _open(request, context)
    answer = experiment.audit(store, request, request.header["auditor"])
    return Message(wire.to_content(answer), reply_to=message)


def _open(request: Packet, context: Context) -> tuple[Experiment, StateStore]:
    if "num-partitions" not in context.node_config:
        raise RunError("this node is not part of a simulation")
    workspace = Workspace(Path(request.header["workspace"]))
    return open_experiment(workspace), workspace.store()
