"""What a call from Python may change in its process, and puts back."""

import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from floa_app.support.errors import InputError, RunError
from floa_app.support.own_code import own_error, stops_at_own_errors

_Draws = tuple[Any, Any, torch.Tensor]


@dataclass
class Scope:
    """A call's work happens inside. It may be entered again, as it is for each round."""

    _draws: _Draws | None = None

    def seed(self, seed: int) -> None:
        """Inside, seed the global generators, from which only the user's own code draws."""
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(stops_at_own_errors.reset, stops_at_own_errors.set(True))
            undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
            undo.callback(_set_environment, dict(os.environ))
            undo.enter_context(_usual_torch())
            undo.enter_context(self._own_draws())
            try:
                yield
            except (InputError, RunError) as error:
                if (cause := own_error(error)) is None or cause is error:
                    raise
                cause.add_note(str(error))
                raise cause from cause.__cause__

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        outside = _draws()
        _set_draws(self._draws or outside)
        try:
            yield
        finally:
            self._draws = _draws()
            _set_draws(outside)


def _draws() -> _Draws:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_draws(draws: _Draws) -> None:
    random.setstate(draws[0])
    np.random.set_state(draws[1])
    torch.set_rng_state(draws[2])


def _set_environment(wanted: Mapping[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: own for name, own in wanted.items() if os.environ.get(name) != own})


@contextmanager
def _usual_torch() -> Iterator[None]:
    """As in a new process, whatever the caller has set, so that the model is the command's."""
    cudnn = torch.backends.cudnn
    before = torch.get_default_dtype(), cudnn.deterministic, cudnn.benchmark
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(before[0])
        cudnn.deterministic, cudnn.benchmark = before[1:]
