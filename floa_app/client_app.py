"""Flower's entry point for a node, as devices or as the auditor."""

from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from floa_app.errors import RunError
from floa_app.parties.device import Node
from floa_app.simulation.workspace import Workspace, open_node
from strategies.flower import wire
from strategies.flower.auditor_app import serve_role
from strategies.protocol.packets import Packet

app = ClientApp()
serve_role(app)


@app.query("prepare")
def prepare(message: Message, context: Context) -> Message:
    _node(wire.from_content(message.content), context)
    return Message(wire.to_content(Packet()), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    request = wire.from_content(message.content)
    return Message(wire.to_content(_node(request, context).train(request)), reply_to=message)


@app.query("audit")
def audit(message: Message, context: Context) -> Message:
    request = wire.from_content(message.content)
    return Message(
        wire.to_content(_node(request, context).audit(request, request.header["auditor"])),
        reply_to=message,
    )


def _node(request: Packet, context: Context) -> Node:
    if "num-partitions" not in context.node_config:
        raise RunError("this node is not part of a simulation")
    return open_node(Workspace(Path(request.header["workspace"])))
