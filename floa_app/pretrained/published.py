"""The prefix, pooling and layers that a sentence model was published with.

They are read from the files of sentence-transformers. No class that a file names is imported.
"""

import json
import re
from typing import Any, get_args

from floa_app.pretrained.embedding import (
    Activation,
    Dense,
    Embedding,
    EmbeddingOptions,
    Normalize,
    Pooling,
)
from floa_app.pretrained.hub import CARD, Source
from floa_app.support.errors import InputError, blame, describe

_POOLINGS: dict[str, tuple[str, Pooling]] = {
    "cls": ("pooling_mode_cls_token", "cls"),
    "max": ("pooling_mode_max_tokens", "max"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "mean-sqrt"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "weighted-mean"),
    "lasttoken": ("pooling_mode_lasttoken", "last"),
}
"""Each `pooling_mode`, with its flag in older files and our name. Flags count in this order."""

_PREFIXES_OF_CARDS = {
    r"(?<![a-z0-9])e5-(small|base|large)(?!-instruct)": "query: ",
    r"nomic-embed-text": "classification: ",
}
"""By a model's name, the prefix for classification that only its model card gives."""
_IN_THE_CARD_OF_E5 = b'should start with "query: "'
_KINDS = (["Transformer"], ["Pooling"], ["Dense", "Normalize", "Dropout"])
"""The modules that may come first, second, and after that."""
_VECTOR = "sentence_embedding"


def published_embedding(source: Source, chosen: EmbeddingOptions) -> Embedding:
    """The model's own, but for what the user has `chosen`.

    The layers were trained on the published pooling, so another one comes without them.
    """
    return Embedding(
        prefix=_prefix(source) if chosen.prefix is None else chosen.prefix,
        lower_case=bool(_read(source, "sentence_bert_config.json").get("do_lower_case")),
        **({"pooling": (chosen.pooling,)} if chosen.pooling else _pooling_and_layers(source)),
    )


def _prefix(source: Source) -> str:
    config = _read(source, "config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    for key in ("classification", "Classification", config.get("default_prompt_name")):
        if prompts.get(key):
            return str(prompts[key])
    # A query's prompt alone is for searching. With one for documents too, no text went without.
    if prompts.get("query") and (prompts.get("document") or prompts.get("passage")):
        return str(prompts["query"])
    return _prefix_of_card(source)


def _prefix_of_card(source: Source) -> str:
    """By the name, or by the card itself, which a renamed copy of E5 keeps."""
    name = source.name.rpartition("/")[2] if source.revision else source.folder.name
    for pattern, prefix in _PREFIXES_OF_CARDS.items():
        if re.search(pattern, name.lower()):
            return prefix
    card = source.folder / CARD
    return "query: " if card.is_file() and _IN_THE_CARD_OF_E5 in card.read_bytes() else ""


def _pooling_and_layers(source: Source) -> dict[str, Any]:
    """Nothing for a model that gives no vector for a text, such as a plain encoder."""
    try:
        modules = [
            (own["type"], own["type"].rpartition(".")[2], own["path"])
            for own in _read(source, "modules.json")
        ]
        if all(kind != "Pooling" for _, kind, _ in modules):
            return {}
        for place, (name, kind, _) in enumerate(modules):
            if not name.startswith("sentence_transformers.") or kind not in _KINDS[min(place, 2)]:
                raise InputError(f"its module {name} is not supported")
        layers = [
            _dense(source, folder) if kind == "Dense" else Normalize()
            for _, kind, folder in modules[2:]
            if kind != "Dropout"
        ]
        return _pooling(_config_in(source, modules[1][2])) | {"layers": layers}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"its modules.json cannot be followed: {describe(error)}. "
            "To use the transformer alone, choose a pooling: model-options=pooling=mean"
        ) from error


def _pooling(config: dict[str, Any]) -> dict[str, Any]:
    flagged = [mode for mode, (flag, _) in _POOLINGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if strangers := [mode for mode in modes if mode not in _POOLINGS]:
        raise InputError(f"the pooling {strangers[0]!r} is not supported")
    return {
        "pooling": [_POOLINGS[mode][1] for mode in modes],
        "pools_prefix": config.get("include_prompt", True),
    }


def _dense(source: Source, folder: str) -> Dense:
    config = _config_in(source, folder)
    name = config.get("activation_function", "torch.nn.Tanh")
    activation = name.rpartition(".")[2]
    if not name.startswith("torch.nn.") or activation not in get_args(Activation):
        raise InputError(f"the activation {name} of {folder} is not supported")
    ends = {config.get(key) or _VECTOR for key in ("module_input_name", "module_output_name")}
    if config.get("use_residual") or ends != {_VECTOR}:
        raise InputError(f"{folder} is no plain dense layer on the pooled vector")
    return Dense(folder=folder, activation=activation)


def _config_in(source: Source, folder: str) -> Any:
    source.fetch(name := f"{folder}/config.json")
    return _read(source, name)


def _read(source: Source, name: str) -> Any:
    """A JSON file's content, which is empty if the model has no such file."""
    with blame(name):
        path = source.folder / name
        return json.loads(path.read_bytes()) if path.exists() else {}
