"""Devices: honest training, and whatever their attack does on the device itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

import attacks
from floa_app.parties.accounts import SPENT, pay
from floa_app.parties.attackers import Attackers
from floa_app.parties.secrecy import Secrecy
from floa_app.support.own_code import survived
from floa_app.training.batches import Job, Noise
from floa_app.training.learner import Learner, Trained
from floa_app.training.state import StateStore
from strategies.audit.protocol import Encode, RoundProtocol
from strategies.private.exposure import EXPOSED, ExposedError, Guard
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, Reply
from strategies.seeding import derive_seed


@dataclass(frozen=True)
class _Device:
    id: int
    job: Job
    strikes: Sequence[tuple[attacks.Attack, attacks.Context]]


class _Round(NamedTuple):
    number: int
    model: GlobalModel
    encode: Encode


@dataclass(frozen=True)
class Devices:
    """The devices that this process plays.

    Attributes:
        learner: The model, and how to train it.
        rows: Each device's examples, by its id.
        seed: Of their batches.
        store: What their trainers remember.
        protocol: How their updates leave.
        secrecy: Where their noise and their accounts come from.
        attackers: Which of them misbehave, and how.
        guard: In a private run without noise, what bounds the numbers opened about each.
    """

    learner: Learner
    rows: Sequence[np.ndarray]
    seed: int
    store: StateStore
    protocol: RoundProtocol
    secrecy: Secrecy
    attackers: Attackers
    guard: Guard | None = None

    def train(self, round_: int, model: GlobalModel, ids: Sequence[int]) -> dict[int, Reply]:
        """Each device's reply. In a simulation, one that crashes costs only its own update."""
        model = model.to(self.learner.network.initial.weights.device)
        now = _Round(round_, model, self.protocol.encoder(round_, model))
        replies: dict[int, Reply] = {k: Failure(EXPOSED) for k in ids if not self._may_show(k)}
        idle = [k for k in ids if k not in replies and self._need_not_train(round_, k)]
        untrained = Trained(model.weights, model.buffers)
        replies |= {k: self._upload(self._device(k, now), untrained, now) for k in idle}
        devices = [self._device(k, now) for k in ids if k not in replies]
        for group in self.learner.groups([device.job for device in devices]):
            if self.learner.budget:
                replies |= {devices[i].id: self._train_noisily(devices[i], now) for i in group}
            else:
                replies |= self._train_group([devices[i] for i in group], now)
        return {k: replies[k] for k in ids} if idle else replies

    def _may_show(self, device: int) -> bool:
        """Whether its guard lets it take part, in which case the round is booked."""
        try:
            if self.guard:
                self.guard.of_device(len(self.rows[device]), self.secrecy).pay()
        except ExposedError:
            if self.secrecy.is_real:  # for its own log
                raise
            return False
        return True

    def _need_not_train(self, round_: int, device: int) -> bool:
        """Only where each device trains by itself, so that the others round as they did."""
        threats = self.attackers.threats.all
        moot = any(threat.makes_training_moot(round_, device) for threat in threats)
        return moot and self.learner.in_threads

    def _train_noisily(self, device: _Device, now: _Round) -> Reply:
        learner, secrecy = self.learner, self.secrecy
        assert learner.budget is not None
        cost = learner.cost(len(device.job.rows))
        account = secrecy.account(self.store, device.id, now.number)
        if (epsilon := pay(account, learner.budget, cost)) is None:
            return Failure(SPENT)
        noise = Noise(cost, secrecy.noise_seed(now.number, device.id))
        device = replace(device, job=replace(device.job, noise=noise))
        reply = self._train_group([device], now)[device.id]
        return reply.with_header({"epsilon": epsilon}) if isinstance(reply, Packet) else reply

    def _device(self, device: int, now: _Round) -> _Device:
        strikes = [
            (threat.attack, self.attackers.context(threat, now.model, now.number, device))
            for threat in self.attackers.threats.striking(now.number, device)
        ]

        def poison(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            for attack, context in strikes:
                inputs, targets = attack.poison(inputs, targets, context)
            return inputs, targets

        poisons = any(type(attack).poison is not attacks.Attack.poison for attack, _ in strikes)
        masks = (attack.frozen(context) for attack, context in strikes)
        frozen = next((mask for mask in masks if mask is not None), None)
        seed = derive_seed(self.seed, "batches", now.number, device)
        if self.secrecy.is_real and not self.protocol.allows_repeats:
            seed = derive_seed(self.secrecy.draw().hex())
        job = Job(self.rows[device], seed, f"device-{device}", poison if poisons else None, frozen)
        return _Device(device, job, strikes)

    def _train_group(self, devices: Sequence[_Device], now: _Round) -> Mapping[int, Reply]:
        try:
            jobs = [device.job for device in devices]
            results = self.learner.train_group(now.model, now.number, jobs, self.store)
        except OSError:
            raise  # a full disk is the node's trouble, not one device's
        except Exception as error:
            if len(devices) == 1:
                return {devices[0].id: self._crash(error)}
            # One device's crash must not cost the others their updates.
            alone = (self._train_group([self._device(d.id, now)], now) for d in devices)
            return {device: reply for replies in alone for device, reply in replies.items()}
        pairs = zip(devices, results, strict=True)
        return {device.id: self._upload(device, trained, now) for device, trained in pairs}

    def _upload(self, device: _Device, trained: Trained, now: _Round) -> Reply:
        try:
            update = trained.update
            for attack, context in device.strikes:
                update = attack.corrupt(update, context)
            return now.encode(update.detach().float(), trained.buffers, device.id)
        except Exception as error:
            return self._crash(error)

    def _crash(self, error: Exception) -> Failure:
        if self.secrecy.is_real:  # the error may quote its data, so it must not become a reply
            raise error
        return Failure(f"the device crashed: {survived(error)}")
