"""`status.json`, in which a party that runs says what it is doing."""

import json
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from floa_app.support.files import write_json

FORMAT_VERSION = 1


class Live:
    def __init__(self, folder: Path) -> None:
        self._path, self._lock, self._written = folder / "status.json", threading.Lock(), 0.0
        self.facts: dict[str, Any] = {}
        with suppress(OSError, ValueError):  # not there yet, or cut off by a power cut
            self.facts = dict(json.loads(self._path.read_text(encoding="utf-8")))

    def update(self, facts: Mapping[str, Any], at_most_every: float = 0) -> None:
        with self._lock:
            self.facts |= {**facts, "format-version": FORMAT_VERSION, "time": time.time()}
            if not at_most_every or time.monotonic() - self._written >= at_most_every:
                self._written = time.monotonic()
                with suppress(OSError):  # a full disk must not stop the party from saying so
                    write_json(self._path, self.facts)
