"""Real runs on Flower's simulation."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import PROJECT, free_port
from helpers import assert_close
from records import CLINICS, patients, saved

PLUGINS = Path(__file__).parent / "plugins"
SMALL = ["num-devices=6", "num-server-rounds=4", "partition=dirichlet", "seed=5"]


def flwr_run(sandbox, folder, config="", *arguments):
    config = f'output-dir="{folder}" {config}'
    return sandbox.run(
        "flwr", "run", ".", "--stream", "--run-config", config, *arguments, folder=folder
    )


def floa_run(sandbox, folder, *arguments, **where):
    return sandbox.run(
        "floa", "run", "engine=flower", f"output-dir={folder}", *arguments, folder=folder, **where
    )


def test_flwr_run_with_the_defaults_equals_the_local_engine(sandbox, floa, tmp_path):
    run = flwr_run(sandbox, tmp_path / "run")
    assert run.summary["accuracy"] > 90, run.output
    assert str(tmp_path / "run") in run.output
    assert (run.folder / "progress.png").read_bytes().startswith(b"\x89PNG")
    assert_close(run.weights, floa("num-server-rounds=60").weights, 1e-3)


def test_flwr_run_on_own_sites_has_the_defaults_for_own_data(sandbox, floa, tmp_path):
    table = saved(patients(), tmp_path / "t.csv")
    config = f'dataset="{table}" label="label" site-column="clinic" num-server-rounds=3'
    run = flwr_run(sandbox, tmp_path / "run", config)
    assert run.summary["status"] == "finished", run.output
    lines = run.lines("audit")
    assert [line["device"] for line in lines] == list(range(len(CLINICS))) * 3
    assert all("finding" in line and not line["attacker"] for line in lines)
    local = floa(f"dataset={table}", "label=label", "site-column=clinic")
    assert_close(run.weights, local.weights, 1e-3)


def test_a_private_run_with_noise_equals_the_local_engine(sandbox, floa, tmp_path):
    settings = *SMALL, "private=true", "privacy-epsilon=8", "fraction-train=1", "attack=alie"
    settings += "strategy=fl-oa-cone", "attack-fraction=0.2"
    run, local = floa_run(sandbox, tmp_path / "run", *settings), floa(*settings)
    assert (run.summary["skipped-rounds"], run.summary["epsilon"]) == (0, local.summary["epsilon"])
    assert_close(run.weights, local.weights, 1e-3)


def test_flwr_run_reports_a_bad_setting_plainly(sandbox, tmp_path):
    run = flwr_run(sandbox, tmp_path / "run", 'strategy="fl-ao"')
    assert "RUN FAILED: unknown strategy 'fl-ao'; did you mean 'fl-oa'?" in run.output
    assert "Traceback" not in run.output
    assert run.summary["status"] == "failed"


def test_a_slow_device_costs_only_its_own_update(sandbox, tmp_path):
    config = (
        f'include="{PLUGINS}" attack="mine:Misbehave" attack-options="how=slow" '
        "attack-fraction=0.34 "
        "num-devices=3 fraction-train=1 num-server-rounds=2 round-timeout=8 strategy='fedavg'"
    )
    workers = "num-supernodes=4 client-resources-num-cpus=1 init-args-num-cpus=2"
    run = flwr_run(sandbox, tmp_path / "run", config, "--federation-config", workers)
    second = {
        (line["attacker"], line["reason"]) for line in run.lines("audit") if line["round"] == 2
    }
    assert second == {(True, "no reply before the deadline"), (False, "")}, run.output


TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=200_000_000)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()  # removes the address file, by which later runs would look for this cluster
"""


@pytest.fixture
def cluster(sandbox):
    """Started from Python: `ray start` adds a second node only on an address beyond loopback."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", TWO_NODES], env=sandbox.environment, **pipes
    ) as process:
        yield process.stdout.readline().strip()


def test_an_existing_ray_cluster_of_two_nodes_resumes_a_local_run(sandbox, cluster, floa):
    assert cluster.startswith("127.0.0.1:")
    begun = floa(*SMALL, "num-server-rounds=1")
    run = floa_run(sandbox, begun.folder, f"ray-address={cluster}", "resume=true", *SMALL)
    assert run.code == 0, run.output
    assert "3 simulated SuperNodes" in run.output
    assert "Resuming after round 1" in run.output
    assert_close(run.weights, floa(*SMALL).weights, 1e-3)

    check = (
        f"import pathlib, ray; ray.init('{cluster}');"
        "from floa_app.simulation.cluster import require_shared;"
        "require_shared(pathlib.Path('/not/shared'))"
    )
    assert "machines share" in sandbox.run(sys.executable, "-c", check).output


def test_a_cluster_that_is_not_there(sandbox, tmp_path):
    run = floa_run(sandbox, tmp_path / "run", f"ray-address=127.0.0.1:{free_port()}")
    assert run.code == 2
    assert "cannot reach the Ray cluster" in run.output


@pytest.mark.parametrize(
    ("machines", "round_size", "plan"),
    [
        ([(2, 0)], 20, (1, 2, 0)),
        ([(16, 0)], 20, (8, 2, 0)),
        ([(16, 0)], 2, (2, 8, 0)),
        ([(3, 0)], 20, (1, 3, 0)),
        ([(16, 4), (8, 0)], 20, (4, 4, 1)),
    ],
)
def test_workers_use_the_hardware_without_oversubscribing_it(machines, round_size, plan):
    from floa_app.simulation.cluster import Machine, WorkerPlan, plan_workers

    assert plan_workers([Machine(*machine) for machine in machines], round_size) == WorkerPlan(
        *plan
    )


def test_the_guides_app_withstands_ordinary_clients_gone_bad(sandbox, tmp_path):
    app = shutil.copytree(Path(__file__).parent / "own_app", tmp_path / "own-app")
    source = (app / "own.py").read_text()
    guide = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/own-app.md").read_text(), re.S)
    assert [
        line for block in guide[-1:] for line in block.splitlines() if line.strip() not in source
    ] == []

    run = sandbox.run(
        "flwr",
        "run",
        app,
        "--stream",
        "--run-config",
        f'result="{tmp_path}/result.json"',
        "--federation-config",
        "num-supernodes=6",
    )
    assert (tmp_path / "result.json").exists(), run.output
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["accuracy"] > 0.9
    assert result["counter"] == "torch.int64"
    assert result["trusted"][:4] == [4, 4, 4, 5]
    assert all(cause in run.output for cause in ("NaN", "has shape", "negative variance"))


def test_a_wheel_runs_a_users_task_with_a_node_for_each_device(sandbox, floa, tmp_path):
    built = sandbox.run(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path
    )
    assert built.code == 0, built.output
    site = tmp_path / "site"
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    shutil.copy(PLUGINS / "mine.py", tmp_path)
    where = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert (
        str(site)
        in sandbox.run(
            sys.executable, "-c", "import floa_app as a; print(a.__file__)", **where
        ).output
    )
    settings = [*SMALL, "task=mine:blobs", "strategy=fl-oa-cone", "attack=optimised"]
    settings += ["upload=bfloat16", "num-auditors=3", "lying-auditors=1", "trainer=fedspeed"]
    before = set(sandbox.processes())
    run = floa_run(sandbox, tmp_path / "run", "num-supernodes=7", *settings, **where)
    assert run.code == 0, run.output
    assert_close(run.weights, floa(*settings).weights, 1e-3)
    assert not set(sandbox.processes()) - before
