"""Hospitals that share no file: generated patients, and a federation set up as the guide says."""

from pathlib import Path

import numpy as np
import pandas as pd
from federation import configure
from helpers import command

SITES = ("ash", "elm", "fir", "oak")


def patients(count, seed):
    """Illness follows age, pressure and smoking, so that the best AUROC is about 0.88."""
    rng = np.random.default_rng(seed)
    age, pressure = rng.normal(55, 10, count).round(), rng.normal(130, 15, count).round()
    smokes = rng.random(count) < 0.35
    risk = (age - 55) / 6 + (pressure - 130) / 15 + 1.5 * smokes - 0.9
    return pd.DataFrame(
        {
            "age": age,
            "pressure": pressure,
            "cholesterol": rng.normal(230, 40, count).round(),
            "weight": rng.normal(78, 12, count).round(1),
            "smoker": np.where(smokes, "Yes", "No"),
            "ward": rng.choice(["North", "South", "East"], count),
            "outcome": np.where(rng.logistic(size=count) < risk, "ill", "well"),
        }
    )


def succeeds(*arguments):
    done = command(*arguments)
    assert done.exit_code == 0, done.output
    return done.output


def join(folder, name, table, auditor=False):
    """One party's request, approval and data."""
    own, role = folder / name, ["--auditor"] if auditor else []
    told = succeeds("deploy", "request", own, *role).split()[-1]
    approved, request = folder.parent / f"{name}-approved", own / "request.json"
    succeeds("deploy", "approve", folder / "server", request, *role, "--output", approved)
    if not auditor and (folder / "auditor/auditor.pub").exists():
        succeeds("deploy", "approve", folder / "auditor", request, "--fingerprint", told)
        (own / "auditor.pub").write_bytes((folder / "auditor/auditor.pub").read_bytes())
    succeeds("deploy", "accept", own, approved)
    table.to_csv(own / "rows.csv", index=False)
    configure(own, data="rows.csv")


def consortium(folder, *settings, tables=None, root=None, label="outcome"):
    """`tables` replace some of the sites' own."""
    folder = Path(folder).absolute()
    succeeds("deploy", "init", folder, f"label={label}", "--server-only", *settings)
    join(folder, "auditor", patients(100, 99) if root is None else root, auditor=True)
    usual = {name: patients(400, k) for k, name in enumerate(SITES)} if root is None else {}
    for name, table in (usual | (tables or {})).items():
        join(folder, name, table)
    return folder
