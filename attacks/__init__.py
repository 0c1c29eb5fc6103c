"""The mathematics of each attack, on updates or on data. Needs no flwr."""

from attacks import (
    agnostic,
    backdoors,
    camouflaged,
    crude,
    drifts,
    fang,
    faults,
    flips,
    gaussian,
    informed,
    lasting_backdoors,
    neurotoxin,
    optimised,
    quiet_backdoors,
    statistical,
)
from attacks.base import Attack, Context

__all__ = ["ATTACKS", "Attack", "Context"]


class NoAttack(Attack):
    """Every device is honest."""


ATTACKS: dict[str, type[Attack]] = {
    "none": NoAttack,
    "gaussian": gaussian.Gaussian,
    "neurotoxin": neurotoxin.Neurotoxin,
    "focused-flip": flips.FocusedFlip,
    "sign-flip": flips.SignFlip,
    "label-flip": flips.LabelFlip,
    "alie": statistical.ALIE,
    "ipm": statistical.IPM,
    "min-max": agnostic.MinMax,
    "min-sum": agnostic.MinSum,
    "fang-krum": fang.FangKrum,
    "fang-trimmed-mean": fang.FangTrimmedMean,
    "mimic": statistical.Mimic,
    "scaling": crude.Scaling,
    "free-rider": crude.FreeRider,
    "nan": crude.NaN,
    "infinity": crude.Infinity,
    "rare-word": backdoors.RareWord,
    "rare-values": backdoors.RareValues,
    "unreliable-1": faults.Inverted,
    "unreliable-2": faults.Noisy,
    "unreliable-3": faults.Halved,
    "optimised": optimised.Optimised,
    "camouflaged": camouflaged.Camouflaged,
    "outside-mask": informed.OutsideMask,
    "hidden-payload": informed.HiddenPayload,
    "hidden-flip": informed.HiddenFlip,
    "one-class": informed.OneClass,
    "sleeper": informed.Sleeper,
    "sleeper-on-off": informed.OnOffSleeper,
    "badnets": backdoors.BadNets,
    "model-replacement": backdoors.ModelReplacement,
    "dba": backdoors.DBA,
    "neurotoxin-backdoor": backdoors.NeurotoxinBackdoor,
    "blended": quiet_backdoors.Blended,
    "a3fl": quiet_backdoors.A3FL,
    "layer-wise": quiet_backdoors.LayerWise,
    "covert": quiet_backdoors.Covert,
    "enduring": lasting_backdoors.Enduring,
    "natural": lasting_backdoors.Natural,
    "clean-label": lasting_backdoors.CleanLabel,
    "relabel": flips.Relabel,
    "drift": drifts.Drift,
    "poisonedfl": drifts.PoisonedFL,
}
