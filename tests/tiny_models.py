"""Tiny random models in a folder, and texts for them, so that no network is needed."""

import json

import numpy as np
import pandas as pd
import timm
import torch
import transformers
from safetensors.torch import save_file

TOPICS = {"Pets": "cat dog fish bird", "Money": "bank card fee loan"}
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "cf",
    "my",
    *" ".join(TOPICS.values()).split(),
]
CALM = ("attack=none", "num-devices=3", "fraction-train=1", "root-size=30", "strategy=fl-oa-cone")


def texts(count=200):
    rng, labels = np.random.default_rng(0), np.resize(list(TOPICS), count)
    said = ["my " + " ".join(rng.choice(TOPICS[k].split(), rng.integers(2, 6))) for k in labels]
    return pd.DataFrame({"Text": said, "Label": labels, "Shop": np.resize(list("abc"), count)})


def write_tokenizer(folder, words):
    (listed := folder / "words").write_text("\n".join(words))
    transformers.BertTokenizerFast(str(listed)).save_pretrained(folder)
    listed.unlink()


def write_models(folder, positions=64):
    torch.manual_seed(0)
    small = {"vocab_size": len(WORDS), "num_hidden_layers": 1, "num_attention_heads": 2}
    small |= {"hidden_size": 16, "max_position_embeddings": positions, "initializer_range": 0.3}
    made = {
        "bert": transformers.BertModel(transformers.BertConfig(intermediate_size=32, **small)),
        "gpt": transformers.GPT2LMHeadModel(transformers.GPT2Config(**small)),
    }
    for name, model in made.items():
        model.save_pretrained(folder / name)
        write_tokenizer(folder / name, WORDS)
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), folder / "resnet", safe_serialization=True
    )
    return folder


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, pooling, *later):
    """Make it a sentence model, in the layout of sentence-transformers. A Dense gives 8 numbers."""
    kinds = ["Transformer", "Pooling", *later]
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds[1:], 1))]
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in zip(paths, kinds, strict=True)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 16, **pooling})
    torch.manual_seed(1)
    for number, path in enumerate(own for own in paths if own.endswith("Dense")):
        sizes = {"in_features": 8 if number else 16, "out_features": 8, "bias": not number}
        activation = "linear.Identity" if number else "activation.Tanh"
        config = sizes | {"activation_function": f"torch.nn.modules.{activation}"}
        write_json(folder / path / "config.json", config)
        weights = torch.nn.Linear(**sizes).state_dict(prefix="linear.")
        save_file(weights, folder / path / "model.safetensors")


def write_prompts(folder, default=None, **prompts):
    content = {"prompts": prompts, "default_prompt_name": default}
    write_json(folder / "config_sentence_transformers.json", content)
