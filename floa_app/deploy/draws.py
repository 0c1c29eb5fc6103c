"""The secret behind a server's or an auditor's draws. Every party knows the `seed` setting."""

import json
from pathlib import Path

from filelock import FileLock

from floa_app.support.errors import blame
from floa_app.support.files import read_json, replacing
from strategies.seeding import secret_seed

FORMAT_VERSION = 1


def secret_seed_of(folder: Path, experiment_id: str) -> int:
    """A party makes its secret on first use, so whoever wrote its folder never saw it."""
    path = folder / "draws.key"
    with FileLock(folder / ".draws.lock"):
        if not path.exists():
            with replacing(path, durable=True) as file:
                file.touch(0o600)
                content = {"format-version": FORMAT_VERSION, "secret": f"{secret_seed():064x}"}
                file.write_text(json.dumps(content), encoding="utf-8")
    with blame(f"{path} is of no use; delete it, and a new one is made"):
        return int(read_json(path, FORMAT_VERSION)["secret"] + experiment_id, 16)
