"""Settings from a TOML file and from KEY=VALUE arguments."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from floa_app.settings.checking import canonical_key
from floa_app.settings.migration import from_version_1
from floa_app.settings.model import Settings, validate
from floa_app.support.errors import InputError, blame

LARGEST_FILE = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    with blame(f"cannot read {path}"):
        if path.stat().st_size > LARGEST_FILE:
            raise InputError("a settings file may have 1 MiB at most")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def with_canonical_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if canonical_key(key) in values:
            raise InputError(f"{canonical_key(key)} is set twice")
        values[canonical_key(key)] = value
    return values


def parse_assignments(arguments: Iterable[str]) -> dict[str, str]:
    """Values stay text, which validation converts; the last value for a key wins."""
    values = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            raise InputError(f"expected KEY=VALUE, not {argument!r}")
        value = value.strip()
        quoted = len(value) >= 2 and value[0] == value[-1] and value[0] in "\"'"
        is_list = re.search(r'",\s*"', value)  # of quoted names
        values[canonical_key(key)] = value[1:-1] if quoted and not is_list else value
    return values


def read_file(path: Path) -> dict[str, Any]:
    """A user's settings file, which may be the `settings.toml` of an earlier run."""
    values = with_canonical_keys(read_toml(path).items())
    if tables := [key for key, value in values.items() if isinstance(value, dict)]:
        raise InputError(f"{path} must be flat, but has the table [{tables[0]}]")
    return from_version_1(values) if "table-version" in values else values


def read_arguments(arguments: Sequence[str], deployed: bool = False) -> Settings:
    """`[FILE.toml] [KEY=VALUE ...]`"""
    values: dict[str, Any] = {}
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        values, arguments = read_file(Path(arguments[0])), arguments[1:]
    return validate(values | parse_assignments(arguments), deployed)
