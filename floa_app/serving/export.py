"""`floa export`: a run's model with its preprocessing, for plain PyTorch or for ONNX."""

import json
from io import BytesIO
from pathlib import Path

import torch

from floa_app.serving.preprocessing import description, on_raw_inputs
from floa_app.serving.saved import SavedModel
from floa_app.support.errors import InputError, blame, require_installed
from floa_app.support.files import replacing


def export(run: Path, file: Path, site: str | None = None, threshold: float | None = None) -> None:
    """Write the shared model, or a site's, to a new file: ONNX for `.onnx`, and else a `.pt2`."""
    if file.exists() and (not file.is_file() or file.stat().st_size):
        raise InputError(f"{file} already exists")
    model = SavedModel.open(run).used_with(site, threshold)
    if "backbone" in model.about["preprocessing"]:
        raise InputError("a pretrained model is not exported; use `floa predict`, or its adapter/")
    with blame(f"cannot export {run}"):
        content = _as_onnx(model) if file.suffix.lower() == ".onnx" else _as_program(model)
        with replacing(file, durable=True) as temporary:
            temporary.write_bytes(content)


def _as_onnx(model: SavedModel) -> bytes:
    require_installed("ONNX", "onnx", "onnxscript")
    from floa_app.serving.onnx_graph import as_onnx

    return bytes(as_onnx(model).SerializeToString())


def _as_program(model: SavedModel) -> bytes:
    """The model as `torch.export` saves it.

    It is made in memory, since PyTorch's writer aborts the process when a write fails.
    """
    whole, example = on_raw_inputs(model)
    shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(whole.eval(), (example,), dynamic_shapes=shapes)
    torch.export.save(
        program, content := BytesIO(), extra_files={"about.json": json.dumps(description(model))}
    )
    return content.getvalue()
