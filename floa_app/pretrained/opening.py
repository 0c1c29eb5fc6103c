"""From the `model` setting to a backbone."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from floa_app.data.cache import fingerprint
from floa_app.data.schema import Schema
from floa_app.pretrained.backbone import Backbone
from floa_app.pretrained.embedding import Embedding, EmbeddingOptions
from floa_app.settings.checking import validate_as
from floa_app.settings.model import Settings
from floa_app.settings.options import bind, parse_options
from floa_app.support.errors import InputError, blame, require_installed, unknown
from floa_app.training.network import seeded

if TYPE_CHECKING:  # the hub's client is an extra
    from floa_app.pretrained.hub import Source

_LIBRARIES = {"hf": "transformers", "timm": "timm"}
_OPTIONS = {"hf": {"max-tokens", "pooling", "prefix"}, "timm": {"side"}}
_LONGEST = 512
"""The tokens of a text, where `max-tokens` is not set."""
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
    require_installed(f"model {spec.model}", _LIBRARIES[library], "peft")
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
        options = parse_options(settings.training.model_options)
        if strangers := sorted(options.keys() - _OPTIONS[library]):
            raise unknown("option", strangers[0], _OPTIONS[library])
        source = locate(
            name,
            stored.get("revision", "") if stored else "",
            owner="timm" if library == "timm" else "",
        )
        state = "" if source.revision else fingerprint([source.folder])
        next_word = settings.data.objective == "next-word"
        offered = {"source": source, "next_word": next_word}
        if library == "hf":
            given = {key: options.pop(key) for key in ("pooling", "prefix") if key in options}
            if given and next_word:
                raise InputError("objective=next-word takes neither a pooling nor a prefix")
            offered["embedding"] = Embedding() if next_word else _embedding(source, given, stored)
            offered["longest"] = (
                _LONGEST if stored is None else stored.get("longest", _UNRECORDED_LONGEST)
            )
        backbone = opened(library, state, tuple(options.items()), **offered)
        if stored:
            backbone.require_identity(stored)
    return backbone


def _embedding(source: "Source", given: dict[Any, str], stored: Schema | None) -> Embedding:
    """A stored model keeps its own, whatever the files say today: its head was trained on it."""
    from floa_app.pretrained.published import published_embedding

    chosen = validate_as(EmbeddingOptions, given, "option")
    if stored is None:
        return published_embedding(source, chosen)
    embedding = Embedding.model_validate(stored.get("embedding", {}))
    chosen.require_same_as(embedding)
    return embedding


def _opened(
    library: str, _state: str, options: tuple[tuple[str, str], ...], **offered: object
) -> Backbone:
    """`_state` is for the cache, which must not outlive a change to the folder."""
    with seeded(0):  # an unused layer that the file lacks is drawn, and counts in the digest
        factory = _factory(library)
        backbone = factory(**bind(factory, dict(options), offered))
    backbone.module.eval().requires_grad_(False)
    return backbone


def _factory(library: str) -> Callable[..., Backbone]:
    """Each library is slow to import, so only the one in use is."""
    if library == "hf":
        from floa_app.pretrained.hugging_face import TextBackbone

        return TextBackbone
    from floa_app.pretrained.timm_images import ImageBackbone

    return ImageBackbone


_shared = lru_cache(maxsize=1)(_opened)
