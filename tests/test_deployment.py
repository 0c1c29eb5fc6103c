"""Real processes on loopback: nginx, a SuperLink, auditors and devices, one of them attacking."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import suppress

import httpx
import psutil
import pytest
from conftest import PROJECT, Finished, free_port
from federation import configure, edit, refusals
from helpers import command
from test_resume import rehash, verify
from test_trust import deploy

from floa_app.deploy import keys
from floa_app.deploy.party import Party
from floa_app.support.processes import is_listening

pytestmark = pytest.mark.deployment


def wait_until(condition, what, timeout=200, pause=0.2):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(pause)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Federation:
    def __init__(self, sandbox, folder, *settings, host="127.0.0.1"):
        self.sandbox, self.folder, self.running = sandbox, folder, {}
        self.address = f"{host}:{free_port()}"
        created = deploy(
            "init", folder, "fraction-train=1", *settings, "--split-data", "--address", self.address
        )
        assert created.exit_code == 0, created.output
        self.run = Finished(0, "", folder / "server/run")

    def start(self, *names):
        for name in names:
            if name not in self.running:
                configure(self.folder / name, port=free_port())
            with (self.folder / f"{name}.log").open("ab") as log:
                start = [self.folder / name / "start.sh"]
                self.running[name] = subprocess.Popen(
                    start, env=self.sandbox.environment, stdout=log, stderr=log
                )

    def kill(self, *names):
        """Only `start.sh` itself, and without warning."""
        for process in (self.running[name] for name in names):
            process.kill()
            process.wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for(self, name, text, times=1):
        wait_until(lambda: self.log(name).count(text) >= times, f"{name} logs {text!r}")


@pytest.fixture
def federation(sandbox, tmp_path):
    made = []
    yield lambda *a, **k: made.append(Federation(sandbox, tmp_path / "f", *a, **k)) or made[0]
    for one in made:
        one.kill(*one.running)


def test_the_guides_commands_train_a_model(sandbox, tmp_path):
    block = re.search(r"```sh\n(.*?)```", (PROJECT / "docs/deployment.md").read_text(), re.S)[1]
    done = sandbox.run("sh", "-ec", block, cwd=tmp_path)
    assert done.code == 0, done.output
    run = Finished(0, done.output, next(tmp_path.glob("federation/trial-*/server/run")))
    assert run.lines("metrics")[-1]["accuracy"] > 40
    assert [line["weight"] for line in run.lines("audit") if line["device"] == 2] == [0, 0]
    assert "6 lines and 2 signatures are intact" in done.output
    assert list(run.folder.parents[1].rglob("*.key")) == []
    assert [p for p in tmp_path.glob("federation/**/*") if p.stat().st_mode & 0o077] == []

    # A server that rewrites its own log, hashes and all, is found out by the signatures.
    log = run.folder / "audit.jsonl"
    texts = log.read_text().splitlines()
    for row, change, finding in (
        (4, {"weight": 0.9}, "line 5 was changed"),
        (1, {"reason": "x"}, "before line 4"),
    ):
        forged = rehash(
            [*texts[:row], json.dumps(json.loads(texts[row]) | change), *texts[row + 1 :]]
        )
        log.write_text("\n".join(forged) + "\n")
        (run.folder / "summary.json").write_text(
            json.dumps(run.summary | {"audit-hash": json.loads(forged[-1])["hash"]})
        )
        assert finding in verify(run.folder)[1]


def test_strangers_unapproved_code_second_starts_and_a_killed_server(federation, sandbox):
    last = 40  # a round takes a fraction of a second, and the kill must come before the end
    settings = "num-devices=2", "strategy=fedavg", "trainer=fl-oa", "alpha=10"
    f = federation(*settings, f"num-server-rounds={last}")
    (f.folder / "device-1/approved-apps.txt").write_text("0" * 64)
    shutil.copytree(
        f.folder / "device-0", f.folder / "stranger", ignore=shutil.ignore_patterns("node.key")
    )
    keys.new_node_key(f.folder / "stranger/node.key")
    f.start("server")
    f.wait_for("server", "Successfully started run")
    f.start("stranger", "auditor-0", "device-0", "device-1")

    with httpx.Client(
        verify=ssl.create_default_context(cafile=f.folder / "server/ca.crt"), trust_env=False
    ) as client:
        for path in (
            "v1/control/list-runs",
            "v1/fleet/%2e%2e/control/list-runs",
            "v1/runtime/get-nodes",
            "v1/fleet/register-node",
        ):
            assert client.post(f"https://{f.address}/{path}").status_code == 403
        assert (
            client.post(
                f"https://{f.address}/v1/fleet/push-object", content=bytes(8 * 2**20 + 1)
            ).status_code
            == 413
        )
    f.wait_for("stranger", "The SuperNode ended")
    f.kill("stranger")
    assert "SuperNode ID" not in f.log("stranger")

    shutil.copytree(f.folder / "server", f.folder / "copy", ignore=shutil.ignore_patterns("flwr"))
    for name, cause in (
        ("server", "already running"),
        ("device-0", "already running"),
        ("copy", "in use"),
    ):
        second = deploy("start", f.folder / name)
        assert (second.exit_code > 0, cause in second.output) == (True, True)

    f.wait_for("device-0", "ROUND 2")
    committed = b"".join((f.run.folder / "audit.jsonl").read_bytes().splitlines(True)[:2])
    children = psutil.Process(f.running["server"].pid).children(recursive=True)
    f.kill("server")
    wait_until(lambda: not any(map(is_alive, children)), "the server's children have ended")
    assert deploy("revoke", f.folder / "server", "device-1").exit_code == 0
    f.start("server")
    assert f.running["server"].wait(200) == 0, f.log("server")

    killed = int(re.search(r"Resuming after round (\d+)", f.log("server"))[1])
    assert 1 <= killed < last
    assert (f.run.folder / "audit.jsonl").read_bytes().startswith(committed)
    assert refusals(f.run, 1).keys() == {1}
    assert "not in approved-apps.txt" in f.log("device-1")
    assert "Revoked device-1" in f.log("server")
    counts = [(line["selected"], line["admitted"]) for line in f.run.lines("metrics")]
    assert counts == [(2, 1)] * killed + [(1, 1)] * (last - killed)
    assert verify(f.run.folder)[0] == 0
    f.kill(*f.running)
    wait_until(lambda: not any(map(is_alive, sandbox.processes())), "nothing is left running")


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def test_a_server_that_starts_last_and_sigterm_or_a_crash_of_each_party(federation):
    f = federation(
        "num-devices=2", "num-server-rounds=1000", host="[::1]" if has_ipv6() else "127.0.0.1"
    )

    def rounds():
        return json.loads(command("status", f.folder / "server", "--json").output).get("round", 0)

    def goes_on_with_everyone():
        wanted = rounds() + 1
        wait_until(
            lambda: (now := rounds()) > wanted and not refusals(f.run, now - 1), "all take part", 90
        )

    f.start("auditor-0", "device-0", "device-1")
    f.wait_for("device-0", "retrying")
    assert "no contact" in command("status", f.folder / "device-0").output
    f.start("server")
    goes_on_with_everyone()
    assert deploy("check", f.folder / "device-0", "--online").exit_code == 0
    for name in ("device-1", "auditor-0", "server"):
        wait_until(lambda: command("status", f.folder / "device-0").exit_code == 0, "it is healthy")
        f.running[name].terminate()
        f.running[name].wait(30)
        assert "Stopped by a signal" in (f.folder / name / "floa.log").read_text()
        if name == "device-1":
            f.kill("device-0")
            wait_until(
                lambda: not is_listening(Party(f.folder / "device-0").config.port), "it ends"
            )
            f.start("device-0")
        f.start(name)
        goes_on_with_everyone()
    f.kill(*f.running)
    assert verify(f.run.folder)[0] == 0


def test_a_private_federation_with_noise_outlives_kills_in_mid_round(federation):
    settings = "private=true privacy-epsilon=8 strategy=fl-oa-cone num-server-rounds=4"
    f = federation("num-devices=4", *settings.split())
    f.start("server", "auditor-0", *(f"device-{k}" for k in range(4)))

    def steps_paid():
        with suppress(FileNotFoundError):
            account = json.loads((f.folder / "device-0/privacy-account.json").read_text())
            return account["spent"][0]["steps"]

    wait_until(steps_paid, "a device has paid for round 1", pause=0.01)
    auditor, children = (
        psutil.Process(f.running[name].pid).children(recursive=True)
        for name in ("auditor-0", "server")
    )
    wait_until(lambda: steps_paid() == 10, "a device has paid for round 2", pause=0.005)
    for process in (*auditor, *children):  # at once, since a round can be over in half a second
        with suppress(psutil.NoSuchProcess):
            process.kill()
    f.kill("server", "auditor-0")
    wait_until(lambda: not any(map(is_alive, children)), "the server's children have ended")
    wait_until(lambda: not is_listening(Party(f.folder / "auditor-0").config.port), "it ends")
    f.start("auditor-0", "server")
    assert f.running["server"].wait(200) == 0, f.log("server")

    assert "Resuming after round 1" in f.log("server")
    # The repeated round was paid for, so the budget ends one round early.
    assert [line["admitted"] for line in f.run.lines("metrics")][:3] == [4, 4, 4]
    assert (steps_paid(), "budget is spent" in refusals(f.run, 4)[0]) == (20, True)
    assert f.run.summary["final"]["accuracy"] > 20
    assert 7.9 < f.run.summary["epsilon"] <= 8
    assert verify(f.run.folder)[0] == 0

    edit(f.folder / "server/settings.toml", "num-server-rounds = 4", "num-server-rounds = 8")
    f.start("server")
    assert f.running["server"].wait(200) == 2, f.log("server")
    assert "Error: the devices' privacy budget is spent" in f.log("server")
    assert f.run.summary["status"] == "finished"


def test_updates_of_resnet18s_size_pass_through_the_proxy_and_the_gate(federation):
    f = federation(
        "num-devices=1",
        "model=resnet18",
        "num-server-rounds=1",
        "local-steps=1",
        "strategy=fltrust",
    )
    f.start("server")
    f.wait_for("server", "Successfully started run")
    f.start("auditor-0", "device-0")
    assert f.running["server"].wait(200) == 0, f.log("server")
    (line,) = f.run.lines("metrics")
    assert (line["admitted"], line["device-bytes"] > 44e6) == (1, True)
    assert f.run.lines("audit")[0]["score"] is not None
