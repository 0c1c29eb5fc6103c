"""A user's own code whose errors and metrics quote the data."""

import os

import torch
from torch.utils.data import TensorDataset

from floa_app import Task

CELL = "Jane Roe, HIV positive"


class Model(torch.nn.Sequential):
    def forward(self, inputs):
        # Its check at loading passes two examples at most.
        if len(inputs) > 2 and os.environ.get("TELLTALE_FAILS") == "now":
            raise ValueError(f"cannot use {CELL!r} in /srv/ward-7/patients.csv")
        return super().forward(inputs)


def task():
    inputs = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, (inputs[:, 0] > 0).long())
    return Task(
        model=lambda: Model(torch.nn.Linear(4, 512), torch.nn.Linear(512, 2)),
        train=data,
        test=data,
        metrics=lambda outputs, targets: {CELL: 1.0},
    )
