"""The settings of a run that goes on."""

from floa_app.errors import InputError
from floa_app.runs.folder import RunFolder
from floa_app.settings.model import Settings, Trait, keys_of, validate


def resumed_settings(settings: Settings, folder: RunFolder) -> Settings:
    """The run's saved settings, with those that were given again checked against them."""
    saved = folder.settings().as_config()
    given = settings.given()
    given.pop("table-version", None)  # `flwr run` gives the default
    if saved["detector"]:
        given["detector"] = saved["detector"] = str(folder.path / "detector.safetensors")
    for key, value in given.items():
        if value != saved[key] and key not in keys_of(Trait.MAY_CHANGE):
            raise InputError(f"cannot resume with {key} = {value!r}: the run has {saved[key]!r}")
    return validate(saved | given)
