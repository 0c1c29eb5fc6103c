"""Attackers who see the round's honest updates, and auditors who side with them.

It wraps a simulation's transport. A deployed server has no such path.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from floa_app.parties.attackers import Threat
from floa_app.parties.experiment import Experiment
from floa_app.simulation.insider import SimulatedInsider
from floa_app.support.errors import RunError, describe
from floa_app.training.state import StateStore
from strategies.protocol.admission import admit_all
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, Reply
from strategies.round import Transport

_BOOST = 10.0


@dataclass(frozen=True)
class Adversary:
    """A `Transport` that replaces the replies of colluding devices and of lying auditors."""

    inner: Transport
    experiment: Experiment
    store: StateStore

    def devices(self) -> Sequence[int]:
        return self.inner.devices()

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterable[tuple[int, Reply]]:
        replies = dict(self.inner.collect(round_, model, selected))
        for threat in self.experiment.threats.all:
            if threat.attack.colludes:
                replies |= self._collude(threat, round_, model, replies)
        return replies.items()

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        replies = dict(self.inner.audit(request))
        for name, reply in list(replies.items())[: self.experiment.liars]:
            replies[name] = self._lie(reply) if isinstance(reply, Packet) else reply
        return replies

    def _collude(
        self, threat: Threat, round_: int, model: GlobalModel, replies: Mapping[int, Reply]
    ) -> dict[int, Reply]:
        experiment, protocol = self.experiment, self.experiment.protocol
        # Masks do not hinder these attackers, so that a private run meets the same worst case.
        admitted = admit_all(protocol.revealed(round_, model, replies.items()), model)
        updates = dict(zip(admitted.devices, admitted.rows, strict=True))
        buffers = dict(zip(admitted.devices, admitted.buffers, strict=True))
        members = [device for device in updates if threat.strikes(round_, device)]
        if not members:
            return {}
        own = torch.stack([updates[device] for device in members])
        others = [update for device, update in updates.items() if device not in members]
        # With no honest device in the round, their own honest training is the best estimate.
        honest = torch.stack(others) if others else own.clone()
        insider = SimulatedInsider(experiment, self.store, round_, model, updates, members)
        context = experiment.attackers.context(threat, model, round_, -1)
        threat.attack.load_state_dict(self.store.load(threat.stream, round_ - 1))
        try:
            crafted = threat.attack.collude(own, honest, replace(context, insider=lambda: insider))
            crafted = crafted.detach().float().expand_as(own)
        except Exception as error:
            raise RunError(f"attack {threat.name} failed: {describe(error)}") from error
        if state := threat.attack.state_dict():
            self.store.save(threat.stream, round_, state)
        encode = protocol.encoder(round_, model)
        return {k: encode(own, buffers[k], k) for k, own in zip(members, crafted, strict=True)}

    def _lie(self, answer: Packet) -> Packet:
        """All trust to the round's attackers, at ten times the length; none to anyone else."""
        if "scores" not in answer.header:
            return answer
        round_, devices = answer.header["round"], answer.header["devices"]
        scores = [float(self.experiment.threats.misbehaves(round_, device)) for device in devices]
        return answer.with_header(
            {"scores": scores, "scales": [_BOOST] * len(scores), "reasons": [""] * len(scores)}
        )
