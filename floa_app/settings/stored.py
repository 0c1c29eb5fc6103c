"""The settings that a run or a federation stored, in whichever format version."""

from pathlib import Path

from floa_app.settings.migration import from_version_1
from floa_app.settings.model import Settings, validate
from floa_app.settings.reading import read_toml, with_canonical_keys
from floa_app.support.errors import blame


def stored_settings(path: Path, version: int) -> Settings:
    """The settings in `path`, which a folder of that format version holds, as they were meant."""
    content = read_toml(path)
    with blame(str(path)):
        values = with_canonical_keys(content.items())
        return validate(from_version_1(values) if version == 1 else values)
