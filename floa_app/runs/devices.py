"""`devices.csv`: how each device fared over the run, from the audit log."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from floa_app.runs.folder import Line, RunFolder
from floa_app.support.errors import blame
from floa_app.support.files import replacing
from floa_app.support.spreadsheets import csv_text, inert
from strategies.findings import UNSEEN

NO_EVIDENCE = "this strategy gathers no evidence about devices"

_COLUMNS = ("device", "name", "rounds", "refused", "weight", "finding", "why")


@dataclass
class _Tally:
    rounds: int = 0
    refused: int = 0
    weight: float = 0.0
    finding: str = "unclear"
    why: str = "it took part in no round"
    judged: bool = False

    def add(self, line: Line) -> None:
        self.rounds += 1
        self.refused += not line["score"]
        self.weight += line["weight"]
        if "finding" in line:
            if (found := (line["finding"], line["why"])) != UNSEEN or not self.judged:
                self.finding, self.why = found
        elif not self.judged and line["score"] is None:
            self.why = f"none of its updates could be judged, last because: {line['reason']}"
        elif not self.judged:
            self.why = NO_EVIDENCE
        self.judged |= line["score"] is not None


def device_rows(
    audit: Iterable[Line], names: Mapping[int, str], attackers: Collection[int] | None
) -> list[Line]:
    """`attackers` are known only in a simulation."""
    tallies = defaultdict(_Tally, {device: _Tally() for device in names})
    for line in audit:
        tallies[line["device"]].add(line)
    total = sum(tally.weight for tally in tallies.values()) or 1
    return [
        {
            "device": device,
            "name": names.get(device, ""),
            **{column: getattr(tally, column) for column in _COLUMNS[2:]},
            "weight": tally.weight / total,
            **({} if attackers is None else {"attacker": device in attackers}),
        }
        for device, tally in sorted(tallies.items())
    ]


def has_findings(rows: Sequence[Line]) -> bool:
    """Whether the strategy gathers evidence, as far as these rows show."""
    return all(row["why"] != NO_EVIDENCE for row in rows)


def write_devices(path: Path, rows: Sequence[Line]) -> None:
    table = [rows[0].keys() if rows else _COLUMNS, *(map(inert, row.values()) for row in rows)]
    with replacing(path) as file:
        file.write_text(csv_text(table), encoding="utf-8", newline="")


def read_devices(folder: RunFolder) -> list[Line]:
    """The rows of `devices.csv`. A folder of format version 1 may have only its audit log."""
    if not (path := folder.path / "devices.csv").exists():
        audit = folder.read_lines("audit.jsonl")
        attackers = {line["device"] for line in audit if line.get("attacker")}
        return device_rows(
            audit, {}, attackers if any("attacker" in own for own in audit) else None
        )
    import pandas as pd  # slow to import

    with blame(f"cannot read {path}"):
        table = pd.read_csv(path, dtype={"name": str, "why": str}, keep_default_na=False)
    names = table["name"].str.replace(r"^'(?=[=+\-@])", "", regex=True)  # what `inert` added
    return table.assign(name=names).to_dict("records")


def suspicion(rows: Sequence[Line]) -> Line:
    """For `summary.json`: the shares of the attackers and of the others that are suspects."""

    def share(attacks: bool) -> float | None:
        own = [row["finding"] == "suspect" for row in rows if row.get("attacker") is attacks]
        return fmean(own) if own else None

    return {"attackers-suspected": share(True), "honest-suspected": share(False)}
