"""`floa report`, mostly on sweeps whose results the test writes itself."""

import csv
import json
import shutil

import pytest
from browser import chromium, flaws_of, links_and_places
from typer.testing import CliRunner
from written_sweeps import write_sweep

from floa_app.cli.main import app
from floa_app.reports.entries import Number, Table
from floa_app.reports.formats import as_csv, as_latex, as_markdown

HOSTILE = "=<script>document.title='run'</script>|$x_1$ & 5% \\input{f} #\n<img src=x>"


def report(folder):
    return CliRunner().invoke(app, ["report", str(folder)], catch_exceptions=False)


def table(folder, name):
    with (folder / "report" / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


def test_the_matrix_has_means_spread_worst_case_and_drop(tmp_path):
    seeds = {"none": [80, 82, 84], "alie": [70, 70, 76], "ipm": [60, 61, 62]}
    write_sweep(tmp_path, {("median", attack): own for attack, own in seeds.items()})
    assert report(tmp_path).exit_code == 0
    row = table(tmp_path, "accuracy")["median"]
    found = [float(row[name]) for name in ("none", "none sd", "alie", "Worst", "Acc(50% − 0%)")]
    assert found == [82, 2, 72, 61, 21]
    assert float(table(tmp_path, "drop")["median"]["alie"]) == 10


def test_failed_and_missing_cells_are_marked_and_never_averaged(tmp_path):
    write_sweep(
        tmp_path,
        {
            ("median", "alie"): [70, "failed"],
            ("median", "ipm"): [60, 62],
            ("krum", "alie"): [50, 52],
            ("krum", "ipm"): ["missing", 40],
        },
    )
    report(tmp_path)
    rows = table(tmp_path, "accuracy")
    assert [rows["median"][k] for k in ("alie", "Worst")] == ["failed 1/2", "incomplete"]
    assert [rows["krum"][k] for k in ("ipm", "Worst")] == ["missing 1/2", "incomplete"]
    for name in ("report.html", "report/accuracy.md", "report/accuracy.tex"):
        assert "failed 1/2" in (tmp_path / name).read_text()
    assert "out of memory" in (tmp_path / "report.html").read_text()


def test_a_new_report_replaces_the_old_but_not_the_users_files(tmp_path):
    write_sweep(tmp_path, {("median", "none"): [1], ("median", "alie"): [1], ("krum", "ipm"): [1]})
    report(tmp_path)
    assert (tmp_path / "report/accuracy-matrix.pdf").exists()
    (tmp_path / "report/notes.tex").write_text("mine")
    shutil.rmtree(tmp_path / "cells")
    write_sweep(tmp_path, {("median", "alie"): [1]})
    report(tmp_path)
    assert not (tmp_path / "report/accuracy-matrix.pdf").exists()
    assert (tmp_path / "report/notes.tex").read_text() == "mine"


def test_a_runs_reasons_are_counted_from_its_audit_log(floa):
    run = floa("strategy=mine:Shortest", "strategy-options=keep=3", "attack=scaling")
    assert report(run.folder).exit_code == 0
    rows = table(run.folder, "reasons-1")
    counts = {name: float(row["honest"]) + float(row["attackers"]) for name, row in rows.items()}
    assert counts == {"trusted": 3 * 3, "too long": 3 * 7}
    for name in ("trust-1", "by-class", "accuracy-by-round"):
        assert (run.folder / f"report/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_the_papers_figure_stands_beside_ours_with_what_differs(sweep):
    done = sweep(
        """
        num-server-rounds = 500
        [grid]
        strategy = ["fedavg", "median"]
        attack = ["alie", "ipm"]
        [small]
        num-server-rounds = 1
        grid.strategy = ["median"]
        [paper]
        source = "Table I"
        axes = ["strategy", "attack"]
        figures = [1, 2, 3, 4]
        """,
        "--small",
        report=True,
    )
    row = table(done.folder, "accuracy")["median"]
    assert (float(row["alie paper"]), float(row["ipm paper"])) == (3, 4)
    page = (done.folder / "report.html").read_text()
    assert "num-server-rounds is 1 here, and 500" in page and "Not run: strategy = fedavg" in page


def test_another_reading_of_a_method_gets_the_papers_figure_for_it(sweep):
    done = sweep(
        """
        num-server-rounds = 1
        [grid]
        strategy = ["fedavg", { name = "pooled", strategy = "fedavg", alpha = 10 }, "median"]
        attack = ["alie", "ipm"]
        [paper]
        source = "Table I"
        same = { pooled = "fedavg" }
        axes = ["strategy", "attack"]
        figures = [1, 2, 3, 4]
        """,
        report=True,
    )
    figures = {
        name: float(row["ipm paper"]) for name, row in table(done.folder, "accuracy").items()
    }
    assert figures == {"fedavg": 2, "pooled": 2, "median": 4}


def test_a_folder_that_holds_no_results_is_refused(tmp_path):
    done = report(tmp_path)
    assert done.exit_code != 0 and "not the folder of a run, a sweep" in done.output


@pytest.mark.parametrize(
    ("convert", "text", "expected"),
    [
        (as_csv, "=1+1", "'=1+1,"),
        (as_csv, " @SUM(A1)", "'@SUM(A1),"),
        (as_csv, "-0.5", "\n-0.5,"),
        (as_csv, 'a,"b"', '"a,""b""",'),
        (as_markdown, "a|b\n<i>*c*", r"| a\|b \<i\>\*c\* |"),
        (as_latex, "a_b & 5% #1 $", r"a\_b \& 5\% \#1 \$ &"),
        (as_latex, "\\input{f}", r"{\textbackslash}input\{f\}"),
        (as_latex, "[1] α", r"{}[1] \ensuremath{\alpha}"),
    ],
)
def test_a_users_name_stays_text(convert, text, expected):
    assert expected in convert(Table("t", "T", ["name", "x"], [[text, Number(1.0, 1)]]))


@pytest.mark.browser
def test_in_a_browser_the_page_is_whole_by_itself_and_runs_nothing(sweep, tmp_path):
    name = json.dumps(HOSTILE)
    done = sweep(
        f"""
        title = {name}
        num-server-rounds = 2
        [grid]
        method = [{{ name = {name}, strategy = "fl-oa" }}, {{ name = "m", strategy = "median" }}]
        attack = ["none", "badnets"]
        """,
        report=True,
    )
    alone = shutil.copy(done.folder / "report.html", tmp_path / "alone.html")
    with chromium() as (page, errors):
        page.goto(alone.as_uri())
        assert (flaws_of(page), errors) == ([], [])
        assert HOSTILE in page.locator("td").all_text_contents()
        assert page.locator("h1").text_content() == HOSTILE
        assert not page.locator("script, link, iframe").count()
        images = dict(page.evaluate("[...document.images].map(own => [own.alt, own.src])"))
        links, places = links_and_places(page)
    assert all(source.startswith("data:image/png;base64,iVBORw0KGgo") for source in images.values())
    assert {"accuracy-by-round", "accuracy-matrix", "trust-1", "by-class"} <= images.keys()
    assert links <= places
    assert {place.partition("#")[2] for place in places} >= {
        *("accuracy", "backdoor-success", "detection-rate", "false-alarm-rate", "reasons-1"),
        *("divergence", "seconds-per-round", "auditor-bytes-per-round"),
    }


def test_an_entry_is_the_case_with_the_worst_mean_and_a_gap_hides_none(tmp_path):
    seeds = {
        ("median", "alie"): [50, 90],
        ("median", "ipm"): [60, 64],
        ("krum", "alie"): [10, 12],
        ("krum", "ipm"): [70, "failed"],
    }
    write_sweep(tmp_path, seeds)
    content = json.loads((tmp_path / "sweep.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps(content | {"report": {"worst": ["attack"]}}))
    assert report(tmp_path).exit_code == 0
    rows, cases = table(tmp_path, "accuracy"), table(tmp_path, "worst-cases")
    assert (float(rows["median"]["value"]), cases["median"]["worst"]) == (62, "ipm")
    assert rows["krum"]["value"] == "failed 1/2"


def test_a_backdoors_worst_options_are_those_of_its_highest_success(sweep):
    done = sweep(
        """
        num-server-rounds = 2
        strategy = "fedavg"
        [grid]
        attack = ["badnets"]
        [worst]
        badnets = { share = [0.02, 1] }
        [report]
        measure = "backdoor-success"
        """
    )
    assert report(done.folder).exit_code == 0
    (row,) = table(done.folder, "worst-cases").values()
    assert (float(row["cases"]), row["worst"]) == (2, "share=1")
