"""`floa run engine=flower`: a private SuperLink for one run, which ends with it."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from floa_app.settings.fields import Scalar
from floa_app.support.files import write_toml
from floa_app.support.flower_apps import write_app
from floa_app.support.processes import free_port, running, search_path, wait_for_port
from floa_app.support.telemetry import quiet_environment

_LAST_WORD = "progress.png"


@dataclass(frozen=True)
class SuperLink:
    home: Path
    port: int
    environment: Mapping[str, str]
    process: subprocess.Popen[bytes]

    def run(self, config: Mapping[str, Scalar], federation: Mapping[str, Scalar]) -> None:
        """Run the app with these settings, and stream its log to the terminal."""
        write_app(self.home / "floa-run", config)
        # Only by an override can the app tell a given value from a default that is the same.
        write_toml(overrides := self.home / "given.toml", config)
        self.submit(self.home / "floa-run", federation, "--run-config", str(overrides))

    def submit(self, app: Path, federation: Mapping[str, Scalar], *more: str) -> None:
        wait_for_port(self.port, self.process, self.home / "superlink.log")
        options = " ".join(f"{key}={value}" for key, value in federation.items())
        command = ["flwr", "run", str(app), "--stream", "--federation-config", options, *more]
        with running(command, self.environment, subprocess.PIPE) as stream:
            for line in stream.stdout or ():
                print(text := line.decode(errors="replace"), end="", flush=True)
                if text.rstrip().endswith(_LAST_WORD):  # Flower would take seconds to wind down
                    break


@contextmanager
def private_superlink(ray_address: str | None) -> Iterator[SuperLink]:
    """Unlike the daemon that `flwr run` leaves, it has this command's directory and environment."""
    scratch = tempfile.TemporaryDirectory(prefix="floa-", ignore_cleanup_errors=True)
    with scratch as folder, quiet_environment() as quiet:
        home, port = Path(folder), free_port()
        connection = {"default": "floa", "floa": {"address": f"127.0.0.1:{port}", "insecure": True}}
        write_toml(home / "config.toml", {"superlink": connection})
        environment = {
            **({} if ray_address else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}),  # loopback only
            **os.environ,
            **quiet,
            "FLWR_HOME": folder,
            "PYTHONUNBUFFERED": "1",
            "PATH": search_path(),
            "RAY_ADDRESS": ray_address or "local",
        }
        command = [
            "flower-superlink",
            *("--insecure", "--simulation", "--disable-runtime-dependency-installation"),
            *("--host", "127.0.0.1", "--port", str(port), "--control-api-address", "127.0.0.1:0"),
        ]
        with running(command, environment, home / "superlink.log") as process:
            yield SuperLink(home, port, environment, process)
