"""Flower and Ray, as the commands start them, report to nobody."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from floa_app.settings.model import Settings
from floa_app.simulation import launcher
from floa_app.support.telemetry import quiet_environment
from floa_app.sweeps import pool

# What the two themselves make of an environment. Any request would end the process.
ASK = """
import os, requests
requests.get = lambda *_, **__: os._exit(3)
from flwr.supercore import telemetry
from ray._common.usage import usage_lib
usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
print(telemetry.FLWR_TELEMETRY_ENABLED, usage_lib.usage_stats_enabled())
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A user who has switched nothing off. Neither Flower nor Ray is started here."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("FLWR_TELEMETRY_ENABLED", "RAY_USAGE_STATS_ENABLED"):
        monkeypatch.delenv(name)
    return tmp_path


def assert_quiet(environment):
    done = subprocess.run([sys.executable, "-c", ASK], env=environment, capture_output=True)
    assert (done.returncode, done.stdout.split()) == (0, [b"0", b"False"]), done.stderr


def test_in_the_superlink_of_a_run(monkeypatch):
    monkeypatch.setattr(launcher, "running", lambda *_: nullcontext())
    with launcher.private_superlink("") as link:
        assert_quiet(link.environment)


def test_in_the_workers_of_a_sweep(monkeypatch, home):
    def start(**_):
        assert_quiet(dict(os.environ))
        raise InterruptedError

    monkeypatch.setattr("ray.init", start)
    with pytest.raises(InterruptedError), pool.pool_for(Settings(), pool.Share(), []):
        pass
    assert Path.home() == home


def test_the_users_home_reads_the_same_and_keeps_what_is_written(home):
    (home / "data").mkdir()
    (home / "data/t.csv").write_text("a,b")
    with quiet_environment() as quiet:
        inside = Path(quiet["HOME"])
        assert (inside / "data/t.csv").read_text() == "a,b"
        (inside / "notes.txt").write_text("kept")
    assert sorted(path.name for path in home.rglob("*")) == ["data", "notes.txt", "t.csv"]


def test_the_hubs_clients_still_read_the_switches_that_we_set():
    from datasets.load import increase_load_count
    from flwr_datasets.common.telemetry import create_event

    assert "FLWR_TELEMETRY_ENABLED" in create_event.__code__.co_names
    assert "HF_UPDATE_DOWNLOAD_COUNTS" in increase_load_count.__code__.co_names
