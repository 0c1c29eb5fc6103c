"""The Flower app that the commands write for a run."""

from collections.abc import Mapping
from pathlib import Path

from floa_app.support.files import write_toml


def write_app(folder: Path, config: Mapping[str, object], package: str = "floa_app") -> None:
    """Write an app that holds only settings. Its components are the installed `package`'s."""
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
    write_toml(folder / "pyproject.toml", {"project": project, "tool": {"flwr": {"app": app}}})
