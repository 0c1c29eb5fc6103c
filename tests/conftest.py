import json
import os
import socket
import subprocess
import sysconfig
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import settings as hypothesis_settings
from typer.testing import CliRunner

from floa_app.cli.main import app
from floa_app.sweeps.worker import run_job

hypothesis_settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None
)
hypothesis_settings.load_profile("seeded")

PROJECT = Path(__file__).parent.parent

# Flower sends telemetry, and the hub client goes online, unless told otherwise.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    UV_OFFLINE="1",
)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite runs on two workers, unless `-n` says otherwise."""
    whole = config.args_source is not pytest.Config.ArgsSource.ARGS
    if whole and not hasattr(config, "workerinput") and config.getoption("numprocesses", 0) is None:
        config.option.numprocesses, config.option.dist = 2, "loadfile"


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    os.environ["FLOA_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("hub"))
    torch.set_num_threads(1)


class Finished:
    """A command's exit code and output, and the run folder that it left."""

    def __init__(self, code, output, folder):
        self.code, self.output, self.folder = code, output, folder

    @property
    def summary(self):
        assert (self.folder / "summary.json").exists(), self.output
        return json.loads((self.folder / "summary.json").read_text())

    def lines(self, name):
        return [
            json.loads(line) for line in (self.folder / f"{name}.jsonl").read_text().splitlines()
        ]

    @property
    def weights(self):
        from safetensors.torch import load_file

        assert self.summary["status"] == "finished", self.output
        state = load_file(self.folder / "model.safetensors")
        return torch.cat([state[name].flatten().float() for name in sorted(state)])


@pytest.fixture
def floa(tmp_path, monkeypatch):
    """`floa run` in this process, in an empty folder. Three rounds unless told otherwise."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugins")
    monkeypatch.setattr("floa_app.runs.display.LogDisplay.plot", lambda *_: None)

    def run(*arguments):
        folder = Path(tempfile.mkdtemp(dir=tmp_path, prefix=".run"))
        file = [a for a in arguments[:1] if "=" not in a]
        command = [
            "run",
            *file,
            f"output-dir={folder}",
            "num-server-rounds=3",
            *arguments[len(file) :],
        ]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        return Finished(result.exit_code, result.output, folder)

    return run


SMALL_FEDERATION = ["hidden-size=8", "num-devices=4", "num-server-rounds=2", "attack=none"]


@pytest.fixture
def init(floa):
    """`floa deploy init` of a small federation in `f`, with each party's data."""

    def write(*settings):
        usual = *SMALL_FEDERATION, "private=false"
        command = ["deploy", "init", "f", *usual, *settings, "--split-data"]
        done = CliRunner().invoke(app, command, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return Path("f").absolute()

    return write


class InProcess:
    """Stands in for Ray, and notes the cells that it is given."""

    slots = 1

    def __init__(self):
        self.cells = []

    def run(self, jobs):
        for job in jobs:
            self.cells.append(job.cell)
            run_job(job)
            yield job


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """`floa sweep` of a file with this text, without Ray. `ran` lists the cells that it started."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugins")

    def run(text, *arguments, report=False, folder="runs/s"):
        pool = InProcess()
        Path("s.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        with monkeypatch.context() as patch:
            patch.setattr("floa_app.sweeps.sweep.pool_for", lambda *_: nullcontext(pool))
            if not report:
                patch.setattr("floa_app.reports.writing.write_report", lambda *_: None)
            command = ["sweep", "s.toml", f"output-dir={folder}", *arguments]
            result = CliRunner().invoke(app, command, catch_exceptions=False)
        finished = Finished(result.exit_code, result.output, tmp_path / folder)
        finished.ran = pool.cells
        return finished

    return run


@pytest.fixture(scope="session")
def link_state(tmp_path_factory):
    from link import sql_state

    return sql_state(tmp_path_factory.mktemp("link") / "state.db")


@pytest.fixture
def make_link(link_state, monkeypatch):
    """Each new link starts empty, and ends the one before."""
    from link import Link

    return lambda *door: Link(link_state, monkeypatch, *door)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Sandbox:
    """A temporary home for commands that start Flower or Ray."""

    def __init__(self, home):
        self.home = home
        # Without this file Ray asks cloud metadata addresses when it starts.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | {
            "HOME": str(home),
            "FLWR_HOME": str(home / "flwr"),
            # As in this process: other threads round differently, which sixty rounds magnify.
            "OMP_NUM_THREADS": "1",
            "RAY_TMPDIR": str(home),
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
            "FLOA_TEST_SANDBOX": str(home),
        }

    def run(self, *command, cwd=PROJECT, folder=None, timeout=400, **environment):
        done = subprocess.run(
            [str(part) for part in command],
            cwd=cwd,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        return Finished(done.returncode, done.stdout, folder)

    def processes(self):
        """Those started here, known by a variable that they inherit: daemons leave the tree."""
        marked = psutil.process_iter(["environ"])
        return [
            p
            for p in marked
            if (p.info["environ"] or {}).get("FLOA_TEST_SANDBOX") == str(self.home)
        ]


@pytest.fixture(scope="module")
def sandbox():
    # Short, because Ray puts sockets below it, and their paths may have 107 bytes.
    with tempfile.TemporaryDirectory(prefix="f", ignore_cleanup_errors=True) as home:
        box = Sandbox(Path(home))
        yield box
        for process in box.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
