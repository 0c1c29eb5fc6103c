"""From texts or images to what a pretrained model's trained part takes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from floa_app.data.examples import Data, Examples, TensorExamples
from floa_app.data.schema import Schema
from floa_app.data.texts import as_bytes, texts_of
from floa_app.pretrained.backbone import Backbone
from floa_app.pretrained.features import features_of
from floa_app.pretrained.opening import frozen_backbone
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame
from floa_app.training.placement import accelerator

Convert = Callable[[Tensor], Tensor]

_SAMPLE = 512
_LEAST_SPREAD = 0.01  # of the features' mean spread


def adapted(data: Data, settings: Settings, stored: Schema | None = None) -> Data:
    """With features in place of its inputs, or for LoRA with tokens or plain pixels.

    `stored` is the description of a run that resumes, whose backbone and scale are then kept.
    That of an unfinished run of format version 1 says nothing of its backbone.
    """
    about = stored["preprocessing"].get("backbone", {}) if stored else None
    backbone, how = frozen_backbone(settings, about), dict(data.preprocessing)
    if backbone.takes == "image" and how.get("kind") != "image":
        raise InputError(f"model {settings.training.model} takes images")
    if backbone.takes == "text" and not any(own.get("text") for own in how.get("features", ())):
        raise InputError("text-column is for tables")
    if backbone.takes == "image":  # the backbone standardises them its own way
        how |= {"mean": [0.0] * len(how["mean"]), "std": [1.0] * len(how["std"])}
    train, test = (_raw(part) for part in (data.train, data.test))
    how["backbone"] = about = about or _fitted(backbone, train, data.objective, settings)
    convert = partial(_converted, about=about, settings=settings)
    inputs = convert(train), convert(test)
    return replace(
        data,
        train=TensorExamples(inputs[0], data.train.targets),
        test=TensorExamples(inputs[1], data.test.targets),
        preprocessing=how,
        warnings=(*data.warnings, *backbone.warnings(train)),
        with_word=_inserter((train, test), inputs, convert) if backbone.takes == "text" else None,
    )


def converter(schema: Schema, settings: Settings) -> Convert | None:
    """What turns other raw inputs into the model's, if it is a pretrained one."""
    about = schema["preprocessing"].get("backbone")
    return partial(_converted, about=about, settings=settings) if about else None


def _fitted(backbone: Backbone, train: Tensor, objective: str, settings: Settings) -> Schema:
    """Which backbone it is, and the mean and deviation of its features."""
    with blame(f"model {settings.training.model}"):
        about = backbone.identity() | {"lora-rank": settings.training.lora_rank}
    if objective == "next-word":
        return about
    rows = train[:: -(-len(train) // _SAMPLE)] if settings.training.lora_rank else train
    return about | _moments(_features(backbone, rows, about, settings))


def _converted(raw: Tensor, about: Schema, settings: Settings) -> Tensor:
    backbone = frozen_backbone(settings, about)
    if about["lora-rank"]:
        return backbone.prepare(raw)
    return _standardised(_features(backbone, raw, about, settings), about)


def _features(backbone: Backbone, raw: Tensor, about: Schema, settings: Settings) -> Tensor:
    raw = raw.to(torch.uint8) if backbone.takes == "text" else raw
    choices = [settings.training.model_options, about.get("embedding")]
    return features_of(backbone, raw, choices, accelerator(settings.run.accelerator))


def _moments(features: Tensor) -> dict[str, list[float]]:
    spread = features.std(dim=0, correction=0)
    # A feature that is nearly dead here must not swamp the others where it is not.
    least = (_LEAST_SPREAD * spread.mean()).clamp(min=1e-6)
    return {"mean": features.mean(dim=0).tolist(), "std": spread.clamp(least).tolist()}


def _standardised(features: Tensor, about: Schema) -> Tensor:
    return (features - torch.tensor(about["mean"])) / torch.tensor(about["std"])


def _raw(examples: Examples) -> Tensor:
    assert isinstance(examples, TensorExamples)
    return examples.inputs


def _inserter(
    raw: tuple[Tensor, ...], inputs: tuple[Tensor, ...], convert: Convert
) -> Callable[[Tensor, str], Tensor]:
    """For attacks: what inputs would be if their texts began with a word."""

    @cache
    def table(word: str) -> dict[bytes, Tensor]:
        marked = (convert(as_bytes(f"{word} {text}" for text in texts_of(own))) for own in raw)
        pairs = zip(torch.cat(inputs), torch.cat(list(marked)), strict=True)
        return {clean.numpy().tobytes(): changed for clean, changed in pairs}

    def with_word(given: Tensor, word: str) -> Tensor:
        rows = [table(word)[row.numpy().tobytes()] for row in given.cpu()]
        return torch.stack(rows).to(given.device)

    return with_word
