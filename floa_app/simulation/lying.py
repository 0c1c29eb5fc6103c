"""A simulated auditor that sides with the attackers."""

from collections.abc import Callable

from strategies.protocol.packets import Packet

_BOOST = 10.0


def lie(answer: Packet, misbehaves: Callable[[int, int], bool]) -> Packet:
    """All trust to the round's attackers, at ten times the length; none to anyone else."""
    header = answer.header
    scores = [float(misbehaves(header["round"], device)) for device in header["devices"]]
    lies = {"scores": scores, "scales": [_BOOST] * len(scores), "reasons": [""] * len(scores)}
    return Packet({**header, **lies}, answer.tensors)
