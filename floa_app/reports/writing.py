"""`floa report`: `report.html`, and its tables and figures as files in `report/`."""

import base64
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style

from floa_app.data.names import folded
from floa_app.reports.contents import Contents, Item, Plot
from floa_app.reports.drawing import STYLE
from floa_app.reports.entries import Gap, Number, Table
from floa_app.reports.formats import FORMATS, as_markdown, points_as_csv
from floa_app.reports.one_run import RunContents
from floa_app.reports.one_site import SiteContents
from floa_app.reports.results import Results, read_results
from floa_app.support.errors import InputError
from floa_app.support.files import replacing
from floa_app.support.spreadsheets import one_line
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
        self.folder.mkdir(exist_ok=True)
        listing = self.folder / ".files"
        earlier = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
        for path in self.folder.iterdir():
            if path.name in earlier and path.name not in self.names:
                path.unlink()
        listing.write_text("\n".join(self.names), encoding="utf-8")


def write_report(folder: Path, say: Callable[[str], None], site: str = "") -> None:
    """With a `site`, a run's report for that one alone, under a name of its own."""
    results = read_results(folder)
    if site and not results.is_one_run:
        raise InputError("--site is for the report of one run")
    run: RunContents | SiteContents | None = None
    if results.is_one_run:
        (result,) = results.all
        is_of_a_site = site or "site" in result.stored("run.json")
        run = SiteContents(result, site) if is_of_a_site else RunContents(result)
    stem = "report"
    if isinstance(run, SiteContents):
        results = replace(results, title=run.site["name"])
        stem += "-" + (re.sub(r"\W+", "-", folded(results.title)).strip("-")[:60]) if site else ""
    files, contents = _Files(folder / stem), Contents(results)
    with matplotlib.style.context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        sections = {
            title: shown
            for title, items in (run or contents).sections().items()
            if (shown := [own for item in items if (own := _publish(item, files))])
        }
        # Scripts read a run's files as they do a sweep's.
        for item in chain(*contents.sections().values()) if isinstance(run, RunContents) else ():
            if not isinstance(item, str) and not files.has(item.name):
                _publish(item, files)
    files.remove_stale()
    points = run.conclusion() if run else []
    about = {} if isinstance(run, SiteContents) else _about(results)
    with replacing(page := folder / f"{stem}.html") as file:
        file.write_text(
            _page(results=results, sections=sections, points=points, stem=stem, **about),
            encoding="utf-8",
        )
    for point in points:
        say(one_line(f"{point.title}: {point.text}"))
    printed = [run.model_table()] if run else contents.tables(contents.measures[0])
    for table in printed[:_MOST_PRINTED]:
        say("\n" + as_markdown(table))
    say(f"Report: {page}")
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


def _page(**values: Any) -> str:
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
    return templates.get_template("page.html").render(values)


def _about(results: Results) -> dict[str, Any]:
    """The runs' warnings, failures and settings, which may name any site."""
    settings = [own.settings.as_config() for own in results.all]
    chosen = results.all[0].settings.unusual()
    return {
        "warnings": dict.fromkeys(
            w for own in results.all for w in own.summary.get("warnings", [])
        ),
        "counts": Counter(own.status for own in results.all),
        "failures": [
            (describe_labels(own.labels), own.summary.get("error", ""))
            for own in results.all
            if own.status == "failed" and not results.is_one_run
        ],
        "common": {k: v for k, v in chosen.items() if all(own[k] == v for own in settings)},
    }
