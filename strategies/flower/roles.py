"""Which of a Flower app's nodes is the auditor."""

import time
from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from strategies.flower import wire
from strategies.flower.discretion import clear_to_leave, discreetly
from strategies.protocol.packets import Packet

_ROLE = "query.role"


def has_auditor_role(context: Context) -> bool:
    """`role="auditor"` in the node's config; in a simulation, which has none, the last node."""
    config = context.node_config
    if "role" in config or "num-partitions" not in config:
        return config.get("role") == "auditor"
    return config.get("partition-id") == int(config["num-partitions"]) - 1


def serve_role(app: ClientApp, is_auditor: Callable[[Context], bool] = has_auditor_role) -> None:
    """Add the handler by which `find_auditor` asks a node whether it audits."""

    @app.query("role")
    def role(message: Message, context: Context) -> Message:
        def answer() -> Message:
            content = wire.to_content(Packet({"auditor": bool(is_auditor(context))}))
            return Message(content, reply_to=message)

        clear_to_leave(context)
        return discreetly(answer, message, "is_auditor failed; the node's own log has the cause")


def find_auditor(grid: Grid, timeout: float = 300.0) -> int:
    """The id of a simulation's auditor, found by asking the nodes, since their ids are random.

    Args:
        grid: The one that the `ServerApp` got.
        timeout: Seconds to wait for the nodes to start.

    Example:
        ```python
        strategy = RobustStrategy("fl-oa-cone", auditor=find_auditor(grid))
        ```

    Raises:
        ValueError: On real nodes, where a device could claim the role and get every update.
            Give the strategy the id under which you registered the auditor's key.
    """
    # Slow to import, and no node needs them.
    from strategies.flower.exchange import NO_REPLY, exchange_packets
    from strategies.flower_internals.grids import is_simulation

    if not is_simulation(grid):
        raise ValueError(
            "these nodes are real, so any of them could claim to be the auditor and get every "
            "update. In place of find_auditor(grid), pass auditor=<node id>: the id that "
            "`flwr supernode register` gave for the auditor's key"
        )
    deadline = time.monotonic() + timeout
    asked: set[int] = set()
    while (left := deadline - time.monotonic()) > 0:
        new = set(grid.get_node_ids()) - asked
        asked |= new
        questions = {node: wire.request(wire.to_content(Packet()), node, _ROLE) for node in new}
        claims = []
        for node, reply in exchange_packets(grid, questions, left):
            if reply == NO_REPLY:
                continue
            if not isinstance(reply, Packet):
                raise RuntimeError(f"a node did not say its role; {reply.reason}")
            if reply.header.get("auditor") is True:
                claims.append(node)
        if len(claims) > 1:
            raise RuntimeError(f"several nodes claim to be the auditor: {sorted(claims)}")
        if claims:
            return claims[0]
        time.sleep(0.1)
    raise TimeoutError(f"none of {len(asked)} nodes said within {timeout:g} s that it audits")
