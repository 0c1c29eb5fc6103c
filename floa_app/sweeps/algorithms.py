"""A hash of this package's code for the rule, the trainer and the attack that a cell names.

A cell's key covers its settings and the user's own files. By this hash a sweep also knows the
results of an algorithm that has changed since, in an upgrade or in an edited clone.
"""

import ast
import hashlib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from attacks import ATTACKS
from floa_app.assembly.plugins import find
from floa_app.cleansing.cleanser import Cleanser
from floa_app.models import MODELS
from floa_app.parties.root_backend import LearnerBackend
from floa_app.pretrained.inputs import adapted
from floa_app.pretrained.modules import module_for
from floa_app.pretrained.opening import is_pretrained
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError
from floa_app.training.trainers import TRAINERS
from strategies.private.protocol import Private
from strategies.rules import RULES, STEPS
from strategies.server_optimizers import OPTIMIZERS

NAMING_AN_ALGORITHM = (
    *("strategy", "trainer", "attack", "fault", "server-optimizer", "model", "task"),
    *("cleanse", "private", "include"),
)
"""The settings on which the hash depends."""

# Imports are followed into these. That leaves out the tables, which import every rule or attack.
_MATHEMATICS = (
    "attacks.",
    "floa_app.cleansing.",
    "floa_app.models",
    "floa_app.parties.root_backend",
    "floa_app.pretrained.",
    "floa_app.training.trainers.",
    *(
        f"strategies.audit.{name}"
        for name in ("backend", "balanced", "grouping", "root", "subject")
    ),
    "strategies.private.",
    "strategies.rules.",
    "strategies.server_optimizers",
)


def algorithm_hash(settings: Settings, own_files: Iterable[Path]) -> str:
    """Changes with that code, but not with its comments, docstrings or layout.

    `own_files` are the user's, which count here by what they import from this package.
    """
    parts = [own for part in _parts(settings) for own in getattr(part, "__mro__", [part])]
    waiting = [getattr(part, "__module__", None) or "" for part in parts]
    waiting += [name for file in own_files for name in _imported(ast.parse(file.read_bytes()))]
    found: dict[str, str] = {}
    while waiting:
        if (name := waiting.pop()).startswith(_MATHEMATICS) and name not in found:
            found[name], imported = _read(name)
            waiting += imported
    return hashlib.sha256("".join(sorted(found.values())).encode()).hexdigest()[:16]


def _parts(settings: Settings) -> Iterator[object]:
    """The classes and functions that the settings name. A bad name is reported elsewhere."""
    *steps, rule_name = settings.defence.steps_and_rule
    with suppress(InputError):
        yield (rule := find("strategy", rule_name, RULES))
        yield from (find("step", step, STEPS) for step in steps)
        yield find(
            "trainer", settings.training.trainer or getattr(rule, "trainer", "sgd"), TRAINERS
        )
        yield from (
            find("attack", name, ATTACKS)
            for name in (settings.threat.attack, settings.threat.fault)
        )
        yield OPTIMIZERS[settings.training.server_optimizer]
        used = {
            LearnerBackend: getattr(rule, "needs_root", False),
            Cleanser: settings.defence.cleanse,
            adapted: is_pretrained(settings.training.model),
            module_for: is_pretrained(settings.training.model),
            Private: settings.defence.private,
            MODELS.get(str(settings.training.model)): settings.training.model in MODELS
            and not settings.training.task,
        }
        yield from filter(used.get, used)


@cache
def _read(module: str) -> tuple[str, list[str]]:
    """A module's hash, and what it imports. Nothing for a name inside a module."""
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError:
        spec = None
    if spec is None or spec.origin is None:
        return "", []
    tree = _WithoutDocstrings().visit(ast.parse(Path(spec.origin).read_bytes()))
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), list(_imported(tree))


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
