"""What sites gain by joining, with the defaults. docs/results.md describes the data.

    python -m benchmarks.site_gains plain SPLIT...
    python -m benchmarks.site_gains flipped SPLIT... [--attack sign-flip]
    python -m benchmarks.site_gains private SPLIT...
    python -m benchmarks.site_gains noise SPLIT... --table ages

A SPLIT is a folder with NAME_tr.csv and NAME_te.csv for each table, whose columns include `site`
and `label`. `flipped` lets each site attack in turn, or the largest of many, and measures the
shared model on the other sites' test rows. Each run's figures are a line of JSON.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import average_precision_score, r2_score, roc_auc_score

import floa_app

_RARE, _FEW_SITES = 0.05, 5


def run_on(train: Path, **more: Any) -> Any:
    """With only the four settings that name the data, and any `more`.

    Two hospitals of `heart` write 0 for a missing cholesterol, which is confirmed and not mended.
    """
    test = train.with_name(train.name.replace("_tr", "_te"))
    names = {"dataset": train, "test_dataset": test, "label": "label", "site_column": "site"}
    confirmed = {"confirmed": "chol"} if train.name.startswith("heart") else {}
    return floa_app.run(**names | confirmed | more, progress=False)


def quality(result: Any, test: pd.DataFrame) -> float:
    """R², or the AUROC of the rarer class, or its average precision if it is under 5%."""
    if (shares := test.label.value_counts(normalize=True)).size > 2:
        return float(r2_score(test.label, result.predict(test)))
    measure = average_precision_score if shares.min() < _RARE else roc_auc_score
    chances = result.predict(test, probabilities=True)[shares.idxmin()]
    return float(measure(test.label == shares.idxmin(), chances))


def plain(train: Path, test: pd.DataFrame, attack: str) -> Iterator[dict[str, Any]]:
    """`offset` is the largest gap between a site's mean probability and its share of positives."""
    result = run_on(train)
    found = {"own": quality(result, test), "shared": quality(result, test.drop(columns="site"))}
    if "calibration-error" in (final := result.summary["final"]):
        chances = result.predict(test, probabilities=True)
        gaps = chances.iloc[:, 0] - (test.label == chances.columns[0])
        found |= {"offset": gaps.groupby(test.site).mean().abs().max()}
        found |= {"calibration-error": final["calibration-error"]}
    keys = "false-alarm-rate", "honest-suspected", "seconds"
    yield found | {key: result.summary[key] for key in keys}


def flipped(train: Path, test: pd.DataFrame, attack: str) -> Iterator[dict[str, Any]]:
    """The audit beside `oracle`, which knows the attacker and leaves it out."""
    sites = test.site.value_counts().index
    for site in sites if len(sites) <= _FEW_SITES else sites[:1]:
        threat = {"attack": attack, "attack_sites": str(site), "adapt": False}
        ours, oracle = run_on(train, **threat), run_on(train, **threat, strategy="oracle")
        others, keys = test[test.site != site], ("attackers-suspected", "honest-suspected")
        found = {
            "site": str(site),
            "ours": quality(ours, others),
            "oracle": quality(oracle, others),
        }
        yield found | {key: ours.summary[key] for key in keys}


def private(train: Path, test: pd.DataFrame, attack: str) -> Iterator[dict[str, Any]]:
    """The shared model of a private run, beside that of a clear one."""
    ours, clear = (run_on(train, adapt=False, private=own) for own in (True, False))
    left_out = any("leaves devices out" in own for own in ours.summary["warnings"])
    found = {"private": quality(ours, test), "clear": quality(clear, test), "left-out": left_out}
    yield found | {key: ours.summary[key] for key in ("rounds", "honest-suspected")}


def noise(train: Path, test: pd.DataFrame, attack: str) -> Iterator[dict[str, Any]]:
    """With ε = 8 and without. 200 training rows are taken from the sites, as public root data."""
    rows = pd.read_csv(train)
    root = rows.sample(200, random_state=0)
    data = {"dataset": rows.drop(root.index), "root_dataset": root.drop(columns="site")}
    noisy, clear = (run_on(train, **data, adapt=False, privacy_epsilon=own) for own in (8, 0))
    found = {"noisy": quality(noisy, test), "clear": quality(clear, test)}
    yield found | {key: noisy.summary[key] for key in ("epsilon", "honest-suspected")}


def main() -> None:
    parts = {own.__name__: own for own in (plain, flipped, private, noise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts)
    parser.add_argument("splits", nargs="+", type=Path)
    parser.add_argument("--attack", default="label-flip")
    parser.add_argument("--table", default="*")
    given = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for train in (
        own for split in given.splits for own in sorted(split.glob(f"{given.table}_tr.csv"))
    ):
        test = pd.read_csv(train.with_name(train.name.replace("_tr", "_te")))
        place = {"table": train.stem.removesuffix("_tr"), "split": train.parent.name}
        for row in parts[given.what](train, test, given.attack):
            print(json.dumps(place | row), flush=True)


if __name__ == "__main__":
    main()
