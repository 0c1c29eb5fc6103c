"""From a name, or a user's `module:name`, to the object."""

import importlib
import importlib.util
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from floa_app.assembly.functions import as_factory, is_plain
from floa_app.pretrained.opening import is_pretrained
from floa_app.settings.given import PREFIX, Given
from floa_app.settings.lists import items_of
from floa_app.settings.model import Settings
from floa_app.settings.options import bind, parse_options
from floa_app.support.clashes import clash_explained
from floa_app.support.errors import InputError, blame, unknown

Factory = Callable[..., Any]


def find(kind: str, name: str | Given, table: Mapping[str, Factory]) -> Factory:
    """What makes the rule, model or other `kind` of thing that a setting names or holds."""
    if isinstance(name, Given):
        return name.value
    require_kept(kind, name)
    if ":" not in name:
        if name not in table:
            raise unknown(kind, name, table)
        return table[name]
    module_name, _, attribute = name.partition(":")
    with blame(f"cannot import the {kind} {name}"), clash_explained(module_name):
        module = importlib.import_module(module_name.removesuffix(".py"))
        if not hasattr(module, attribute):
            raise unknown("name", attribute, [n for n in vars(module) if not n.startswith("_")])
        found = getattr(module, attribute)
        return as_factory(kind, found) if is_plain(kind, found, by_name=True) else found


def require_kept(kind: str, name: str) -> None:
    """Refuse the name that a stored run has for an object from Python."""
    if name.startswith(PREFIX) and not importlib.util.find_spec(PREFIX[:-1]):
        way_on = f"open the folder with floa_app.load(folder, {kind}=...)"
        raise InputError(
            f"the {kind} {name} was an object in Python, which a folder does not keep; "
            + (way_on if kind in ("model", "task") else "hand it to floa_app.run again")
        )


def create(
    kind: str, name: object, factory: Factory, options: str, expected: type, **offered: Any
) -> Any:
    """Call the factory with its options, and with those of `offered` that it names."""
    with blame(f"{kind} {name}"):
        made = factory(**bind(factory, parse_options(options), offered))
        if not isinstance(made, expected):
            raise InputError(f"it gives a {type(made).__name__}, which is no {expected.__name__}")
    return made


def included_paths(include: str) -> list[Path]:
    paths = [Path(part).expanduser().absolute() for part in items_of(include)]
    for path in paths:
        if not path.exists():
            raise InputError(f"include: {path} does not exist")
    return paths


def import_root(path: Path) -> Path:
    """The folder from which a file or a package is imported; a plain folder is its own."""
    return path.parent if path.is_file() or (path / "__init__.py").exists() else path


def make_importable(folders: Iterable[Path]) -> None:
    sys.path[:0] = [str(folder) for folder in folders if str(folder) not in sys.path]
    importlib.invalidate_caches()


def make_own_code_importable(include: str) -> None:
    make_importable([*map(import_root, included_paths(include)), Path.cwd()])


def own_modules(settings: Settings) -> list[str]:
    """The top-level modules that the settings name."""
    training, threat = settings.training, settings.threat
    names = [training.task, training.trainer, threat.attack, threat.fault]
    names += [
        *settings.defence.steps_and_rule,
        "" if is_pretrained(training.model) else training.model,
    ]
    return [
        re.split("[.:]", own)[0].strip() for own in names if isinstance(own, str) and ":" in own
    ]


def copy_included(settings: Settings, target: Path) -> bool:
    """Copy what `include` names, and the working directory's modules that the settings name."""
    modules = own_modules(settings)
    nearby = [Path(module + suffix).absolute() for module in modules for suffix in (".py", "")]
    sources = included_paths(settings.run.include) + [
        p for p in nearby if p.is_file() or (p / "__init__.py").exists()
    ]
    for source in sources:
        for file in [source] if source.is_file() else sorted(source.rglob("*.py")):
            relative = file.relative_to(import_root(source))
            if not any(part.startswith(".") for part in relative.parts) and not file.is_relative_to(
                target
            ):
                (target / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target / relative)
    return bool(sources)
