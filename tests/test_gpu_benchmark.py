"""A rehearsal of `python -m benchmarks.gpu`, on marked tensors and at a tiny scale."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from helpers import assert_close
from marked_cuda import CUDA, marked_cuda
from scipy.special import ndtri

from benchmarks import gpu, gpu_checks
from floa_app.parties.device import Devices
from strategies.private.keystream import Keystream, repeatable_seed

TINY = shlex.split(
    "dataset=digits model=mlp hidden-size=4 augment=false num-devices=6 fraction-train=1 "
    "num-server-rounds=4 evaluate-every=1 cell=noise/pooled --only=table --accelerator=cpu"
)


@pytest.mark.parametrize(
    "name", ["noise", "private fl-oa-cone", "differential privacy, mlp", "LoRA, text"]
)
def test_a_check_passes_on_marked_tensors(tmp_path, name):
    with marked_cuda():
        assert gpu_checks.difference_of(gpu_checks.cases(tmp_path)[name], CUDA) < 1e-3


def test_a_path_that_differs_fails_the_command(floa, monkeypatch, capsys):
    results = iter([torch.ones(2), torch.zeros(2)])
    monkeypatch.setattr(gpu_checks, "cases", lambda _: {"odd": lambda device: next(results)})
    assert gpu.main(["--only=check", "--accelerator=cpu"]) == gpu.FAILED
    assert "Failed: odd" in capsys.readouterr().out


def test_the_table_in_slices_is_the_table_in_one_go(floa):
    assert gpu.main([*TINY, "--folder=whole"]) == 0
    assert [gpu.main([*TINY, "--folder=cut", "--minutes=0"]) for _ in range(2)] == [3, 0]
    whole, cut = (
        json.loads(Path(name, "progress.json").read_text())["table"]["noise/pooled"]
        for name in ("whole", "cut")
    )
    assert whole["curve"] == cut["curve"] and len(cut["curve"]) == 4
    assert gpu.main([*TINY, "--folder=cut", "seed=5"]) == gpu.BAD_INPUT


def test_noise_is_the_normal_quantile_of_the_ciphers_upper_52_bits():
    words = Keystream(repeatable_seed(0)).words(1000, "<u8")
    found = Keystream(repeatable_seed(0)).normal(1000, torch.device("cpu"))
    assert_close(found, ndtri(((words >> 12) + 0.5) / 2**52), 1e-12)


def test_sparing_a_noise_attacker_its_training_changes_nothing(floa, monkeypatch):
    settings = ["model=cnn", "image-size=16", "attack=gaussian", "num-devices=4", "local-steps=1"]
    spared, ask = [], Devices._need_not_train
    monkeypatch.setattr(
        Devices, "_need_not_train", lambda *own: spared.append(ask(*own)) or spared[-1]
    )
    quick = floa(*settings)
    monkeypatch.setattr(Devices, "_need_not_train", lambda *own: False)
    assert any(spared) and torch.equal(quick.weights, floa(*settings).weights)
