"""Explain a user's own `strategies` or `attacks`, which are also this package's top-level names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from floa_app.support.errors import InputError

_NAMES = ("strategies", "attacks")
_HOME = Path(__file__).resolve().parents[2]


def require_unshadowed() -> None:
    """Refuse to go on if Python would import the user's module in place of one of ours."""
    for name in _NAMES:
        origin = getattr(find_spec(name), "origin", None)
        if origin and not Path(origin).resolve().is_relative_to(_HOME / name):
            raise _clash(name, Path(origin))


@contextmanager
def clash_explained(module: str) -> Iterator[None]:
    """Around the import of a user's `module`, which may fail for getting ours in their place."""
    try:
        yield
    except (ImportError, AttributeError, InputError) as error:
        named = (
            module,
            getattr(error, "name", ""),
            getattr(getattr(error, "obj", 0), "__name__", ""),
        )
        for name in {str(own).partition(".")[0] for own in named}.intersection(_NAMES):
            for folder in {Path(own).resolve() for own in sys.path} - {_HOME}:
                for path in filter(Path.exists, (folder / f"{name}.py", folder / name)):
                    raise _clash(name, path) from None
        raise


def _clash(name: str, path: Path) -> InputError:
    return InputError(
        f"your {path} clashes with FL-OA's own package `{name}`, and Python can import only one "
        f"of that name. Rename yours, for example to my_{name}"
    )
