"""A cell's key, which changes with its settings and with the user's own code and files."""

import ast
import hashlib
import importlib.util
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from floa_app.assembly.plugins import (
    import_root,
    included_paths,
    make_own_code_importable,
    own_modules,
)
from floa_app.data.choosing import chooses_recipe
from floa_app.data.folders import walk
from floa_app.data.site_files import kind_of
from floa_app.pretrained.opening import is_pretrained
from floa_app.settings.fields import Trait
from floa_app.settings.given import Given
from floa_app.settings.model import CHOSEN_FROM_THE_DATA, Settings, keys_of
from floa_app.support.errors import blame
from floa_app.sweeps.algorithms import NAMING_AN_ALGORITHM, algorithm_hash

_OURS = {"floa_app", "strategies", "attacks"}
NO_PART_OF_A_RESULT = keys_of(Trait.NO_PART_OF_A_RESULT)


@dataclass
class Keys:
    """Reads each file once."""

    _digests: dict[Path, str] = field(default_factory=dict)
    _code: dict[tuple[str, ...], list[Path]] = field(default_factory=dict)
    _algorithms: dict[tuple[object, ...], str] = field(default_factory=dict)

    def of(self, settings: Settings, study: str) -> str:
        # Leaving out defaults keeps a key the same when a later release adds a setting.
        unusual = settings.unusual().items()
        chosen = {k.replace("-", "_"): own for k, own in unusual if k not in NO_PART_OF_A_RESULT}
        chosen |= dict.fromkeys(_left_open(settings), "")
        files = [self._digest(own, settings) for own in (*self.code(settings), *_inputs(settings))]
        files += [own.identity[0] for own in _objects(settings)]
        text = json.dumps([study, chosen, files], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def algorithm(self, settings: Settings) -> str:
        """The hash of this package's part in the cell's algorithm."""
        wanted = tuple(settings.as_config(NAMING_AN_ALGORITHM).values())
        if wanted not in self._algorithms:
            self._algorithms[wanted] = algorithm_hash(settings, self.code(settings))
        return self._algorithms[wanted]

    def code(self, settings: Settings) -> list[Path]:
        """The modules that the settings name, and those of the user's own that they import."""
        wanted = settings.run.include, *own_modules(settings), *_used_by_objects(settings)
        if wanted not in self._code:
            self._code[wanted] = _code(settings)
        return self._code[wanted]

    def _digest(self, path: Path, settings: Settings) -> str:
        if path not in self._digests:
            self._digests[path] = _digest(path, str(path) == settings.as_config()["sites"])
        return self._digests[path]


def _left_open(settings: Settings) -> list[str]:
    """What the data may still choose. Unset, it means another run than a benchmark's default."""
    spec, given = settings.data, settings.given
    has_model = settings.training.task or (
        "model" in given and settings.training.model != "tabular"
    )
    has_recipe = not chooses_recipe(settings)
    has_split = "validation-fraction" in given and ("root" in given or not spec.has_sites)
    if not settings.has_own_data or (
        has_model and has_recipe and has_split and not spec.validation_fraction
    ):
        return (
            ["privacy-clip"]
            if settings.defence.privacy_epsilon and "privacy-clip" not in given
            else []
        )
    return [key for key in CHOSEN_FROM_THE_DATA if key not in given] + (
        [] if has_recipe else ["recipe"]
    )


def _inputs(settings: Settings) -> list[Path]:
    config = settings.as_config() | ({"dataset": ""} if settings.data.benchmark else {})
    keys = "dataset", "test-dataset", "initial-model", "detector", "sites", "root-dataset"
    paths = [path for key in keys if config[key] and (path := Path(str(config[key]))).exists()]
    if is_pretrained(
        model := str(config["model"])
    ):  # whose files are read whole, if it is a folder
        paths += sorted(filter(Path.is_file, Path(model.partition(":")[2]).glob("*")))
    return [p / "model.safetensors" if (p / "run.json").exists() else p for p in paths]


def _digest(path: Path, of_sites: bool = False) -> str:
    """Images are known by their names and sizes, since reading all is slow."""
    if path.is_dir():
        listing = [
            (str(f.relative_to(path)), _digest(f) if of_sites and kind_of(f) else f.stat().st_size)
            for f in map(Path, walk(path))
        ]
        return hashlib.sha256(repr(sorted(listing)).encode()).hexdigest()
    with blame(f"cannot read {path}"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _code(settings: Settings) -> list[Path]:
    make_own_code_importable(settings.run.include)
    folders = [*map(import_root, included_paths(settings.run.include)), Path.cwd()]
    named = set(own_modules(settings)) - _OURS
    found: dict[str, list[Path]] = {}
    waiting = [*sorted(named), *_used_by_objects(settings)]
    while waiting:
        if (name := waiting.pop()) not in found and name not in _OURS:
            place = _place(name)
            own = place is not None and (name in named or place.parent in folders)
            found[name] = _sources(place) if place and own else []
            waiting += [imported for file in found[name] for imported in _imports(file)]
    return [file for name in sorted(found) for file in found[name]]


def _objects(settings: Settings) -> list[Given]:
    """Those from Python, but for data that has a copy in a file."""
    return [own for own in settings.values().values() if isinstance(own, Given) and not own.copy]


def _used_by_objects(settings: Settings) -> list[str]:
    return sorted({name for own in _objects(settings) for name in own.identity[1]})


def _place(name: str) -> Path | None:
    """A top-level module's file or folder, found without importing it."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None or not (spec.submodule_search_locations or spec.has_location):
        return None
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))


def _sources(place: Path) -> list[Path]:
    return sorted(place.rglob("*.py")) if place.is_dir() else [place] * (place.suffix == ".py")


def _imports(file: Path) -> Iterator[str]:
    with blame(f"cannot read {file}"):
        tree = ast.parse(file.read_bytes(), file.name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.split(".")[0]
