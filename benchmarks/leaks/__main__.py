"""What the auditor and the server can rebuild, beside what they could without each defence.

python -m benchmarks.leaks auditor --seeds 0 1 2
python -m benchmarks.leaks server --seeds 0 1 2 [--table HEART.csv]

An error is the distance from the true example to the nearest guess, over the example's length.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.leaks import by_server
from benchmarks.leaks.by_auditor import VICTIM, Matching
from benchmarks.leaks.listening import errors, listen, private_experiment
from floa_app.parties.experiment import Experiment
from strategies.private.directions import NOISE

_COLUMNS, _OTHERS = 8, (100, 100, 100)
_VIEWS = {
    "the shared models alone": [{"steps"}],
    "the private audit": [{"products"}, {"products", "steps"}],
    "if it saw the sketches": [{"products", "sketches"}],
}


def sites_with(rows: int, seed: int) -> Experiment:
    """A site of so many rows, beside three others. The label depends on a bend and a product."""
    rng = np.random.default_rng(seed)

    def drawn(count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.standard_normal((count, _COLUMNS)).astype(np.float32)
        return x, (x[:, 0] + x[:, 1] * x[:, 2] + rng.logistic(0, 0.3, count) > 0).astype(int)

    sites = {f"site-{k}": drawn(count) for k, count in enumerate((rows, *_OTHERS))}
    data: dict[str, Any] = {"sites": sites, "root_dataset": drawn(200), "test_dataset": drawn(99)}
    return private_experiment(**data, num_server_rounds=60, validation_fraction=0, seed=seed)


def by_the_auditor(rows: int, seed: int, steps: int) -> Iterator[str]:
    experiment = sites_with(rows, seed)
    guard, true = experiment.guard_of(VICTIM), _inputs(experiment, experiment.split.devices[VICTIM])
    yield f"{rows} rows, which the guard {'stops' if guard and guard.objection() else 'lets in'}"
    matching = Matching(listen(experiment, 60), seed)
    for name, views in _VIEWS.items():
        yield _line(name, errors((matching.rows(own, steps) for own in views), true))


def by_the_server(seed: int, rounds: int, **data: Any) -> Iterator[str]:
    experiment = private_experiment(**data, num_server_rounds=rounds, seed=seed)
    root, layout = _inputs(experiment, experiment.split.root), experiment.initial_model.layout
    test, others = experiment.data.test, np.concatenate(experiment.split.devices)
    tested = test.inputs_at(torch.arange(len(test.targets))).flatten(1)
    spare = _inputs(experiment, np.setdiff1d(others, experiment.split.root))
    unrelated = torch.cat([tested, spare])[: len(root)]
    yield _line("as many unrelated examples, as guesses", errors([unrelated], root))
    for name, noise in {
        "no defence": 0,
        "noise as long as a direction": layout.size**-0.5,
        "the noise where nothing can be blended": NOISE,
        "blends": None,
    }.items():
        directions = listen(experiment, rounds, noise).directions
        guesses = by_server.guesses(directions, layout, root.shape[1])
        of_root, of_others = errors(guesses, torch.cat([root, unrelated])).chunk(2)
        yield _line(name, of_root)
        yield _line("  the same guesses, at unrelated examples", of_others)


def _inputs(experiment: Experiment, rows: np.ndarray) -> Tensor:
    return experiment.data.train.inputs_at(torch.from_numpy(rows)).flatten(1)


def _line(name: str, found: Tensor) -> str:
    within = ", ".join(f"{int((found < own / 100).sum()):3} within {own}%" for own in (5, 10, 30))
    spread = f"least {found.min():.0%}, median {found.median():.0%}"
    return f"  {name:42} of {len(found)}: {within}; {spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("party", choices=["auditor", "server"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[5, 10, 30, 90, 200])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--table", help="with the columns site and label; by default the digits")
    given = parser.parse_args()
    table = {"dataset": given.table, "label": "label", "site_column": "site"} if given.table else {}
    for seed in given.seeds:
        print(f"Seed {seed}")
        found = [by_the_auditor(rows, seed, given.steps) for rows in given.rows]
        for lines in found if given.party == "auditor" else [by_the_server(seed, 100, **table)]:
            for line in lines:
                print(line, flush=True)


if __name__ == "__main__":
    main()
