"""`floa predict`: a row of CSV for each example."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from floa_app.data.examples import OWN_LOSS, SURVIVAL, TensorExamples
from floa_app.data.names import listed
from floa_app.data.schema import Schema, in_own_units, shown_classes, target_names
from floa_app.data.site_files import kind_of
from floa_app.data.sites import Sites, rows_by_site
from floa_app.data.tables.cells import Conventions
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.site_tables import with_tested
from floa_app.data.unlabelled import Inputs, read_inputs
from floa_app.pretrained.inputs import converter
from floa_app.serving.saved import SavedModel
from floa_app.settings.fields import Scalar
from floa_app.settings.given import Source
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, RunError, blame
from floa_app.support.files import replacing
from floa_app.support.spreadsheets import inert, needs_mark
from floa_app.training.scores import Threshold, predicted_classes, probabilities


def predict(
    model: SavedModel,
    file: Path,
    output: Path,
    reading: dict[str, Scalar],
    say: Callable[[str], None],
) -> None:
    """`reading` has the settings by which this file differs from the run's."""
    _require_replaceable(output, file)
    inputs, found = predicted(model, file, model.settings.changed(**reading))
    with blame(f"cannot write {output}"):
        _write(inputs.known_by, found, output)
    for warning in inputs.warnings:
        say(f"Warning: {warning}")
    say(f"Wrote {len(found):,} predictions to {output}")


def predicted(model: SavedModel, file: Source, settings: Settings) -> tuple[Inputs, pd.DataFrame]:
    inputs = read_inputs(
        file, model.about, Conventions(settings.data.decimal, settings.data.date_order)
    )
    convert = None if kind_of(file) == "arrays" else converter(model.about, settings)
    batches = map(convert, inputs.batches) if convert else inputs.batches
    sites = _sites_of_rows(model, inputs)  # a table is one batch
    outputs = torch.cat(
        [model.outputs(TensorExamples(own, torch.empty(len(own))), sites) for own in batches]
    )
    if not (finite := outputs.reshape(len(outputs), -1).isfinite().all(dim=1)).all():
        where = inputs.known_by.loc[inputs.examples[int(finite.int().argmin())]]
        raise RunError(f"the model's output is not finite for {where.index[0]} {where.iloc[0]}")
    found = predictions(outputs, model.about, model.finish.threshold)
    return inputs, found.set_axis(inputs.examples)


def _sites_of_rows(model: SavedModel, inputs: Inputs) -> dict[str, Tensor]:
    """The positions of each site's rows, if some site has its own model. It may add a warning."""
    if not model.finish.sites or inputs.cells is None:
        return {}
    encoding = TableEncoding.model_validate(model.about["preprocessing"])
    known = Sites(tuple(model.sites), np.arange(0), np.arange(0))
    sites = with_tested(known, inputs.cells, model.settings.data, encoding)
    if others := sites.names[len(model.sites) :]:
        inputs.warnings.append(
            f"The rows of {listed(others)} get the shared model: the run had no such site."
        )
    rows = rows_by_site(sites.of_test, len(model.sites))
    return dict(zip(model.sites, map(torch.from_numpy, rows), strict=True))


def predictions(outputs: Tensor, about: Schema, threshold: Threshold | None = None) -> pd.DataFrame:
    if classes := shown_classes(about):
        chances = probabilities(outputs)
        classes += [str(extra) for extra in range(len(classes), chances.shape[1])]
        frame = pd.DataFrame(chances, columns=[f"probability {name}" for name in classes])
        chosen = predicted_classes(outputs, threshold).numpy()
        frame.insert(0, "prediction", np.array(classes, object)[chosen])
        return frame
    if (objective := about.get("objective")) == "next-word":
        return pd.DataFrame({"prediction": (outputs[:, 0] / outputs[:, 1]).exp().numpy()})
    if objective == "labels" and outputs.ndim <= 2:
        chances = outputs.reshape(len(outputs), -1).double().sigmoid().numpy()
        frame = pd.DataFrame(chances).add_prefix("probability ")
        frame.insert(
            0, "prediction", [" ".join(map(str, np.flatnonzero(p > 0.5))) for p in chances]
        )
        return frame
    if objective in (OWN_LOSS, SURVIVAL):
        found = pd.DataFrame(outputs.reshape(len(outputs), -1).double().numpy())
        return (
            found.add_prefix("prediction ")
            if found.shape[1] > 1
            else found[0].to_frame("prediction")
        )
    if objective:
        raise InputError("a mask does not fit in a row of CSV; use `floa export`")
    values, names = in_own_units(outputs, about), target_names(about)
    names = names if len(names) == values.shape[1] else list(map(str, range(values.shape[1])))
    titles = [f"prediction {name}" for name in names] if len(names) > 1 else ["prediction"]
    return pd.DataFrame(values, columns=titles)


def _require_replaceable(output: Path, file: Path) -> None:
    """Earlier predictions may be replaced, and nothing else."""
    if output.is_file() and output.resolve() != file.resolve():
        with suppress(UnicodeDecodeError), output.open(encoding="utf-8-sig") as earlier:
            first = earlier.readline(1 << 20)
            if not first or (first.startswith(("row,", "file,")) and ",prediction" in first):
                return
    if output.exists():
        raise InputError(f"{output} already exists, and is not the output of floa predict")


def _write(known_by: pd.DataFrame, found: pd.DataFrame, output: Path) -> None:
    ours = {known_by.columns[0], *found.columns}
    copied = [f"input {name}" if name in ours else name for name in known_by.columns[1:]]
    table = known_by.set_axis([known_by.columns[0], *copied], axis=1).join(found)
    marked = needs_mark(table.columns)
    for name in [name for name in table.columns if table[name].dtype.kind not in "fiub"]:
        codes, distinct = pd.factorize(table[name])
        texts = [*map(inert, distinct), ""]  # a missing value has the code -1
        table[name] = np.array(texts, object)[codes]
        marked = marked or needs_mark(texts)
    with replacing(output) as file:
        encoding = "utf-8-sig" if marked else "utf-8"
        table.to_csv(file, index=False, header=list(map(inert, table.columns)), encoding=encoding)
