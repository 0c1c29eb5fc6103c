"""What a finished model writes, when the system refuses more bytes."""

import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import command
from records import saved
from tiny_models import CALM, texts, write_models

from floa_app.serving.saved import SavedModel
from floa_app.support.errors import RunError


@contextmanager
def room_for(size):
    """A write past a file's first `size` bytes fails, in Python and in native code alike."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [["export", "model.pt2"], ["export", "model.onnx"], ["predict", "x.npz", "--output", "p.csv"]],
)
def test_a_failed_write_is_named_and_leaves_nothing_in_a_retrys_way(floa, arguments):
    folder, file = floa().folder, Path(arguments[-1])
    np.savez("x.npz", inputs=np.zeros((50, 1, 8, 8)))
    before = contents(".")
    with room_for(2000):
        done = command(arguments[0], folder, *arguments[1:])
    assert (done.exit_code, file.name in done.output, "too large" in done.output) == (2, True, True)
    assert contents(".") == before
    file.touch()
    assert command(arguments[0], folder, *arguments[1:]).exit_code == 0
    assert file.stat().st_size > 2000


def test_a_failed_write_leaves_the_adapter_whole(floa, tmp_path):
    model = f"model=hf:{write_models(tmp_path)}/bert", "lora-rank=8"
    run = floa(f"dataset={saved(texts(), Path('t.csv'))}", "text-column=text", *model, *CALM)
    module, before = SavedModel.open(run.folder).network.module, contents(run.folder)
    assert run.folder / "adapter/adapter_model.safetensors" in before
    for name in ("adapter", "another"):
        with room_for(7000), pytest.raises(RunError, match=f"cannot write .*{name}: .*too large"):
            module.save_adapter(run.folder / name)
    assert contents(run.folder) == before
