"""`floa deploy start`: a party's processes, which end with the command."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from floa_app.deploy import templates
from floa_app.deploy.party import Party
from floa_app.errors import InputError, RunError
from floa_app.processes import is_listening, running, search_path, wait_for_port

Say = Callable[[str], None]


def find_nginx() -> str:
    if (nginx := shutil.which("nginx", path=os.pathsep.join([search_path(), "/usr/sbin"]))) is None:
        raise InputError("the server needs nginx; on Debian, apt-get install nginx-light")
    return nginx


def _environment(party: Party) -> dict[str, str]:
    home = party.folder / "flwr"
    home.mkdir(exist_ok=True)
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    caches = {
        "FLOA_CACHE_DIR": str(home / "cache"),
        "NUMBA_CACHE_DIR": str(home / "numba"),
        "MPLCONFIGDIR": str(home / "mpl"),
    }
    return {**quiet, **caches, **os.environ, "FLWR_HOME": str(home), "PATH": search_path()}


def start(party: Party, resume_from: int, say: Say) -> None:
    config = party.config
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(party.folder / ".start.lock", timeout=0))
        except Timeout:
            raise InputError(f"{config.name} is already running from {party.folder}") from None
        # A copy of the folder has its own lock, but would take the other's SuperLink for its own.
        if is_listening(config.port):
            raise RunError(
                f"port {config.port} is in use; is {config.name} running from another folder?"
            )
        if config.role == "server":
            start_server(party, resume_from, say)
        else:
            _start_node(party, say)


def _start_node(party: Party, say: Say) -> None:
    """Runs until stopped. The SuperNode exits while it is unregistered, so it is restarted."""
    config, folder, environment = party.config, party.folder, _environment(party)
    node_config = {"party": str(folder), **config.model_dump(by_alias=True)}
    (folder / "flwr/node-config.toml").write_text(tomli_w.dumps(node_config), encoding="utf-8")
    command = [
        *(sys.executable, "-P", "-m", "floa_app.deploy.supernode", str(folder)),
        *("--superlink", config.address, "--root-certificates", str(folder / "ca.crt")),
        *("--auth-supernode-private-key", str(folder / "node.key")),
        *("--host", "127.0.0.1", "--port", str(config.port)),
        *("--node-config", str(folder / "flwr/node-config.toml")),
    ]
    while True:
        with running(command, environment) as process:
            process.wait()
        say("The SuperNode ended; starting it again in 10 s. `floa deploy check` may say why.")
        time.sleep(10)


class _Control:
    """Flower's command line, on the SuperLink's loopback port."""

    def __init__(self, party: Party) -> None:
        self._party, self.environment = party, _environment(party)
        link = {
            "address": f"127.0.0.1:{party.config.port}",
            "root-certificates": str(party.folder / "ca.crt"),
        }
        text = tomli_w.dumps({"superlink": {"default": "floa", "floa": link}})
        (party.folder / "flwr/config.toml").write_text(text, encoding="utf-8")

    def call(self, *arguments: str) -> dict[str, Any]:
        done = subprocess.run(
            ["flwr", *arguments, "--format", "json"],
            env=self.environment,
            capture_output=True,
            text=True,
        )
        answer = json.loads(done.stdout) if done.stdout.lstrip().startswith("{") else {}
        if not answer.get("success"):
            raise RunError(
                f"flwr {' '.join(arguments)} failed: {(done.stdout + done.stderr)[-500:]}"
            )
        return dict(answer)

    def stop_earlier_runs(self) -> None:
        for run in self.call("ls")["runs"]:
            if not run["status"].startswith("finished"):
                self.call("stop", run["run-id"])

    def follow_roster(self, say: Say) -> None:
        """Register the roster's new members, and unregister the revoked."""
        path = self._party.folder / "flwr/registered.json"
        registered = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        for name, member in self._party.roster().members.items():
            if member.revoked and name in registered:
                self.call("supernode", "unregister", registered.pop(name))
            elif not member.revoked and name not in registered:
                (key := path.with_name("new-node.pub")).write_text(
                    member.node_key, encoding="utf-8"
                )
                registered[name] = str(self.call("supernode", "register", str(key))["node-id"])
            else:
                continue
            path.write_text(json.dumps(registered), encoding="utf-8")
            say(f"{'Revoked' if member.revoked else 'Registered'} {name}")


def start_server(
    party: Party, resume_from: int, say: Say, when_up: Callable[[], None] = lambda: None
) -> None:
    """Starts or resumes the run in `run/`, and ends when it does."""
    config, folder, nginx, control = party.config, party.folder, find_nginx(), _Control(party)
    (folder / "nginx.conf").write_text(templates.nginx_configuration(config), encoding="utf-8")
    superlink = [
        *(sys.executable, "-P", "-m", "floa_app.deploy.superlink", str(folder)),
        *("--host", "127.0.0.1", "--port", str(config.port)),
        *("--control-api-address", "127.0.0.1:0", "--database", str(folder / "flwr/state.db")),
        *(
            "--ssl-ca-certfile",
            str(folder / "ca.crt"),
            "--ssl-certfile",
            str(folder / "server.crt"),
        ),
        *("--ssl-keyfile", str(folder / "server.key")),
        *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
    ]
    proxy = [nginx, "-p", f"{folder}/", "-c", "nginx.conf", "-e", "stderr"]
    (folder / "flwr/run-config.toml").write_text(
        tomli_w.dumps({"party": str(folder), "resume-from": resume_from}), encoding="utf-8"
    )
    run = [
        "flwr",
        "run",
        str(folder / "floa-run"),
        "--stream",
        "--run-config",
        str(folder / "flwr/run-config.toml"),
    ]
    began = time.time()
    with ExitStack() as stack:
        services = []
        for command, port, log in (
            (superlink, config.port, "superlink.log"),
            (proxy, int(config.address.rpartition(":")[2]), "nginx.log"),
        ):
            services.append(
                stack.enter_context(running(command, control.environment, folder / log))
            )
            wait_for_port(port, services[-1], folder / log)
            if command is superlink:  # before any node can connect
                control.stop_earlier_runs()
                control.follow_roster(say)
        when_up()
        stream = stack.enter_context(running(run, control.environment))
        while stream.poll() is None:
            if any(service.poll() is not None for service in services):
                raise RunError(f"the SuperLink or nginx ended; see the logs in {folder}")
            control.follow_roster(say)
            time.sleep(1)
    _require_success(folder / "run/summary.json", began)


def _require_success(path: Path, since: float) -> None:
    if not path.exists() or path.stat().st_mtime < since:
        raise RunError("the run did not finish; the log above has the cause")
    if error := json.loads(path.read_text(encoding="utf-8"))["error"]:
        raise RunError(error)
