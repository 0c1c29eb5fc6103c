"""Flower's entry point on a real node. What it raises has a fixed text, and so may leave it."""

from collections.abc import Callable
from functools import cache

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from floa_app.deploy.node import DeployedNode
from floa_app.deploy.trouble import Trouble, told_as
from strategies.flower import wire
from strategies.protocol.packets import Packet

app = ClientApp()


@cache
def _node(*config: tuple[str, object]) -> DeployedNode:
    """It stays with the process, and so does what it has loaded."""
    return DeployedNode(dict(config))


def _handler(
    work: Callable[[DeployedNode, Packet], Packet], trouble: Trouble
) -> Callable[[Message, Context], Message]:
    """`trouble` stands for whatever failure `work` does not name itself."""

    def handle(message: Message, context: Context) -> Message:
        with told_as(Trouble.FILES):
            node = _node(*context.node_config.items())
        with told_as(Trouble.ENVELOPE):
            request = wire.from_content(message.content)
        with told_as(trouble):
            return Message(wire.to_content(work(node, request)), reply_to=message)

    return handle


app.train()(_handler(DeployedNode.train, Trouble.TRAINING))
app.query("budget")(_handler(DeployedNode.tell_budget, Trouble.STATE))
app.query("audit")(_handler(DeployedNode.audit, Trouble.AUDIT))
app.query("gather")(_handler(DeployedNode.gather, Trouble.AUDIT))
app.query("survey")(_handler(DeployedNode.answer_survey, Trouble.DATA))
app.query("proposal")(_handler(DeployedNode.take_proposal, Trouble.PROPOSAL))
app.query("notice")(_handler(DeployedNode.take_notice, Trouble.STATE))
app.query("vote")(_handler(DeployedNode.vote, Trouble.EVALUATION))
app.query("delivery")(_handler(DeployedNode.take_model, Trouble.DELIVERY))
app.query("evaluate")(_handler(DeployedNode.evaluate, Trouble.EVALUATION))
