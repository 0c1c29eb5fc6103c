"""Objects that were handed over in Python. Settings hold only text, so each goes by a name."""

import hashlib
import pickletools
import secrets
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from floa_app.support.errors import InputError

PREFIX = "python:"


@dataclass
class Given:
    value: Any
    """A factory, or a `Dataset`."""
    _facts: tuple[str, set[str]] | None = None

    def digest(self) -> str:
        """Changes with the object's code and with what that refers to, as it was at first."""
        return self._pickled()[0]

    def modules(self) -> set[str]:
        """The top-level modules that it refers to. The digest has only their names."""
        return self._pickled()[1]

    def _pickled(self) -> tuple[str, set[str]]:
        if self._facts is None:
            import cloudpickle  # which a node's small install lacks

            try:
                content = cloudpickle.dumps(self.value)
            except Exception:  # what cannot be pickled, in whatever way, is never the same
                self._facts = secrets.token_hex(), set()
            else:
                texts = {own for _, own, _ in pickletools.genops(content) if isinstance(own, str)}
                modules = {name.partition(".")[0] for name in texts & sys.modules.keys()}
                self._facts = hashlib.sha256(content).hexdigest(), modules - {"__main__"}
        return self._facts


objects: ContextVar[Mapping[str, Given]] = ContextVar("objects", default=MappingProxyType({}))
"""Those of the call from Python that is under way."""


def is_given(name: str) -> bool:
    return name in objects.get()


def gone(kind: str, name: str) -> InputError:
    way_on = f"open the folder with floa_app.load(folder, {kind}=...)"
    return InputError(
        f"the {kind} {name} was an object in Python, which a folder does not keep; "
        + (way_on if kind in ("model", "task") else "hand it to floa_app.run again")
    )
