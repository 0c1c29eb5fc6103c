"""The Flower app that the commands write for a run."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import tomli_w


def write_app(folder: Path, config: Mapping[str, object], package: str = "floa_app") -> None:
    """An app that holds only settings. Its components are the installed package's."""
    components = {
        "serverapp": f"{package}.server_app:app",
        "clientapp": f"{package}.client_app:app",
    }
    app = {"publisher": "floa", "components": components, "config": dict(config)}
    project = {
        "name": "floa-run",
        "version": "1.0.0",
        "description": "One run",
        "license": "Apache-2.0",
    }
    folder.mkdir(parents=True, exist_ok=True)
    text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(text, encoding="utf-8")


def hash_of(app: Path) -> str:
    from flwr.cli.build import build_fab_from_disk  # slow to import

    return hashlib.sha256(build_fab_from_disk(app)).hexdigest()
