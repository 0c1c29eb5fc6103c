"""Check every CUDA path against the CPU, time it, and run the paper's ResNet-18 setting.

    python -m benchmarks.gpu --data FOLDER

It needs only PyTorch, torchvision and NumPy, and no installation. FOLDER holds CIFAR-10 as
train/CLASS/* and test/CLASS/*; without it, the checks and timings run on random images.
"""

import argparse
import copy
import sys
import time
from pathlib import Path
from statistics import fmean

import torch
from torch.nn.functional import cross_entropy

from benchmarks.gpu_checks import check_everything
from benchmarks.handmade import make_experiment, play, random_images
from benchmarks.timing import compare, seconds
from floa_app.data.decoding import Decoder
from floa_app.data.examples import Data
from floa_app.data.folders import read_folder
from floa_app.data.images import standardised
from floa_app.data.split import SplitPlan
from floa_app.runs import measures
from floa_app.training.recipe import Recipe
from floa_app.training.state import MemoryStore
from floa_app.training.trainers import TRAINERS
from floa_app.training.trainers.floa import FLOATrainer
from strategies.rules import RULES, floa

RESNET18_SIZE = 11_181_642


def time_audit(device: torch.device) -> None:
    updates = torch.randn(20, RESNET18_SIZE, device=device)
    root = torch.randn(RESNET18_SIZE, device=device)
    ours, plain = (
        seconds(lambda: floa.audit(updates, root)),
        seconds(lambda: floa.plain_audit(updates, root)),
    )
    compare("audit of 20 × 11.2 M", ours, "plain PyTorch", plain)


def time_training(data: Data, model: str, trainer: str) -> None:
    """20 devices' five steps, against the usual eager loop over one module."""
    experiment = make_experiment(data, model, SplitPlan(20), trainer=TRAINERS[trainer]())
    devices, start = experiment.make_devices(MemoryStore()), experiment.initial_model
    torch.cuda.reset_peak_memory_stats()
    ours = seconds(lambda: devices.train(1, start, range(20)), warm_ups=2)
    peak = torch.cuda.max_memory_allocated() / 2**30
    module = copy.deepcopy(experiment.learner.network.module).train()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)

    def one_by_one() -> None:
        for part in experiment.split.devices:
            module.load_state_dict(start.state_dict())
            for rows in torch.from_numpy(part[:250]).to(experiment.device).split(50):
                optimizer.zero_grad()
                cross_entropy(
                    module(data.train.inputs_at(rows)), data.train.targets[rows]
                ).backward()
                optimizer.step()
            torch.nn.utils.parameters_to_vector(module.parameters()).detach().sub_(start.weights)

    work = (
        f"{model}, {trainer}, groups of up to {experiment.learner.group_size}, peak {peak:.1f} GiB"
    )
    compare(work, ours, "eager SGD, one by one", seconds(one_by_one, repeats=3))


def run_paper(data: Data, arguments: argparse.Namespace, cell: str) -> None:
    """100 devices, 20 a round, half of them attacking, η = β = 0.1, five steps of 50."""
    strategy, attack, split = cell.split(",")
    plan = SplitPlan(100, split, 0.1, arguments.root, 500)
    recipe = Recipe()
    if arguments.fedspeed:
        recipe = Recipe(learning_rate_decay=0.998, weight_decay=1e-3, clip_norm=10, augment=True)
    trainer = (
        FLOATrainer(arguments.alpha) if RULES[strategy].trainer == "fl-oa" else TRAINERS["sgd"]()
    )
    experiment = make_experiment(data, "resnet18", plan, strategy, attack, trainer, recipe, 0.2)
    evaluate, accuracies, weights = measures.evaluation(experiment), [], []
    started = time.perf_counter()
    for round_, result in play(experiment, arguments.rounds):
        misbehaves = experiment.threats.misbehaves
        weights.append(sum(r.weight for r in result.records if misbehaves(round_, r.device)))
        if round_ > arguments.rounds - 10:
            accuracies.append(evaluate(result.model)["accuracy"])
    print(
        f"{cell}: accuracy {fmean(accuracies):.1f}%, attackers' weight {fmean(weights):.1%}, "
        f"{arguments.rounds} rounds in {time.perf_counter() - started:.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", choices=["check", "time", "paper"], nargs="+")
    parser.add_argument(
        "--cells", nargs="+", default=["fl-oa,gaussian,iid"], metavar="STRATEGY,ATTACK,SPLIT"
    )
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--alpha", type=float, default=0.1)
    parser.add_argument("--root", default="partition")
    parser.add_argument(
        "--fedspeed", action="store_true", help="add decay, clipping, flip-and-crop"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    device, parts = torch.device("cuda", 0), arguments.only or ["check", "time", "paper"]
    print(f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}", flush=True)
    failures = check_everything(device) if "check" in parts else []
    if "time" in parts:
        time_audit(device)
        for model, trainer in [
            ("resnet18", "sgd"),
            ("resnet18", "fl-oa"),
            ("resnet50", "sgd"),
            ("cnn", "sgd"),
        ]:
            time_training(random_images(5200, 32).to(device), model, trainer)
    if "paper" in parts and arguments.data:
        images = read_folder(arguments.data, Decoder())
        data = standardised(images.tensors(), images.classes, {}).to(device)
        for cell in arguments.cells:
            run_paper(data, arguments, cell)
    if failures:
        sys.exit(f"differ from the CPU: {', '.join(failures)}")


if __name__ == "__main__":
    main()
