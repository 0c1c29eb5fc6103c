"""The tables and figures about one model, for a run's report and for a site's."""

from collections.abc import Iterator, Mapping
from functools import partial

from floa_app.reports.contents import Item, Plot
from floa_app.reports.drawing import COLUMN, LINE, Drawing, sheet, short, widest
from floa_app.reports.entries import NOT_APPLICABLE, Entry, Number, Table
from floa_app.reports.measures import Measure, measure_of
from floa_app.reports.quality import Quality
from floa_app.runs.folder import Line
from floa_app.runs.summary import ROOT

MAIN = ("accuracy", "auroc", "f1", "average-precision", "r2", "c-index", "iou", "perplexity")

_MOST_COLUMNS = 15


def entry(values: Line, measure: Measure) -> Entry:
    """That measure's value, or a dash."""
    value = values.get(measure.key)
    return NOT_APPLICABLE if value is None else Number(measure.factor * value, measure.digits)


def model_table(quality: Quality, means: Line | None = None) -> Table:
    """Each figure, with its interval and a trivial model's. `means` are the last rounds'."""
    keys = [key for key, value in quality.final.items() if not isinstance(value, list)]
    keys = [key for key in keys if not key.startswith("validation-")]
    rows: list[list[Entry]] = []
    for own in map(
        measure_of,
        sorted(keys, key=lambda key: (key.startswith(ROOT), key.removeprefix(ROOT) not in MAIN)),
    ):
        ends = [str(Number(end, own.digits)) for end in quality.intervals.get(own.key, ())]
        last = [entry(means, own)] if means else []
        rows.append(
            [
                own.title,
                entry(quality.final, own),
                *last,
                " to ".join(ends) or NOT_APPLICABLE,
                entry(quality.trivial, own),
            ]
        )
    header = [
        "measure",
        "saved model",
        *(["mean of the last ten evaluations"] if means else []),
        "95% interval",
        "trivial model",
    ]
    return Table("model", "The saved model", header, rows, _method(quality))


def _method(quality: Quality) -> str:
    if "loss" not in quality.final:
        return "The server has no test data, so the auditors measured these on their root data."
    trivial = "A trivial model always predicts the commonest class, or the mean."
    if len(classes := quality.errors.get("classes", [])) == 2:
        return f"AUROC and F1 are those of the class {quality.positive or classes[1]}. {trivial}"
    return f"AUROC and F1 are means over the classes. {trivial}" if classes else trivial


def column_items(errors: Line) -> Iterator[Item]:
    """Which of a table's columns the model leans on."""
    if rises := {
        name: own for name, own in errors.get("importances", {}).items() if own is not None
    }:
        note = (
            "Permutation importance in the shared model. It shows what the model uses, and no cause"
        )
        yield Plot("importance", note, partial(_bars, rises))


def _bars(rises: Mapping[str, float]) -> Drawing:
    ranked = sorted(rises.items(), key=lambda own: -own[1])
    names, values = zip(*ranked[:_MOST_COLUMNS], strict=True)
    figure = sheet(min(COLUMN, 1 + widest(names)), 0.5 + 1.2 * LINE * len(names))
    axes = figure.subplots()
    axes.barh(range(len(names)), values, tick_label=[*map(short, names)])
    axes.set(xlabel="Rise in the loss when shuffled", ylim=(len(names) - 0.5, -0.5))
    return Drawing(figure, ["column", "rise in the loss"], ranked)
