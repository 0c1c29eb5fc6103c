"""One site's data of any kind, as its answer to the survey."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from floa_app.data.arrays import read_arrays
from floa_app.data.cache import cached_images, fingerprint
from floa_app.data.decoding import Decoder
from floa_app.data.examples import Data, TensorExamples, of_examples
from floa_app.data.folders import read_classes, subfolders
from floa_app.data.images import Images
from floa_app.data.names import folded, names_in
from floa_app.data.schema import Schema
from floa_app.data.site_files import kind_of
from floa_app.data.standardising import standardised
from floa_app.data.survey.answer import Answer, Counts
from floa_app.data.survey.counting import FEWEST, Counting
from floa_app.data.survey.describing import MakeCounting, describe_table
from floa_app.data.tables.columns import Column
from floa_app.data.tables.sources import Sources
from floa_app.data.texts import as_bytes
from floa_app.pretrained.inputs import adapted
from floa_app.pretrained.opening import is_pretrained
from floa_app.settings.lists import joined
from floa_app.settings.model import Settings

_LISTS_OF_COLUMNS = ("ignore-columns", "keep-columns", "categorical-columns", "group-column")
_FOR_MOMENTS = 4 * FEWEST, 512  # the fewest examples, and the most for a pretrained model


def describe(
    settings: Settings,
    path: Path,
    known: Schema | None = None,
    counting: MakeCounting | None = None,
) -> Answer:
    """The answer for the data at `path`.

    Args:
        known: The federation's preprocessing, if a sample has fixed it. Only its columns count.
        counting: Adds noise. Means and deviations are then left out, as nothing pays for them.
    """
    wants_moments = known is None and counting is None
    if kind_of(path) == "a table":
        sources = _sources(settings, path, known)
        answer = describe_table(sources, counting or (lambda _: Counting()))
        if not (wants_moments and settings.data.text_column):
            return answer
        text = Column(name=answer.columns[0].name, text=True)
        inputs = as_bytes(text.texts(sources.stack().parts[0]))
        examples, how = TensorExamples(inputs, inputs[:, 0]), {"features": [text.model_dump()]}
        objective = "next-word" if settings.data.objective == "next-word" else ""
        return _with_moments(
            answer, Data(examples, examples, (), how, objective=objective), settings
        )
    data = _images(path, settings) if path.is_dir() else of_examples(own := read_arrays(path), own)
    counts, targets = counting(2) if counting else Counting(), data.train.targets.numpy()
    answer = Answer(
        kind="images" if path.is_dir() else "arrays",
        rows=counts.count(len(targets)),
        labels=[_labels(data, targets, counts)],
        shape=data.description()["input-shape"],
    )
    return _with_moments(answer, data, settings) if wants_moments else answer


def _sources(settings: Settings, path: Path, known: Schema | None) -> Sources:
    """A column that a setting names, and this site lacks, is no reason to fail."""
    spec, how = settings.data, known["preprocessing"] if known else {}
    label = joined(own["name"] for own in how["targets"]) if "targets" in how else spec.label
    sources = Sources.read(settings.changed(dataset=str(path), label=label, test_dataset=""))
    present = list(sources.tables[0].frame.columns)
    lists = {
        key: [name for name in names_in(str(value), present) if name in present]
        for key, value in settings.as_config(_LISTS_OF_COLUMNS).items()
    }
    if features := how.get("features"):
        used = {own["name"] for own in features} | {*sources.labels, *how.get("groups", ())}
        lists |= {
            "ignore-columns": [own for own in present if own not in used],
            "keep-columns": [own["name"] for own in features if own["name"] in present],
            "group-column": [own for own in how.get("groups", ()) if own in present],
        }
    changes = {key: joined(names) for key, names in lists.items()}
    if "not_missing" in how:
        changes["not-missing"] = joined(how["not_missing"])
    return replace(sources, settings=sources.settings.changed(**changes))


def _images(folder: Path, settings: Settings) -> Data:
    classes = sorted(own.name for own in subfolders(folder))

    def decode(decoder: Decoder) -> Images:
        images, labels = read_classes(folder, classes, decoder)
        return Images((images, labels), (images[:1], labels[:1]), classes)

    decoder = Decoder(settings.data.image_size or 0)
    return cached_images((fingerprint([folder]), classes), decode, decoder, None)


def _labels(data: Data, targets: np.ndarray, counting: Counting) -> Counts:
    if not data.classes:
        return Counts(
            name="class",
            kind="number",
            cells=counting.cells(targets.reshape(len(targets), -1)[:, 0]),
        )
    told = counting.categories(folded(data.classes[own]) for own in targets.tolist())
    spellings = {folded(own): own for own in data.classes if folded(own) in told}
    return Counts(name="class", kind="category", categories=told, spellings=spellings)


def _with_moments(answer: Answer, data: Data, settings: Settings) -> Answer:
    """With those of each channel or feature, to two digits of the deviation."""
    assert isinstance(data.train, TensorExamples)
    fewest, most = _FOR_MOMENTS
    if (count := len(data.train.targets)) < fewest:
        return answer
    if is_pretrained(settings.training.model):
        some = data.train.at(torch.arange(0, count, -(-count // most)))
        how = adapted(replace(data, train=some, test=some), settings).preprocessing["backbone"]
    elif answer.kind == "arrays":
        how = standardised(data).preprocessing if data.train.inputs.ndim > 1 else {}
    else:
        how = data.preprocessing
    std = np.array([float(f"{own:.2g}") for own in how.get("std", ())])
    mean = np.round(np.array(how.get("mean", ())) / std, 1) * std
    return answer.model_copy(update={"mean": mean.tolist(), "std": std.tolist()})
