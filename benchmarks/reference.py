"""The reference experiments that the docs' figures refer to."""

from pathlib import Path

from floa_app.settings.fields import Scalar
from floa_app.settings.reading import read_toml

Config = dict[str, Scalar]

_SWEEPS = Path(__file__).parent / "sweeps"

YARDSTICK: Config = read_toml(_SWEEPS / "yardstick.toml")
UNRELIABLE: Config = read_toml(_SWEEPS / "unreliable.toml")
