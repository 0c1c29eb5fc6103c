"""From the `model` setting to a backbone."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from floa_app.data.cache import fingerprint
from floa_app.data.schema import Schema
from floa_app.pretrained.backbone import LONGEST_TEXT, Backbone
from floa_app.settings.model import Settings
from floa_app.settings.options import bind, parse_options
from floa_app.support.errors import InputError, blame, require_installed
from floa_app.training.network import seeded

_LIBRARIES = {
    "hf": ("transformers", "hugging_face", "TextBackbone"),
    "timm": ("timm", "timm_images", "ImageBackbone"),
}
_UNRECORDED_LONGEST = 64
"""The tokens that a stored model was trained on, if it does not say."""


def is_pretrained(model: object) -> bool:
    """A user's own `module:factory` of the same name wins."""
    library, colon, name = str(model).partition(":")
    if not colon or library not in _LIBRARIES:
        return False
    with suppress(ImportError):
        return not (name.isidentifier() and hasattr(importlib.import_module(library), name))
    return True


def check_pretrained(settings: Settings) -> None:
    """What can be told without the model or the data."""
    data, spec = settings.data, settings.training
    if not is_pretrained(spec.model) or spec.task:
        if data.text_column or spec.lora_rank or data.objective == "next-word":
            raise InputError("text-column, lora-rank and next-word need a model such as hf:NAME")
        return
    library = str(spec.model).partition(":")[0]
    require_installed(f"model {spec.model}", _LIBRARIES[library][0], "peft")
    if bool(data.text_column) != (library == "hf"):
        raise InputError("an hf: model takes a table's text-column, and a timm: model images")
    if data.objective == "next-word" and not spec.lora_rank:
        raise InputError("next-word training has no head, so it needs a lora-rank above 0")
    if spec.augment and not spec.lora_rank:
        raise InputError("with lora-rank 0 each image passes the backbone once; leave augment out")


def open_backbone(settings: Settings, stored: Schema | None = None) -> Backbone:
    """A new one, which LoRA may change. It must be the one whose `identity()` was `stored`."""
    return _backbone(_opened, settings, stored)


def frozen_backbone(settings: Settings, stored: Schema | None = None) -> Backbone:
    """The same, but shared by the whole process."""
    return _backbone(_shared, settings, stored)


def _backbone(
    opened: Callable[..., Backbone], settings: Settings, stored: Schema | None
) -> Backbone:
    check_pretrained(settings)
    from floa_app.pretrained.hub import locate  # needs the extra

    library, _, name = str(settings.training.model).partition(":")
    with blame(f"model {settings.training.model}"):
        source = locate(
            name,
            stored.get("revision", "") if stored else "",
            owner="timm" if library == "timm" else "",
        )
        state = "" if source.revision else fingerprint([source.folder])
        offered = {"source": source, "next_word": settings.data.objective == "next-word"}
        if library == "hf":
            offered["longest"] = (
                stored.get("longest", _UNRECORDED_LONGEST) if stored else LONGEST_TEXT
            )
        backbone = opened(library, state, settings.training.model_options, **offered)
        if stored:
            backbone.require_identity(stored)
    return backbone


def _opened(library: str, _state: str, options: str, **offered: object) -> Backbone:
    """`_state` is for the cache, which must not outlive a change to the folder."""
    _, module, kind = _LIBRARIES[library]
    with seeded(0):  # an unused layer that the file lacks is drawn, and counts in the digest
        factory = getattr(importlib.import_module(f"{__package__}.{module}"), kind)
        backbone: Backbone = factory(**bind(factory, parse_options(options), offered))
    backbone.module.eval().requires_grad_(False)
    return backbone


_shared = lru_cache(maxsize=1)(_opened)
