"""What the survey finds: false alarms on tables as they are, and faults that are put into them.

    python -m benchmarks.survey SPLIT...

A SPLIT is as for `site_gains`. Each fault goes into each site in turn.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from floa_app.data.survey.comparing import Survey
from floa_app.data.survey.simulated import survey_of
from floa_app.data.tables.sources import Sources
from floa_app.settings.given import Given
from floa_app.settings.model import validate

Change = Callable[[pd.DataFrame], pd.DataFrame]


def times(column: str, factor: float) -> Change:
    return lambda rows: rows.assign(**{column: (rows[column] * factor).round(2)})


def swapped(one: str, other: str) -> Change:
    return lambda rows: rows.rename(columns={one: other, other: one})


def recoded(column: str, codes: dict[object, object]) -> Change:
    return lambda rows: rows.assign(**{column: rows[column].astype(object).replace(codes)})


def sentinel(column: str, value: int) -> Change:
    return lambda rows: rows.assign(
        **{column: rows[column].mask(np.arange(len(rows)) % 10 == 0, value)}
    )


FAULTS: dict[str, list[tuple[str, str, Change]]] = {
    "heart": [
        ("unit", "chol", times("chol", 1 / 38.67)),
        ("unit", "trestbps", times("trestbps", 0.1333)),
        ("unit", "age", times("age", 12)),
        ("swap", "age", swapped("age", "trestbps")),
        ("swap", "chol", swapped("chol", "thalach")),
        ("swap", "cp", swapped("cp", "exang")),
        ("swap", "thalach", swapped("thalach", "trestbps")),
        ("coding", "sex", recoded("sex", {0: 1, 1: 2})),
        ("coding", "sex", recoded("sex", {0: "F", 1: "M"})),
        ("coding", "label", recoded("label", {0: "no", 1: "yes"})),
        ("sentinel", "trestbps", sentinel("trestbps", 999)),
        ("sentinel", "age", sentinel("age", -1)),
        ("sentinel", "cp", sentinel("cp", -9)),
    ],
    "ages": [
        ("unit", "hours_per_week", times("hours_per_week", 4.33)),
        ("unit", "age", times("age", 12)),
        ("unit", "capital_gain", times("capital_gain", 0.001)),
        ("swap", "hours_per_week", swapped("hours_per_week", "education_num")),
        ("swap", "hours_per_week", swapped("hours_per_week", "age")),
        ("swap", "race", swapped("race", "occupation")),
        ("swap", "capital_gain", swapped("capital_gain", "capital_loss")),
        ("coding", "sex", recoded("sex", {"Male": "M", "Female": "F"})),
        ("coding", "sex", recoded("sex", {"Male": 1, "Female": 0})),
        ("coding", "work_class", recoded("work_class", {"Private": "Privat"})),
        ("coding", "native_country", recoded("native_country", {"Mexico": "MX"})),
        ("sentinel", "hours_per_week", sentinel("hours_per_week", 999)),
        ("sentinel", "age", sentinel("age", 999)),
    ],
}


def surveyed(table: pd.DataFrame) -> Survey:
    given = {"dataset": Given(table, "table"), "label": "label", "site-column": "site"}
    return survey_of(Sources.read(validate(given)))


def planted(name: str, table: pd.DataFrame) -> Iterator[str]:
    """Cholesterol of 0 is first made missing, as its owners would."""
    table = table.assign(chol=table.chol.mask(table.chol == 0)) if name == "heart" else table
    for kind, column, change in FAULTS.get(name, []):
        sites = [own for own, rows in table.groupby("site") if rows[column].notna().any()]
        missed, others = [], 0
        for site in sites:
            spoilt = pd.concat([table[table.site != site], change(table[table.site == site])])
            faults = [own for own in surveyed(spoilt).faults if not own.is_excused]
            missed += [] if (site, column) in [own[:2] for own in faults] else [site]
            others += len({own.site for own in faults} - {site})
        found = f"{len(sites) - len(missed)} of {len(sites)}, missed {missed}"
        yield f"{kind} in {column}: {found}; {others} other sites held back"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", nargs="+", type=Path)
    parser.add_argument("--clean", action="store_true", help="Put no faults in.")
    given = parser.parse_args()
    for path in (own for split in given.splits for own in sorted(split.glob("*_tr.csv"))):
        name, table = path.stem.removesuffix("_tr"), pd.read_csv(path)
        print(path.parent.name, name, "as it is:", surveyed(table).held_back, flush=True)
        for line in () if given.clean else planted(name, table):
            print(" ", line, flush=True)


if __name__ == "__main__":
    main()
