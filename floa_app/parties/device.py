"""Devices: honest training, and whatever their attack does on the device itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

import attacks
from floa_app.parties.accounts import SPENT, pay
from floa_app.parties.experiment import Experiment
from floa_app.support.own_code import survived
from floa_app.training.batches import Job, Noise
from floa_app.training.learner import Trained
from floa_app.training.state import StateStore
from strategies.private.sealing import Occasion
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, Reply
from strategies.seeding import derive_seed


@dataclass(frozen=True)
class _Device:
    id: int
    job: Job
    strikes: Sequence[tuple[attacks.Attack, attacks.Context]]


@dataclass(frozen=True)
class Devices:
    experiment: Experiment
    store: StateStore

    def train(self, round_: int, model: GlobalModel, ids: Sequence[int]) -> dict[int, Reply]:
        model = model.to(self.experiment.device)
        devices = [self._device(k, round_, model) for k in ids]
        occasion = self.experiment.occasion(round_, model)
        replies: dict[int, Reply] = {}
        for group in self.experiment.learner.groups([device.job for device in devices]):
            if self.experiment.learner.budget:
                replies |= {devices[i].id: self._train_noisily(devices[i], occasion) for i in group}
            else:
                replies |= self._train_group([devices[i] for i in group], occasion)
        return replies

    def _train_noisily(self, device: _Device, occasion: Occasion) -> Reply:
        learner, secrecy = self.experiment.learner, self.experiment.secrecy
        assert learner.budget is not None
        cost = learner.cost(len(device.job.rows))
        account = secrecy.account(self.store, device.id, occasion.round)
        if (epsilon := pay(account, learner.budget, cost)) is None:
            return Failure(SPENT)
        noise = Noise(cost, secrecy.noise_seed(occasion.round, device.id))
        device = replace(device, job=replace(device.job, noise=noise))
        reply = self._train_group([device], occasion)[device.id]
        return reply.with_header({"epsilon": epsilon}) if isinstance(reply, Packet) else reply

    def _device(self, device: int, round_: int, model: GlobalModel) -> _Device:
        experiment = self.experiment
        strikes = [
            (threat.attack, experiment.attack_context(threat, model, round_, device))
            for threat in experiment.threats.striking(round_, device)
        ]

        def poison(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            for attack, context in strikes:
                inputs, targets = attack.poison(inputs, targets, context)
            return inputs, targets

        poisons = any(type(attack).poison is not attacks.Attack.poison for attack, _ in strikes)
        masks = (attack.frozen(context) for attack, context in strikes)
        frozen = next((mask for mask in masks if mask is not None), None)
        seed = derive_seed(experiment.seed, "batches", round_, device)
        if experiment.real and experiment.contributors:  # or a repeated round repeats the update
            seed = derive_seed(experiment.real.draw().hex())
        job = Job(
            experiment.split.devices[device],
            seed,
            f"device-{device}",
            poison if poisons else None,
            frozen,
        )
        return _Device(device, job, strikes)

    def _train_group(self, devices: Sequence[_Device], occasion: Occasion) -> Mapping[int, Reply]:
        round_, model = occasion.round, occasion.model
        try:
            jobs = [device.job for device in devices]
            results = self.experiment.learner.train_group(model, round_, jobs, self.store)
        except OSError:
            raise  # a full disk is the node's trouble, not one device's
        except Exception as error:
            if len(devices) == 1:
                return {devices[0].id: self._crash(error)}
            # One device's crash must not cost the others their updates.
            alone = (
                self._train_group([self._device(d.id, round_, model)], occasion) for d in devices
            )
            return {device: reply for replies in alone for device, reply in replies.items()}
        pairs = zip(devices, results, strict=True)
        return {device.id: self._upload(device, trained, occasion) for device, trained in pairs}

    def _upload(self, device: _Device, trained: Trained, occasion: Occasion) -> Reply:
        try:
            update = trained.update
            for attack, context in device.strikes:
                update = attack.corrupt(update, context)
            return self.experiment.encode(replace(trained, update=update), occasion, device.id)
        except Exception as error:
            return self._crash(error)

    def _crash(self, error: Exception) -> Failure:
        if self.experiment.real:  # the error may quote its data, so it must not become a reply
            raise error
        return Failure(f"the device crashed: {survived(error)}")
