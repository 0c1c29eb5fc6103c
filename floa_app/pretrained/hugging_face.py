"""Text models, through transformers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations import hub_kernels
from transformers.utils import logging

from floa_app.data.texts import TEXT_BYTES, texts_of
from floa_app.pretrained.backbone import Backbone, require_room
from floa_app.pretrained.embedding import Embedding
from floa_app.pretrained.hub import CONFIG, Source
from floa_app.support.errors import InputError

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_NO_TOKEN = -1
_TEXTS_AT_ONCE = 4096
_TOKENS_PER_PASS = {"cpu": 40, "cuda": 4096}
"""Roughly what one more pass through the model costs."""


@contextmanager
def _quiet() -> Iterator[None]:
    """Only for a while, since the process may be a user's notebook."""
    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


@contextmanager
def _without_kernels() -> Iterator[None]:
    """On CUDA a few architectures fetch a kernel as they are built, whatever `use_kernels` says."""
    refusal = InputError("it asks for a kernel from the hub, and no code is fetched")
    with patch.object(hub_kernels, "get_kernel", side_effect=refusal, create=True):
        yield


def _checked_config(folder: Path, next_word: bool) -> Any:
    config = AutoConfig.from_pretrained(folder, **_LOCAL)
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise InputError("it must be a text encoder or a language model; for images use timm:")
    if next_word and not any(map(_predicts_words, config.architectures or ())):
        raise InputError("objective=next-word needs a causal language model, such as GPT-2")
    if getattr(config, "quantization_config", None):
        raise InputError("it is quantised, which can fetch code; choose its unquantised form")
    if ".safetensors" not in getattr(config, "transformers_weights", ".safetensors"):
        raise InputError("its config names weights that are no safetensors file")
    # Either may name a kernel on the hub.
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    config._experts_implementation = None
    return config


class TextBackbone(Backbone):
    takes = "text"

    @_quiet()
    @_without_kernels()
    def __init__(
        self,
        source: Source,
        next_word: bool,
        longest: int,
        embedding: Embedding,
        max_tokens: int = 0,
    ) -> None:
        """Without `max_tokens`, a text may have `longest` tokens, if the model takes so many."""
        config = _checked_config(source.folder, next_word)
        most = getattr(config, "max_position_embeddings", 1 << 20)
        if not 2 <= (max_tokens := max_tokens or min(longest, most)) <= most:
            raise InputError(f"max-tokens must be from 2 to {most}")
        kind = AutoModelForCausalLM if next_word else AutoModel
        with torch.device("meta"):
            require_room(kind.from_config(deepcopy(config), trust_remote_code=False))
        self._tokenizer = AutoTokenizer.from_pretrained(source.folder, **_LOCAL)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_tokens):  # made from nothing
            raise InputError("its tokenizer's files are missing")
        self._most, self._longest, self.embedding = max_tokens, longest, embedding
        self._skipped = self._skipped_tokens()
        self._dense = _dense_weights(source, embedding, config)
        source.fetch_weights()
        loaded: Any = kind.from_pretrained(
            source.folder,
            config=config,
            use_safetensors=True,
            use_kernels=False,
            dtype=torch.float32,
            output_loading_info=True,
            **_LOCAL,
        )
        self.module, loading = loaded
        self.missing = sorted(own for own in loading["missing_keys"] if not _is_unused(own))
        vocabulary = self._tokenizer.vocab_files_names.values()
        dense = (layer.file for layer in embedding.dense_layers)
        self.files = source.digests([CONFIG, *_TOKENIZER_FILES, *vocabulary, *dense])
        self.source = source
        # So that the first word is predicted too, and a text of one word has a loss.
        self._start = self._tokenizer.bos_token_id if next_word else None

    def identity(self) -> dict[str, Any]:
        own = {"longest": self._longest, "embedding": self.embedding.as_json()}
        return super().identity() | own

    def write_embedding(self, folder: Path) -> None:
        counts = {"max-tokens": self._most, "skipped-tokens": self._skipped}
        steps = json.dumps(self.embedding.as_json() | counts, indent=2)
        (folder / "embedding.json").write_text(steps)
        if self._dense:
            safetensors.torch.save_file(self._dense, folder / "dense.safetensors")

    def prepare(self, raw: Tensor) -> Tensor:
        rows = (torch.tensor(ids[: self._most]) for ids in self._tokens(raw, self._most))
        return torch.stack([pad(ids, (0, self._most - len(ids)), value=_NO_TOKEN) for ids in rows])

    def warnings(self, raw: Tensor) -> Sequence[str]:
        lengths = torch.tensor([len(ids) for ids in self._tokens(raw, self._most + 1)])
        cut = int(((lengths > self._most) | (raw[:, -1] != 0)).sum())
        limit = f"their first {self._most} tokens, or {TEXT_BYTES:,} bytes"
        return [f"{cut:,} texts are cut to {limit}."] if cut else []

    def features(self, prepared: Tensor) -> Tensor:
        prepared = prepared[:, : int(_lengths(prepared).max())]
        ids, mask = prepared.clamp(min=0), prepared != _NO_TOKEN
        states = self.module(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        # A short text can merge with the end of the prefix, so its last token always counts.
        first = (_lengths(prepared) - 1).clamp(max=self._skipped)
        counted = mask & (torch.arange(mask.shape[1], device=mask.device) >= first[:, None])
        return self.embedding.vectors(states, counted, self._dense)

    def surprises(self, prepared: Tensor) -> Tensor:
        """For each text, the sum of its tokens' losses and their number."""
        words = prepared[:, 1 : max(2, int(_lengths(prepared).max()))]
        before = prepared[:, : words.shape[1]]
        mask = (before != _NO_TOKEN).long()
        said = self.module(input_ids=before.clamp(min=0), attention_mask=mask, use_cache=False)
        losses = cross_entropy(
            said.logits.flatten(0, 1), words.flatten(), ignore_index=_NO_TOKEN, reduction="none"
        )
        sums = losses.view(words.shape).sum(dim=1)
        return torch.stack([sums, _lengths(words).to(sums)], dim=1)

    def _alike(self, inputs: Tensor) -> list[Tensor]:
        """By length: in a random batch, over half of the work would be on padding."""
        lengths, order = _lengths(inputs).cpu().sort(stable=True)
        return list(order.split(_runs(lengths, _TOKENS_PER_PASS[inputs.device.type])))

    def _tokens(self, raw: Tensor, most: int) -> list[list[int]]:
        found = []
        for piece in raw.split(_TEXTS_AT_ONCE):
            texts = [self.embedding.written(text) for text in texts_of(piece)]
            found += self._tokenizer(texts, truncation=True, max_length=most).input_ids
        start = [] if self._start is None else [self._start]
        return [ids if ids[:1] == start else start + ids for ids in found]

    def _skipped_tokens(self) -> int:
        """How many tokens at the start of every text the pooling leaves out."""
        if not self.embedding.prefix:
            return 0
        ids = self._tokenizer(self.embedding.written("")).input_ids
        if len(ids) >= self._most:
            raise InputError(
                f"the prefix {self.embedding.prefix!r} takes {len(ids)} of {self._most} tokens, "
                "which leaves none for the text; raise max-tokens"
            )
        if self.embedding.pools_prefix:
            return 0
        return len(ids) - 1 if ids[-1] in self._tokenizer.all_special_ids else len(ids)


def _dense_weights(source: Source, embedding: Embedding, config: Any) -> dict[str, Tensor]:
    """Of the layers after the pooling. They are no part of the module, so LoRA leaves them."""
    weights: dict[str, Tensor] = {}
    width = 0
    for layer in embedding.dense_layers:
        width = width or config.hidden_size * len(embedding.pooling)
        found = safetensors.torch.load_file(source.fetch(layer.file))
        weight = found.get("linear.weight", torch.empty(0))
        bias = found.get("linear.bias", torch.zeros(len(weight)))
        if weight.shape != (*bias.shape, width):
            raise InputError(f"{layer.file} has no dense layer for vectors of {width} numbers")
        weights |= {f"{layer.folder}.weight": weight.float(), f"{layer.folder}.bias": bias.float()}
        width = len(weight)
    return weights


def _is_unused(weight: str) -> bool:
    """The features come from the tokens' states, and a masked language model has no pooler."""
    return weight.startswith("pooler.")


def _predicts_words(architecture: str) -> bool:
    return architecture.endswith(("ForCausalLM", "LMHeadModel"))


def _lengths(prepared: Tensor) -> Tensor:
    return (prepared != _NO_TOKEN).sum(dim=1)


def _runs(lengths: Tensor, worth: int) -> list[int]:
    """The sizes of runs of the sorted `lengths`. Each cut saves over `worth` tokens of padding."""
    saved = torch.arange(1, len(lengths) + 1) * (lengths[-1] - lengths)
    if saved.max() <= worth:
        return [len(lengths)]
    cut = int(saved.argmax()) + 1
    return _runs(lengths[:cut], worth) + _runs(lengths[cut:], worth)
