"""Tell whether one of Flower's differential-privacy wrappers is calling a strategy."""

import inspect

from flwr.serverapp import strategy

from strategies.flower_internals.hooks import hooking

with hooking():
    _WRAPPERS = (
        strategy.DifferentialPrivacyClientSideAdaptiveClipping,
        strategy.DifferentialPrivacyClientSideFixedClipping,
        strategy.DifferentialPrivacyServerSideAdaptiveClipping,
        strategy.DifferentialPrivacyServerSideFixedClipping,
    )


def refuse_privacy_wrappers() -> None:
    """Raise `ValueError` if a wrapper is among the callers, which is the only trace it leaves."""
    for caller in inspect.stack(context=0):
        if caller.frame.f_globals.get("__name__") in {own.__module__ for own in _WRAPPERS}:
            raise ValueError(
                "Flower's differential-privacy wrappers size their noise for equal weights. A "
                "robust rule can give one device far more, so their guarantee would not hold"
            )
