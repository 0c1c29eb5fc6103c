"""The rounds of a sweep in which attackers had most of the weight, from its audit logs.

    python -m benchmarks.won_rounds SWEEP_FOLDER

`won` counts those rounds over all seeds, and `unopposed` those of them in which no honest score
was above 0. `spread` is the root mean square of the attackers' positive scores, which for noise
is the standard deviation of its cosine. `refused` is the share of honest updates that scored 0.
"""

import argparse
import json
from pathlib import Path

import pandas as pd


def count(audit: pd.DataFrame) -> dict[str, float]:
    """The figures of one setting, from its seeds' audit lines."""
    attackers, honest = audit[audit.attacker], audit[~audit.attacker]
    rounds = ["seed", "round"]
    weights = attackers.groupby(rounds).weight.sum()
    won = weights.index[weights > 0.5]
    best_honest = honest.groupby(rounds).score.max().reindex(won, fill_value=0)
    return {
        "rounds": audit.groupby(rounds).ngroups,
        "skipped": (audit.groupby(rounds).weight.sum() == 0).sum(),
        "won": len(won),
        "unopposed": (best_honest == 0).sum(),
        "spread": attackers.score[attackers.score > 0].pow(2).mean() ** 0.5,
        "highest": attackers.score.max(),
        "refused": (honest.score == 0).mean(),
    }


def table(folder: Path) -> pd.DataFrame:
    """A row for each setting of the sweep."""
    audits: dict[str, list[pd.DataFrame]] = {}
    for cell in json.loads((folder / "sweep.json").read_text())["cells"]:
        name = ", ".join(str(label) for axis, label in cell["labels"].items() if axis != "seed")
        audit = pd.read_json(folder / "cells" / cell["key"] / "audit.jsonl", lines=True)
        audits.setdefault(name, []).append(audit.assign(seed=cell["labels"].get("seed", "")))
    found = {name: count(pd.concat(own, ignore_index=True)) for name, own in audits.items()}
    return pd.DataFrame.from_dict(found, orient="index")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print(table(parser.parse_args().folder).to_string(float_format="{:.3g}".format))
