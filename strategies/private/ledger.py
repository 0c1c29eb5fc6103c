"""What a party of a private round must never forget, whatever the server says or repeats."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

FORMAT_VERSION = 2
"""Version 1 lacks the table `spent`, which is added when the file is opened."""
FILE = "opened-masks.sqlite"


def first_openings(seeds: Sequence[bytes], path: Path | None) -> list[bool]:
    """Which seeds are new. Two sums with the same masks would give updates away.

    They are on disk before this returns; a simulation keeps none.
    """
    with _opened(path) as ledger:
        note = "INSERT OR IGNORE INTO opened VALUES (?)"
        digests = (hashlib.sha256(seed).digest()[:16] for seed in seeds)
        return [ledger.execute(note, [digest]).rowcount == 1 for digest in digests]


def spent(path: Path | None) -> dict[str, int]:
    """The sums that `spend` has booked, by name, the oldest first."""
    if path is None or not path.exists():
        return {}
    with _opened(path) as ledger:
        return dict(ledger.execute("SELECT name, amount FROM spent ORDER BY rowid"))


def spend(path: Path | None, name: str, amount: int) -> None:
    """Add to the sum of that name, on disk."""
    with _opened(path) as ledger:
        ledger.execute("INSERT OR IGNORE INTO spent VALUES (?, 0)", [name])
        ledger.execute("UPDATE spent SET amount = amount + ? WHERE name = ?", [amount, name])


@contextmanager
def _opened(path: Path | None) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path or ":memory:")) as ledger, ledger:
        if (found := ledger.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {found}; this release reads up to {FORMAT_VERSION}"
            )
        if found < FORMAT_VERSION:
            ledger.executescript(
                "CREATE TABLE IF NOT EXISTS opened (digest BLOB PRIMARY KEY) WITHOUT ROWID;"
                "CREATE TABLE IF NOT EXISTS spent (name TEXT PRIMARY KEY, amount INTEGER);"
                f"PRAGMA user_version = {FORMAT_VERSION}"
            )
        yield ledger
