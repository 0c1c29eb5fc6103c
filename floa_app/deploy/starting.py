"""`floa deploy start`: a party's processes, which end with the command."""

import json
import os
import resource
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from floa_app.deploy import templates
from floa_app.deploy.keys import as_flower_stores_it
from floa_app.deploy.live import Live
from floa_app.deploy.logs import Log
from floa_app.deploy.party import Party, Roster
from floa_app.deploy.reaching import require_server
from floa_app.support.errors import InputError, RunError, describe
from floa_app.support.files import make_folder, write_toml
from floa_app.support.processes import is_listening, running, search_path, wait_for_port

if TYPE_CHECKING:
    from strategies.flower_internals.control import Control

START_LOCK = ".start.lock"

_TIME_TO_LEAVE = 5.0  # for a SuperNode to tell the server
_LONGEST_PAUSE = 10.0
_MALLOC = {
    "MALLOC_ARENA_MAX": "2",  # else glibc keeps freed messages in a heap for each thread
    # The memory of one 5 MiB piece then serves the next, and is not fetched from the kernel anew.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def find_nginx() -> str:
    """The path of nginx, which Debian keeps outside an ordinary user's PATH."""
    if (nginx := shutil.which("nginx", path=os.pathsep.join([search_path(), "/usr/sbin"]))) is None:
        raise InputError("the server needs nginx; on Debian, apt-get install nginx-light")
    return nginx


def _environment(party: Party) -> dict[str, str]:
    home = party.folder / "flwr"
    home.mkdir(exist_ok=True)
    caches = {
        "FLOA_CACHE_DIR": str(home / "cache"),
        "NUMBA_CACHE_DIR": str(home / "numba"),
        "MPLCONFIGDIR": str(home / "mpl"),
    }
    ours = {"FLWR_HOME": str(home), "PATH": search_path(), "PYTHONUNBUFFERED": "1"}
    return {**_MALLOC, **caches, **os.environ, **templates.NO_TELEMETRY, **ours}


@contextmanager
def started(party: Party) -> Iterator[Log]:
    """The party's log, which records how this start ends. A second start is refused."""
    config = party.config
    make_folder(party.folder, private=True)  # an archive may have lost its permissions
    with ExitStack() as stack:
        try:  # `floa status` holds the lock for a moment
            stack.enter_context(FileLock(party.folder / START_LOCK, timeout=0.5))
        except Timeout:
            raise InputError(f"{config.name} is already running from {party.folder}") from None
        # A copy of the folder has its own lock, but would take the other's SuperLink for its own.
        for port in filter(is_listening, filter(None, (config.port, config.metrics_port))):
            raise RunError(f"port {port} is in use; is {config.name} running from another folder?")
        say = stack.enter_context(closing(Log(party)))
        try:
            yield say
        except (SystemExit, KeyboardInterrupt):
            say("Stopped by a signal. Nothing that was committed is lost; start it again to go on.")
            raise
        except Exception as error:
            say(f"ERROR: {describe(error)}")
            raise


def start_node(party: Party, say: Log) -> None:
    """Run the SuperNode until stopped. It exits while it is unregistered, so it is restarted."""
    config, folder, environment = party.config, party.folder, _environment(party)
    node_config = {"party": str(folder), **config.model_dump(by_alias=True)}
    write_toml(folder / "flwr/node-config.toml", node_config)
    command = [
        *(sys.executable, "-P", "-m", "floa_app.deploy.supernode", str(folder)),
        *("--superlink", config.address, "--root-certificates", str(folder / "ca.crt")),
        *("--auth-supernode-private-key", str(folder / "node.key")),
        *("--host", "127.0.0.1", "--port", str(config.port), "--isolation", "process"),
        *("--node-config", str(folder / "flwr/node-config.toml")),
    ]
    pause = 1.0
    while True:
        began = time.monotonic()
        Live(folder).update({"working": False, "contact": None, "refusal": ""})
        with running(command, environment, say, _TIME_TO_LEAVE) as process:
            process.wait()
        _raise_refusal(folder)
        pause = 1 if time.monotonic() - began > 60 else min(2 * pause, _LONGEST_PAUSE)
        cause = _why_it_ended(party)
        Live(folder).update({"working": False, "contact": None, "ended": cause})
        say(f"ERROR: The SuperNode ended, and starts again in {pause:.0f} s: {cause}")
        time.sleep(pause)


def _why_it_ended(party: Party) -> str:
    try:
        require_server(party)
    except InputError as error:
        return str(error)
    return "the server answers, so unless the log says otherwise, it does not know this node's key"


def start_server(
    party: Party, resume_from: int, say: Log, when_up: Callable[[], None] = lambda: None
) -> None:
    """Start or resume the run in `run/`, and return when it ends.

    Args:
        resume_from: The round whose checkpoint to go back to, or 0 for the last.
        when_up: Called once nodes can connect.
    """
    from strategies.flower_internals.control import Control  # which a node is spared
    from strategies.flower_internals.shelf import Shelf

    folder, environment, began = party.folder, _environment(party), time.time()
    party.require_enough_sites()
    party.require_can_listen()
    _allow_all_files()
    Live(folder).update({"phase": "starting", "connected": [], "awaited": [], "refusal": ""})
    address, authority = f"127.0.0.1:{party.config.port}", folder / "ca.crt"
    link = {"address": address, "root-certificates": str(authority)}
    write_toml(folder / "flwr/config.toml", {"superlink": {"default": "floa", "floa": link}})
    write_toml(folder / "flwr/run-config.toml", {"party": str(folder), "resume-from": resume_from})
    proxy = [find_nginx(), "-p", f"{folder}/", "-c", "nginx.conf", "-e", "stderr"]
    run = ["flwr", "run", str(folder / "floa-run"), "--stream"]
    run += ["--run-config", str(folder / "flwr/run-config.toml")]
    with ExitStack() as stack:
        stack.callback(Shelf(folder).empty)  # last, so that no update stays on the disk
        services = []

        def serve(command: list[str], name: str, host: str, port: int) -> None:
            log = stack.enter_context(closing(Log(party, name, shown=False)))
            services.append(stack.enter_context(running(command, environment, log)))
            wait_for_port(port, services[-1], log.path, host=host)

        serve(_superlink(party), "superlink.log", "127.0.0.1", party.config.port)
        control = stack.enter_context(closing(Control(address, authority.read_bytes())))
        control.stop_runs()
        _follow(roster := party.roster(), control, say)  # before any node can connect
        templates.write_nginx(party, len(roster.members))
        serve(proxy, "nginx.log", party.config.own_host, party.config.public_port)
        when_up()
        stream = stack.enter_context(running(run, environment, say))
        while stream.poll() is None:
            if any(service.poll() is not None for service in services):
                raise RunError(f"the SuperLink or nginx ended; see the logs in {folder}")
            if roster != (roster := party.roster()):
                _follow(roster, control, say)
                if templates.write_nginx(party, len(roster.members)):
                    os.kill(int((folder / "flwr/nginx.pid").read_text()), signal.SIGHUP)
            time.sleep(1)
    _raise_refusal(folder)
    _require_success(folder / "run/summary.json", began)


def _raise_refusal(folder: Path) -> None:
    """Raise what a process of this party noted as its reason not to start."""
    if refusal := Live(folder).facts.get("refusal"):
        raise InputError(refusal)


def _follow(roster: Roster, control: "Control", say: Log) -> None:
    """Register the roster's keys at the SuperLink, and unregister all others."""
    names = {as_flower_stores_it(own.node_key): name for name, own in roster.members.items()}
    wanted = [key for key, name in names.items() if not roster.members[name].revoked]
    removed, added = control.admit_only(sorted(wanted, key=names.__getitem__))
    for key in removed:
        say(f"Revoked {names.get(key, 'a key that was replaced')}")
    for key in added:
        say(f"Registered {names[key]}")


def _superlink(party: Party) -> list[str]:
    folder = party.folder
    return [
        *(sys.executable, "-P", "-m", "strategies.flower_internals.superlink", str(folder)),
        *("--host", "127.0.0.1", "--port", str(party.config.port)),
        *("--control-api-address", "127.0.0.1:0", "--database", str(folder / "flwr/state.db")),
        *("--ssl-ca-certfile", str(folder / "ca.crt")),
        *("--ssl-certfile", str(folder / "server.crt")),
        *("--ssl-keyfile", str(folder / "server.key")),
        *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
    ]


def _allow_all_files() -> None:
    """Raise the limit on open files, of which each connection takes one."""
    with suppress(ValueError):  # macOS states no hard limit, and has one
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _require_success(path: Path, since: float) -> None:
    if not path.exists() or path.stat().st_mtime < since:
        raise RunError("the run did not finish; the log above has the cause")
    if error := json.loads(path.read_text(encoding="utf-8"))["error"]:
        raise RunError(error)
