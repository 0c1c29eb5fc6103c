"""Code or data that was handed over in Python, as the value of a setting."""

import hashlib
import pickletools
import secrets
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

PREFIX = "python:"


class Given:
    """An object, with what a file of settings says in its place.

    Attributes:
        value: A factory, a `Dataset`, a DataFrame, arrays by name, or each site's `Given` by name.
        title: What messages call it.
        copy: A file or folder with the same data, if the run keeps one.
    """

    def __init__(self, value: Any, title: str, copy: Path | None = None) -> None:
        self.value, self.title, self.copy = value, title, copy

    def __str__(self) -> str:
        return self.title

    @property
    def flat(self) -> str:
        """As `settings.toml` has it."""
        return str(self.copy or PREFIX + self.title.removeprefix(PREFIX))

    @cached_property
    def identity(self) -> tuple[str, set[str]]:
        """A hash of the object as it was at first, and the top-level modules that it refers to."""
        import cloudpickle  # which a node's small install lacks

        try:
            content = cloudpickle.dumps(self.value)
        except Exception:  # what cannot be pickled, in whatever way, is never the same
            return secrets.token_hex(), set()
        texts = {own for _, own, _ in pickletools.genops(content) if isinstance(own, str)}
        modules = {name.partition(".")[0] for name in texts & sys.modules.keys()}
        return hashlib.sha256(content).hexdigest(), modules - {"__main__"}


Source = Path | Given
"""A file, a folder, or data in memory."""
