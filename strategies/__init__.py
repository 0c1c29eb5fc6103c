"""Byzantine-robust strategies for any Flower app.

The names below load on first use, so that `strategies.rules` imports without flwr.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strategies.flower.auditor_app import serve_auditor
    from strategies.flower.private_mod import private_mod
    from strategies.flower.roles import find_auditor
    from strategies.flower.strategy import RobustStrategy
    from strategies.private.keys import make_auditor_key, make_device_key

__all__ = [
    "RobustStrategy",
    "find_auditor",
    "make_auditor_key",
    "make_device_key",
    "private_mod",
    "serve_auditor",
]

_MODULES = {
    "RobustStrategy": "flower.strategy",
    "find_auditor": "flower.roles",
    "make_auditor_key": "private.keys",
    "make_device_key": "private.keys",
    "private_mod": "flower.private_mod",
    "serve_auditor": "flower.auditor_app",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
