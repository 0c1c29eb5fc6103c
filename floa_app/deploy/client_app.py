"""Flower's entry point on a real node."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from floa_app.deploy.node import DeployedNode
from strategies.flower import wire
from strategies.protocol.packets import Packet

app = ClientApp()


def _handler(
    work: Callable[[DeployedNode, Packet], Packet],
) -> Callable[[Message, Context], Message]:
    def handle(message: Message, context: Context) -> Message:
        reply = work(DeployedNode(context.node_config), wire.from_content(message.content))
        return Message(wire.to_content(reply), reply_to=message)

    return handle


app.train()(_handler(DeployedNode.train))
app.query("audit")(_handler(DeployedNode.audit))
app.query("evaluate")(_handler(DeployedNode.evaluate))
