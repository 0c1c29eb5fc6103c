"""Local training algorithms. Subclass `Trainer` to add your own."""

from floa_app.training.local import LocalTraining, Trainer
from floa_app.training.trainers import feddyn, fedprox, fedspeed, floa, sgd

__all__ = ["TRAINERS", "LocalTraining", "Trainer"]

TRAINERS: dict[str, type[Trainer]] = {
    "sgd": sgd.SGD,
    "fl-oa": floa.FLOATrainer,
    "fedspeed": fedspeed.FedSpeed,
    "fedprox": fedprox.FedProx,
    "feddyn": feddyn.FedDyn,
}
