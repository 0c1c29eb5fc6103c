"""How `f0b4e2f/` was made. It needs that commit installed, and nginx. Never make it again with
later code: the tests show that later code opens what this release stored.

    python make_f0b4e2f.py FOLDER
"""

import json
import os
import random
import shutil
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import pandas as pd
import torch
import transformers
from safetensors.torch import load_file, save_file
from seeded_keys import public_key, write_keys, write_sealing_key
from typer.testing import CliRunner

from floa_app.cli.main import app

TABLE = "dataset=patients.csv label=outcome site-column=hospital root-size=20"
NOTES = "dataset=notes.csv label=topic text-column=text"
CALM = "attack=none strategy=fl-oa-cone fraction-train=1"
PRIVATE = "private=true privacy-epsilon=8 batch-size=20 local-steps=2"
RUNS = {
    "sites": f"{TABLE} {CALM} hidden-size=4",
    "private": f"{TABLE} {CALM} {PRIVATE} hidden-size=64",
    "private-digits": f"{CALM} {PRIVATE} hidden-size=40 num-devices=3",
    "lora": f"{NOTES} {CALM} model=hf:bert lora-rank=2 num-devices=3",
}
KILLED = f"{TABLE} hidden-size=4 trainer=fedspeed num-server-rounds=4 checkpoint-every=2"
DIES_IN_ROUND_3 = """
import os
from floa_app.cli.main import app
from floa_app.runs.display import LogDisplay
LogDisplay.advance = lambda self, line, *_: line["round"] == 3 and os._exit(9)
app()
"""
SWEEP = """\
hidden-size = 2
num-devices = 4
num-server-rounds = 2

[grid]
strategy = ["fl-oa-cone", "median"]
"""
TOPICS = {"pets": "cat dog fish bird", "money": "bank card fee loan"}


def floa(arguments):
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 0, result.output


def write_patients():
    """With columns that later releases read in another way: ids, a rare ward and a constant."""
    draws, lines = random.Random(0), ["record,patient,hospital,ward,admitted,age,unit,outcome"]
    for row in range(240):
        patient, age = row % 40, draws.randint(20, 90)
        ward = "isolation" if row in (7, 100) else draws.choice(["north", "south"])
        day = date(2020, 1, 1) + timedelta(days=draws.randrange(400))
        outcome = "dies" if age + draws.gauss(0, 5) > 72 else "lives"
        hospital = ["Ash", "Elm", "Oak"][patient % 3]
        lines.append(f"{row + 1},P{patient:03},{hospital},{ward},{day},{age},1,{outcome}")
    Path("patients.csv").write_text("\n".join(lines) + "\n")
    Path("new-patients.csv").write_text("\n".join(lines[:13]) + "\n")


def write_notes_and_their_model():
    draws, labels = random.Random(0), list(TOPICS) * 100
    notes = [" ".join(draws.choices(TOPICS[label].split(), k=3)) for label in labels]
    pd.DataFrame({"text": notes, "topic": labels}).to_csv("notes.csv", index=False)
    pd.DataFrame({"text": notes[:12]}).to_csv("new-notes.csv", index=False)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(TOPICS.values()).split()]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 64}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), **sizes, **layers)
    transformers.BertModel(config).save_pretrained("bert")
    transformers.BertTokenizer(vocab={w: k for k, w in enumerate(words)}).save_pretrained("bert")


def weights_in(folder):
    state = load_file(f"{folder}/model.safetensors")
    return torch.cat([state[key].flatten().float() for key in sorted(state)])


def make_federation():
    """Its server plays two of the four rounds that the devices plan for."""
    folder = Path("scratch/federation")
    floa(f"deploy init {folder} {RUNS['private']} num-server-rounds=4 --split-data")
    settings = folder / "server/settings.toml"
    settings.write_text(settings.read_text().replace("server-rounds = 4", "server-rounds = 2"))
    write_keys(folder)
    write_sealing_key(folder)
    roster = json.loads((folder / "server/roster.json").read_text())
    for name, member in roster["members"].items():
        member["node-key"] = public_key(name, "node.key")
        member["signing-key"] = member["signing-key"] and public_key(name, "signing.key")
    (folder / "server/roster.json").write_text(json.dumps(roster, indent=2) + "\n")
    nodes = [subprocess.Popen([key.with_name("start.sh")]) for key in folder.glob("*/node.key")]
    try:
        subprocess.run([folder / "server/start.sh"], check=True)
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
    # Certificates expire, and `flwr/` is Flower's own.
    left_out = shutil.ignore_patterns("*.key", "*.crt", "*.log", "flwr", "status.json", ".*")
    shutil.copytree(folder, "federation", ignore=left_out)


def main():
    os.chdir(sys.argv[1])
    torch.set_num_threads(1)
    write_patients()
    write_notes_and_their_model()
    later = {}
    for name, settings in RUNS.items():
        if "privacy-epsilon" in settings:  # whose budget is spent after the planned rounds
            floa(f"run {settings} num-server-rounds=4 checkpoint-every=2 output-dir={name}")
            later[name] = weights_in(name)
        else:
            floa(f"run {settings} num-server-rounds=2 output-dir={name}")
            shutil.copytree(name, f"scratch/{name}")
            floa(f"run output-dir=scratch/{name} resume=true num-server-rounds=4")
            later[name] = weights_in(f"scratch/{name}")
    floa(f"run {KILLED} output-dir=scratch/killed")
    later["killed"] = weights_in("scratch/killed")
    dying = [sys.executable, "-c", DIES_IN_ROUND_3, "run", *KILLED.split(), "output-dir=killed"]
    assert subprocess.run(dying).returncode == 9
    save_file(later, "after-round-4.safetensors")
    Path("sweep.toml").write_text(SWEEP)
    subprocess.run(["floa", "sweep", "sweep.toml", "output-dir=sweep"], check=True)
    make_federation()
    for name in ("sites", "private", "lora", "federation/server"):
        file = "new-notes.csv" if name == "lora" else "new-patients.csv"
        floa(f"predict {name} {file} --output predicted-{Path(name).name}.csv")
    shutil.rmtree("scratch")
    shutil.rmtree("sweep/report")
    for pattern in ("*.lock", "*.png", "report.html", "README.md"):  # the last is peft's template
        for path in Path().rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    main()
