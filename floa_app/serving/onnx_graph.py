"""A model as ONNX: a table's columns go in by name, categories as text, and labels come out."""

import json
import logging
import re
import warnings
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from floa_app.data.schema import shown_classes
from floa_app.data.tables.blocks import MISSING
from floa_app.data.tables.columns import Column
from floa_app.data.tables.encoding import TableEncoding
from floa_app.serving.preprocessing import description, on_raw_inputs
from floa_app.serving.saved import SavedModel
from floa_app.support.errors import InputError
from floa_app.training.scores import Threshold

_OPSET = 20  # the first with regular expressions
_OURS = "floa/"  # keeps the graph's own names apart from the columns'
_SPACE = r"[\s\pZ]"
_BATCH = "batch"


class _Logits(nn.Module):
    """A row for each example, with a lone logit spelt out as two."""

    def __init__(self, has_classes: bool) -> None:
        super().__init__()
        self._has_classes = has_classes

    def forward(self, outputs: Tensor) -> Tensor:
        rows = outputs.reshape(outputs.shape[0], -1)
        is_lone = self._has_classes and rows.shape[1] == 1
        return torch.cat([0 * rows, rows], dim=1) if is_lone else rows


@dataclass
class _Nodes:
    made: list[onnx.NodeProto] = field(default_factory=list)

    def add(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{_OURS}added-{len(self.made)}"
        self.made.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def constant(self, values: Any, dtype: type) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))


def as_onnx(model: SavedModel) -> onnx.ModelProto:
    about, nodes, exported = model.about, _Nodes(), _exported(model)
    graph, classes = exported.graph, shown_classes(about)
    (taken,), (given,) = graph.input, graph.output
    if about["preprocessing"].get("kind") == "table":
        inputs = _columns(TableEncoding.model_validate(about["preprocessing"]), nodes, taken.name)
    else:
        nodes.add("Identity", "inputs", output=taken.name)
        shape = [_BATCH, *about["input-shape"]]
        inputs = [helper.make_tensor_value_info("inputs", taken.type.tensor_type.elem_type, shape)]
    nodes.made += graph.node
    outputs = (
        _labels(classes, nodes, given, model.finish.threshold) if classes else _values(nodes, given)
    )
    if taken_names := {own.name for own in inputs} & {own.name for own in outputs}:
        raise InputError(f"the column {taken_names.pop()!r} has the name of an output")
    graph.CopyFrom(helper.make_graph(nodes.made, "floa", inputs, outputs, graph.initializer))
    for node in graph.node:  # they hold the paths of this machine's files
        node.ClearField("metadata_props")
    helper.set_model_props(exported, {"about.json": json.dumps(description(model))})
    onnx.checker.check_model(exported)
    return exported


def _exported(model: SavedModel) -> onnx.ModelProto:
    whole, example = on_raw_inputs(model, torch.float64)
    whole = nn.Sequential(whole, _Logits(bool(model.about["classes"]))).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # of the exporter's own dependencies
        program = torch.onnx.export(
            whole,
            (example,),
            dynamic_shapes=({0: _BATCH},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return onnx.compose.add_prefix(program.model_proto, _OURS)


def _columns(how: TableEncoding, nodes: _Nodes, matrix: str) -> list[onnx.ValueInfoProto]:
    """An input for each column, and the nodes that make `matrix` of them."""
    inputs, pieces, axis = [], [], nodes.constant([1], np.int64)
    for column in how.features:
        name = values = column.title or column.name
        if is_text := column.categories is not None:
            values = nodes.constant(-1, np.float64)
            for position, pattern in enumerate(_patterns(column, how)):
                matches = nodes.add("RegexFullMatch", name, pattern=pattern)
                values = nodes.add("Where", matches, nodes.constant(position, np.float64), values)
        pieces.append(nodes.add("Unsqueeze", values, axis))
        kind = TensorProto.STRING if is_text else TensorProto.DOUBLE
        inputs.append(helper.make_tensor_value_info(name, kind, [_BATCH]))
    nodes.add("Concat", *pieces, output=matrix, axis=1)
    return inputs


def _patterns(column: Column, how: TableEncoding) -> list[str]:
    """For each category its spellings, in any case, with stray spaces or a full stop."""
    missing, patterns = [word for word in MISSING if word not in (how.not_missing or ())], []
    for category, shown in zip(column.categories or (), column.shown_categories, strict=True):
        forms = [category, shown, normalize("NFD", shown)] if category else missing
        spelt = (f"{_SPACE}+".join(map(re.escape, form.split())) for form in dict.fromkeys(forms))
        either = "|".join([*spelt, *_as_a_number(category, bool(column.as_written))])
        patterns.append(rf"(?i){_SPACE}*(?:{either})\.*{_SPACE}*")
    return patterns


def _as_a_number(category: str, as_written: bool) -> list[str]:
    """A pattern for 7 as +7 or 7.0, and unless the category is a code as 007 too."""
    if not (number := re.fullmatch(r"(-?)([0-9]+)(?:\.([0-9]+))?", category)):
        return []
    sign, whole, fraction = number.groups()
    zeros, whole = ("", whole) if as_written else ("0*", whole.lstrip("0") if fraction else whole)
    end = f"[.,]{fraction}{zeros}" if fraction else "(?:[.,]0+)?"
    return [f"{'[-−]' if sign else '[+]?'}{zeros}{whole}{end}"]


def _labels(
    classes: list[str], nodes: _Nodes, logits: onnx.ValueInfoProto, threshold: Threshold | None
) -> list[onnx.ValueInfoProto]:
    width = logits.type.tensor_type.shape.dim[1].dim_value
    names = nodes.constant([*classes, *map(str, range(len(classes), width))], object)
    exact = nodes.add("Cast", logits.name, to=TensorProto.DOUBLE)
    nodes.add("Softmax", exact, output="probabilities", axis=1)
    if threshold:
        positive, other = (
            nodes.constant(k, np.int64) for k in (threshold.positive, 1 - threshold.positive)
        )
        chances = nodes.add("Gather", "probabilities", positive, axis=1)
        is_above = nodes.add("Greater", chances, nodes.constant(threshold.value, np.float64))
        chosen = nodes.add("Where", is_above, positive, other)
    else:
        chosen = nodes.add("ArgMax", logits.name, axis=1, keepdims=0)
    nodes.add("Gather", names, chosen, output="prediction")
    return [
        helper.make_tensor_value_info("prediction", TensorProto.STRING, [_BATCH]),
        helper.make_tensor_value_info("probabilities", TensorProto.DOUBLE, [_BATCH, width or None]),
    ]


def _values(nodes: _Nodes, values: onnx.ValueInfoProto) -> list[onnx.ValueInfoProto]:
    nodes.add("Identity", values.name, output="prediction")
    tensor = values.type.tensor_type
    shape = [_BATCH, tensor.shape.dim[1].dim_value or None]
    return [helper.make_tensor_value_info("prediction", tensor.elem_type, shape)]
