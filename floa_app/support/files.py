"""Writing files so that a crash or a full disk leaves the old version whole."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from floa_app.support.errors import InputError, blame


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` on success; if `durable`, once on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        yield temporary
        if durable:
            sync(temporary)
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def make_folder(path: Path, private: bool) -> None:
    """Make the folder, if it is new. Only its owner can enter a `private` one, new or not."""
    path.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    if private and path.stat().st_mode & 0o077:
        with blame(f"cannot close {path} to other users; name a new folder inside it"):
            path.chmod(0o700)


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_toml(path: Path, content: Mapping[str, Any]) -> None:
    """Write a TOML file whole, or leave the old one."""
    with replacing(path) as temporary:
        temporary.write_text(tomli_w.dumps(content), encoding="utf-8")


def read_json(path: Path, version: int) -> dict[str, Any]:
    with blame(f"cannot read {path}"):
        content = dict(json.loads(path.read_text(encoding="utf-8-sig")))
    check_version(path, content, version)
    return content


def check_version(path: Path, content: Mapping[str, Any], newest: int) -> None:
    found = content.get("format-version")
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(f"{path} has format version {found}; this release reads up to {newest}")
