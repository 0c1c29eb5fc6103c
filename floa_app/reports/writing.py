"""`floa report`: `report.html`, and its tables and figures as files in `report/`."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style

from floa_app.reports.contents import Contents, Item, Plot
from floa_app.reports.drawing import STYLE
from floa_app.reports.entries import Gap, Number, Table
from floa_app.reports.formats import FORMATS, as_markdown, points_as_csv
from floa_app.reports.one_run import RunContents
from floa_app.reports.results import Results, read_results
from floa_app.support.files import replacing
from floa_app.sweeps.grid import describe_labels

_SCREEN_DPI, _PRINT_DPI = 260, 450
_SHOWN_DPI = 165
_MOST_PRINTED = 12


@dataclass
class _Files:
    """Replaces the last report's files, and leaves any that the user has put beside them."""

    folder: Path
    names: list[str] = field(default_factory=list)

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.folder / name) as file:
            file.write_bytes(content)
        self.names.append(name)

    def has(self, stem: str) -> bool:
        return any(Path(name).stem == stem for name in self.names)

    def remove_stale(self) -> None:
        listing = self.folder / ".files"
        earlier = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
        for path in self.folder.iterdir():
            if path.name in earlier and path.name not in self.names:
                path.unlink()
        listing.write_text("\n".join(self.names), encoding="utf-8")


def write_report(folder: Path, say: Callable[[str], None]) -> None:
    results = read_results(folder)
    contents, files = Contents(results), _Files(folder / "report")
    run = RunContents(contents) if results.is_one_run else None
    with matplotlib.style.context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        sections = {
            title: shown
            for title, items in (run or contents).sections().items()
            if (shown := [own for item in items if (own := _publish(item, files))])
        }
        # Scripts read a run's files as they do a sweep's.
        for item in chain(*contents.sections().values()) if run else ():
            if not isinstance(item, str) and not files.has(item.name):
                _publish(item, files)
    files.remove_stale()
    with replacing(folder / "report.html") as file:
        file.write_text(_page(results, sections), encoding="utf-8")
    printed = [run.model_table()] if run else contents.tables(contents.measures[0])
    for table in printed[:_MOST_PRINTED]:
        say("\n" + as_markdown(table))
    say(f"Report: {folder / 'report.html'}")
    say(f"Tables and figures: {files.folder}")


def _publish(item: Item, files: _Files) -> dict[str, Any] | None:
    """Write an item's files, and return what the page needs of it."""
    if isinstance(item, Table):
        for suffix, convert in FORMATS.items():
            files.write(f"{item.name}.{suffix}", convert(item).encode())
        return {"table": item}
    if not isinstance(item, Plot):
        return {"text": item}
    if (drawing := item.draw()) is None:
        return None
    figure, picture, document = drawing.figure, io.BytesIO(), io.BytesIO()
    figure.savefig(picture, format="png", dpi=_SCREEN_DPI)
    figure.set_layout_engine("none")  # it is laid out now, which is most of the work
    figure.savefig(document, format="pdf", dpi=_PRINT_DPI, metadata={"CreationDate": None})
    files.write(f"{item.name}.pdf", document.getvalue())
    files.write(f"{item.name}.csv", points_as_csv(drawing.header, drawing.numbers).encode())
    png, width = base64.b64encode(picture.getvalue()).decode(), _SHOWN_DPI * figure.get_figwidth()
    return {"plot": item, "png": png, "width": round(width)}


def _page(results: Results, sections: dict[str, list[dict[str, Any]]]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.tests |= {
        "figure": lambda entry: isinstance(entry, Number),
        "gap": lambda entry: isinstance(entry, Gap),
    }
    settings = [own.settings.as_config() for own in results.all]
    chosen = results.all[0].settings.unusual()
    return templates.get_template("page.html").render(
        results=results,
        sections=sections,
        warnings=dict.fromkeys(w for own in results.all for w in own.summary.get("warnings", [])),
        counts=Counter(own.status for own in results.all),
        failures=[
            (describe_labels(own.labels), own.summary.get("error", ""))
            for own in results.all
            if own.status == "failed"
        ],
        common={k: v for k, v in chosen.items() if all(own[k] == v for own in settings)},
    )
