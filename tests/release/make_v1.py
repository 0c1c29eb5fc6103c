"""How `v1/` was made. It needs commit 7dd89ba installed, and nginx. Never make it again with
later code: the tests show that later code opens what this release stored.

    python make_v1.py FOLDER
"""

import json
import os
import random
import shutil
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from seeded_keys import public_key, write_keys
from strategies.global_model import GlobalModel
from strategies.packets import Packet
from typer.testing import CliRunner

from floa_app.cli.main import app
from floa_app.deploy.assembly import assemble_party
from floa_app.deploy.node import DeployedNode
from floa_app.deploy.party import Party

PLUGINS = Path(__file__).absolute().parent.parent / "plugins"
TABLE = "dataset=visits.csv label=outcome hidden-size=4 root-size=20"
STOPPED = (
    f"{TABLE} num-devices=6 strategy=fl-oa-cone trainer=feddyn attack=optimised "
    "num-server-rounds=8 checkpoint-every=2 keep-checkpoints=2"
)
SMALL = "hidden-size=4 num-server-rounds=4 seed=7"
SEEDED = [
    *(
        f"{SMALL} strategy={name} attack-fraction=0.2"
        for name in (
            *("fl-oa", "fl-oa-cone", "fedavg", "oracle", "fltrust", "zeno", "boba", "root-only"),
            *("median", "trimmed-mean", "krum", "bulyan", "dnc", "flame", "foolsgold"),
            *("nnm+median", "bucketing+multi-krum"),
        )
    ),
    f"{SMALL} strategy=fltrust num-auditors=3 lying-auditors=1 attack=alie upload=int8",
    f"{SMALL} strategy=median trainer=feddyn device-momentum=0.5 server-learning-rate=0.5",
    f"{SMALL} strategy=multi-krum attack=nan attack-fraction=0.1 assumed-attackers=1",
    f"{SMALL} observe=true attack=badnets partition=dirichlet augment=true",
    f"{SMALL} task=mine:blobs",
    f"{SMALL} task=mine:blobs strategy=krum attack=none",
    f"{SMALL} task=mine:line strategy=arc+mine:Shortest trainer=mine:SignSGD",
    f"{TABLE} num-server-rounds=4 num-devices=6 strategy=deepsa attack=unreliable-1 "
    "detector=detector.safetensors",
]
SWEEP = """\
dataset = "visits.csv"
label = "outcome"
hidden-size = 4
root-size = 20
num-devices = 4
num-server-rounds = 2

[grid]
strategy = ["fltrust", "median"]
"""
DIES_IN_ROUND_5 = """
import os
from floa_app.cli.main import app
from floa_app.runs.display import LogDisplay
LogDisplay.advance = lambda self, line, result: line["round"] == 5 and os._exit(9)
app()
"""


def floa(arguments):
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 0, result.output


def write_table():
    draws, lines = random.Random(0), ["ward,admitted,age,dose,outcome"]
    for _ in range(240):
        ward, age = draws.choice(["north", "south", "Öst"]), draws.randint(20, 90)
        day = date(2020, 1, 1) + timedelta(days=draws.randrange(12) * 30)
        dose = draws.choice(["", *[f"{draws.uniform(0, 5):.1f}"] * 9])
        stays = age + 25 * (ward == "north") + draws.gauss(0, 5) > 62
        lines.append(f"{ward},{day},{age},{dose},{'stays' if stays else 'goes home'}")
    Path("visits.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")


def record(name, arguments, tensors):
    floa(f"run {arguments} output-dir=scratch/{name}")
    state = load_file(f"scratch/{name}/model.safetensors")
    lines = map(json.loads, Path(f"scratch/{name}/audit.jsonl").read_text().splitlines())
    tensors[f"{name}/model"] = torch.cat([state[key].flatten().float() for key in sorted(state)])
    tensors[f"{name}/audit"] = torch.tensor([[line["device"], line["weight"]] for line in lines])


def deploy(folder):
    nodes = [subprocess.Popen([start]) for start in folder.glob("*-[0-9]/start.sh")]
    try:
        subprocess.run([folder / "server/start.sh"], check=True)
    finally:
        for node in nodes:
            node.terminate()
            node.wait()


def make_federation(tensors):
    folder = Path("scratch/federation")
    floa(
        f"deploy init {folder} {TABLE} num-devices=3 num-auditors=3 fraction-train=1 "
        "num-server-rounds=2 --split-data"
    )
    write_keys(folder)
    roster = json.loads((folder / "server/roster.json").read_text())
    for name, member in roster["members"].items():
        member["node-key"] = public_key(name, "node.key")
        member["signing-key"] = member["signing-key"] and public_key(name, "signing.key")
    (folder / "server/roster.json").write_text(json.dumps(roster, indent=2) + "\n")
    deploy(folder)
    # Certificates expire, and `flwr/` is Flower's own.
    left_out = shutil.ignore_patterns("*.key", "*.crt", "*.log", "*.png", "flwr", ".*")
    shutil.copytree(folder, "federation", ignore=left_out)
    record_third_round(folder, tensors)


def record_third_round(folder, tensors):
    """Each device's state after it has trained on from the server's last checkpoint."""
    server, run = Party(folder / "server"), folder / "server/run"
    layout = assemble_party(server, server.config).initial_model.layout
    model = GlobalModel(
        layout, load_file(run / "checkpoints/round-2.safetensors")["weights"]
    ).pack()
    experiment = json.loads((run / "run.json").read_text())["experiment-id"]
    envelope = {"experiment": experiment, "agreement": server.agreement, "round": 3}
    envelope |= {"checkpoints": [2], "rewinds": [0, 2]}
    for own in folder.glob("device-*"):
        node = DeployedNode({"party": own, **Party(own).config.model_dump(by_alias=True)})
        node.train(Packet(envelope | model.header, model.tensors))
        state = load_file(own / f"state/{experiment}/{own.name}.3.safetensors")
        tensors[f"federation/{own.name}"] = state["correction"]


def main():
    os.chdir(sys.argv[1])
    sys.path.append(str(PLUGINS))
    torch.set_num_threads(1)
    tensors = {}
    write_table()
    floa(f"run {TABLE} num-devices=6 strategy=deepsa attack=none output-dir=scratch/detector")
    shutil.copyfile("scratch/detector/detector.safetensors", "detector.safetensors")
    for number, arguments in enumerate(SEEDED):
        record(str(number), arguments, tensors)
    Path("seeded-runs.json").write_text(json.dumps(SEEDED, indent=2) + "\n")
    record("stopped", STOPPED, tensors)
    dying = [sys.executable, "-c", DIES_IN_ROUND_5, "run", *STOPPED.split(), "output-dir=stopped"]
    assert subprocess.run(dying).returncode == 9
    floa("export scratch/stopped scratch/model.pt2")
    rows = torch.tensor([[0, 0, 30, 1.0], [1, 5, 70, torch.nan], [2, -1, 55, 4.0]])
    outputs = torch.export.load("scratch/model.pt2").module()(rows)
    tensors |= {"export/inputs": rows, "export/outputs": outputs.detach()}
    Path("sweep.toml").write_text(SWEEP)
    subprocess.run(["floa", "sweep", "sweep.toml", "output-dir=sweep"], check=True)
    Path("sweep/report/accuracy.csv").rename("sweep-accuracy.csv")
    make_federation(tensors)
    save_file(tensors, "results.safetensors")
    shutil.rmtree("scratch")
    shutil.rmtree("sweep/report")
    for path in [Path("sweep/report.html"), *Path().rglob("*.lock")]:
        path.unlink()


if __name__ == "__main__":
    main()
