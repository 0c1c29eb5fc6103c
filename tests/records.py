"""Generated records of patients at three clinics."""

import numpy as np
import pandas as pd

CLINICS = ["Ward 2", "Ward 10", "Zürich"]
PLAIN = {"model": "mlp", "server-optimizer": "sgd", "root": "iid", "validation-fraction": 0}
"""With these, nothing is chosen from the data."""
PLAINLY = tuple(f"{key}={value}" for key, value in PLAIN.items())


def patients(count=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Clinic": np.resize(CLINICS, count),
            "Age": rng.normal(60, 10, count).round(1),
            "Pressure": rng.normal(130, 15, count).round(1),
            "Smokes": rng.choice(["Never", "Every day"], count),
        }
    )
    risk = (frame.Age - 60) / 10 + (frame.Pressure - 130) / 15 + (frame.Smokes != "Never") - 0.5
    return frame.assign(Label=np.where(risk + rng.normal(0, 0.5, count) > 0, "Ill", "Fit"))


def saved(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False)
    return path
