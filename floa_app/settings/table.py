"""The settings as a table. `python -m floa_app.settings.table` prints that of the docs."""

from floa_app.settings.fields import Trait
from floa_app.settings.model import FIELDS, Settings, keys_of

_SHOWN = {"agreed": Trait.AGREED, "may change": Trait.MAY_CHANGE}


def literal(value: object) -> str:
    """A default as a user would type it."""
    return str(value).lower() if isinstance(value, bool) else str(value) or '""'


def settings_rows() -> list[tuple[str, str, str]]:
    defaults = Settings().as_config()
    return [(key, literal(defaults[key]), own.description or "") for key, own in FIELDS.items()]


def as_markdown() -> str:
    lines = ["| setting | default | meaning | note |", "|---|---|---|---|"]
    for key, default, meaning in settings_rows():
        notes = ", ".join(word for word, trait in _SHOWN.items() if key in keys_of(trait))
        lines.append(f"| `{key}` | `{default}` | {meaning} | {notes} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(as_markdown())
