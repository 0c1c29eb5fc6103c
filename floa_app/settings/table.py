"""The settings as a table. `python -m floa_app.settings.table` prints that of the docs."""

from floa_app.settings.fields import Spec, Trait
from floa_app.settings.model import FIELDS, Settings, keys_of
from floa_app.settings.specs import DataSpec, DefenceSpec, RunSpec, ThreatSpec, TrainingSpec

_SHOWN = {"agreed": Trait.AGREED, "may change": Trait.MAY_CHANGE}


def _of(spec: type[Spec], first: str = "", last: str = "") -> list[str]:
    """The spec's settings, or those from `first` to `last`."""
    keys = [str(own.alias) for own in spec.model_fields.values()]
    return keys[keys.index(first) : keys.index(last) + 1] if first else keys


_PURPOSES = {
    "The ten that most people need": [
        *("dataset", "label", "site-column", "sites", "strategy", "attack"),
        *("num-server-rounds", "model", "private", "output-dir"),
    ],
    "Dealing examples to simulated devices": [
        *("num-devices", "fraction-train", "seed"),
        *_of(DataSpec, "partition", "root-size"),
    ],
    "Reading your data": _of(DataSpec),
    "The model": _of(TrainingSpec, "task", "root-start"),
    "The finished model": [
        *_of(TrainingSpec, "keep-best", "adapt"),
        *_of(DefenceSpec, "cleanse", "cleanse-steps"),
    ],
    "Training": _of(TrainingSpec),
    "Privacy": _of(DefenceSpec, "private", "privacy-clip"),
    "Judging updates": _of(DefenceSpec),
    "Simulated attacks and faults": _of(ThreatSpec),
    "Running and resuming": _of(RunSpec),
}


def literal(value: object) -> str:
    """A default as a user would type it."""
    return str(value).lower() if isinstance(value, bool) else str(value) or '""'


def settings_rows() -> list[tuple[str, str, str]]:
    defaults = Settings().as_config()
    return [(key, literal(defaults[key]), own.description or "") for key, own in FIELDS.items()]


def as_markdown() -> str:
    """A table for each purpose. A setting stands in the first that has it."""
    rows, lines = {key: rest for key, *rest in settings_rows()}, []
    for title, keys in _PURPOSES.items():
        lines += [f"### {title}", "", "| setting | default | meaning | note |", "|---|---|---|---|"]
        for key in filter(rows.__contains__, keys):
            default, meaning = rows.pop(key)
            notes = ", ".join(word for word, trait in _SHOWN.items() if key in keys_of(trait))
            lines.append(f"| `{key}` | `{default}` | {meaning} | {notes} |")
        lines.append("")
    return "\n".join(lines).rstrip()


if __name__ == "__main__":
    print(as_markdown())
