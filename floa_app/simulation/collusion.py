"""Attackers who see the round's honest updates. A deployed server has no such path."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from floa_app.errors import RunError, describe
from floa_app.parties.experiment import Experiment
from floa_app.parties.threats import Threat
from floa_app.simulation.insider import Insider
from floa_app.training.state import StateStore
from strategies.protocol.admission import admit_all
from strategies.protocol.encodings import encode_upload
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Reply


def collude(
    experiment: Experiment,
    store: StateStore,
    round_: int,
    model: GlobalModel,
    replies: Mapping[int, Reply],
) -> Mapping[int, Reply]:
    for threat in experiment.threats.all:
        if threat.attack.colludes:
            replies = {**replies, **_craft(threat, experiment, store, round_, model, replies)}
    return replies


def _craft(
    threat: Threat,
    experiment: Experiment,
    store: StateStore,
    round_: int,
    model: GlobalModel,
    replies: Mapping[int, Reply],
) -> dict[int, Reply]:
    admitted, _ = admit_all(replies, model)
    updates = {device: upload.update for device, upload in admitted.items()}
    members = [device for device in admitted if threat.strikes(round_, device)]
    if not members:
        return {}
    own = torch.stack([updates[device] for device in members])
    others = [update for device, update in updates.items() if device not in members]
    # With no honest device in the round, their own honest training is the best estimate.
    honest = torch.stack(others) if others else own.clone()
    insider = Insider(experiment, store, round_, model, updates, members)
    context = replace(experiment.attack_context(threat, model, round_, -1), insider=lambda: insider)
    threat.attack.load_state_dict(store.load(threat.stream, round_ - 1))
    try:
        crafted = threat.attack.collude(own, honest, context).detach().float().expand_as(own)
    except Exception as error:
        raise RunError(f"attack {threat.name} failed: {describe(error)}") from error
    if state := threat.attack.state_dict():
        store.save(threat.stream, round_, state)
    return {
        device: encode_upload(update, admitted[device].buffers, experiment.upload)
        for device, update in zip(members, crafted, strict=True)
    }
