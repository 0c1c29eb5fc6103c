"""A federation of real processes on loopback, through the `floa` command alone."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil


@dataclass
class Federation:
    folder: Path
    floa: str
    environment: dict[str, str]
    running: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return sorted(path.parent.name for path in self.folder.glob("*/party.toml"))

    def start(self, *names: str) -> None:
        for name in names:
            with (self.folder / f"{name}.log").open("ab") as log:
                command = [self.floa, "deploy", "start", str(self.folder / name)]
                self.running[name] = subprocess.Popen(
                    command, stdout=log, stderr=log, env=self.environment
                )

    def processes(self, name: str) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            own = psutil.Process(self.running[name].pid)
            return [own, *own.children(recursive=True)]
        return []

    def measured(self, name: str, *facts: str) -> Iterator[dict[str, Any]]:
        for process in self.processes(name):
            with suppress(psutil.NoSuchProcess):
                yield process.as_dict(facts)

    def rounds(self) -> list[dict[str, Any]]:
        path = self.folder / "server/run/metrics.jsonl"
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]

    def await_round(self, round_: int) -> None:
        while len(self.rounds()) < round_:
            if self.running["server"].poll() is not None and len(self.rounds()) < round_:
                self.require_server()
            time.sleep(0.05)

    def require_server(self) -> None:
        if self.running["server"].poll() is not None:
            raise RuntimeError((self.folder / "server.log").read_text()[-2000:])


@contextmanager
def federation(
    settings: str, floa: str = "floa", checkout: Path | None = None
) -> Iterator[Federation]:
    """A new federation. With a `checkout`, its parties run that code in this environment."""
    environment = os.environ | ({"PYTHONPATH": str(checkout.resolve())} if checkout else {})
    with tempfile.TemporaryDirectory() as scratch:
        made = Federation(Path(scratch, "f"), shutil.which(floa) or floa, environment)
        address = f"--address=127.0.0.1:{_free_port()}"
        command = [made.floa, "deploy", "init", str(made.folder), "--split-data", address]
        subprocess.run(
            [*command, "fraction-train=1", *settings.split()], check=True, env=environment
        )
        for number, name in enumerate(made.names):  # below the ports that connections are given
            path = made.folder / name / "party.toml"
            path.write_text(re.sub(r"(?m)^port = .*", f"port = {21000 + number}", path.read_text()))
        try:
            yield made
        finally:
            for process in made.running.values():
                process.kill()
                process.wait()
            time.sleep(1)  # their children end a moment later


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
