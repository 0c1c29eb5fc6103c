"""Pretrained models, from tiny random ones in a folder, so that no network is needed."""

import json
import math
import shutil
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers
from federation import configure, play, refusals
from helpers import assert_close, command
from records import saved
from safetensors.torch import load_file, save_file
from tiny_models import CALM, texts, write_models

from floa_app.data.texts import as_bytes
from floa_app.pretrained import hub, hugging_face
from floa_app.pretrained.embedding import Embedding
from floa_app.training.evaluation import Evaluator


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def table(floa, models, tmp_path):
    data = saved(texts(), tmp_path / "t.csv")
    return f"dataset={data}", f"test-dataset={data}", "text-column=text", f"model=hf:{models}/bert"


def predicted(folder, file):
    done = command("predict", folder, file)
    assert done.exit_code == 0, done.output
    return pd.read_csv("predictions.csv")


@pytest.mark.parametrize("rank", [0, 2])
def test_text_by_site_trains_resumes_and_predicts(floa, table, rank):
    given = *table, *CALM, "site-column=shop", f"lora-rank={rank}"
    whole, begun = floa(*given, "num-server-rounds=4"), floa(*given, "num-server-rounds=2")
    command("run", f"output-dir={begun.folder}", "resume=true", "num-server-rounds=4")
    assert torch.equal(begun.weights, whole.weights)
    out = predicted(whole.folder, "t.csv")
    assert 100 * (out.prediction == out.Label).mean() == whole.summary["final"]["accuracy"] > 90


def test_an_initial_head_gets_its_features_on_the_scale_that_it_learnt(floa, table):
    first, few = floa(*table, *CALM), saved(texts().iloc[::3], Path("few.csv"))
    still = f"initial-model={first.folder}", "learning-rate=1e-12", "strategy=fedavg"
    later = floa(*table, *CALM, f"dataset={few}", *still)
    assert later.summary["final"]["loss"] == pytest.approx(first.summary["final"]["loss"], 1e-4)


def test_a_frozen_backbone_runs_once(floa, table, monkeypatch):
    first = floa(*table, *CALM)
    monkeypatch.setattr(hugging_face.TextBackbone, "features", None)
    assert torch.equal(floa(*table, *CALM).weights, first.weights)


def test_only_the_second_factors_travel(floa, table):
    second_factors, head = 2 * (4 * 16 + 32 + 16), 2 * 16 + 2
    assert f"; {second_factors + head} parameters" in floa(*table, *CALM, "lora-rank=2").output


def test_next_word_training_has_the_perplexity_that_transformers_computes(floa, table, models):
    saved(texts(60)[["Text"]], Path("t.csv"))
    run = floa(*table, *CALM, f"model=hf:{models}/gpt", "objective=next-word", "lora-rank=2")
    assert run.code == 0, run.output
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "gpt")

    def perplexity(model):
        rows = [tokenizer(text, return_tensors="pt").input_ids for text in texts(60).Text]
        with torch.no_grad():
            total = sum(float(model(ids, labels=ids).loss) * (ids.numel() - 1) for ids in rows)
        return math.exp(total / sum(ids.numel() - 1 for ids in rows))

    base = transformers.AutoModelForCausalLM.from_pretrained(models / "gpt")
    before = perplexity(base)
    after = perplexity(peft.PeftModel.from_pretrained(base, run.folder / "adapter").eval())
    assert run.summary["final"]["perplexity"] == pytest.approx(after, rel=1e-4)
    assert after < before


@pytest.mark.parametrize("next_word", [False, True])
def test_texts_of_unlike_length_are_not_padded_together_and_keep_their_order(models, next_word):
    backbone = hugging_face.TextBackbone(hub.locate(f"{models}/gpt"), next_word, 64, Embedding())
    backbone.module.eval()
    compute = backbone.surprises if next_word else backbone.features
    said = ["cat " * 60, "dog", "my fee", "loan " * 58, "bank", "fish bird"]
    tokens, sizes = backbone.prepare(as_bytes(said)), []
    found = backbone.in_pieces(lambda piece: sizes.append(len(piece)) or compute(piece), tokens)
    assert sizes == [4, 2]
    assert_close(found.detach(), torch.cat([compute(row[None]) for row in tokens]).detach(), 1e-4)


def test_the_last_model_meets_the_test_set_once(floa, table, monkeypatch):
    passes, outputs = [], Evaluator.outputs
    monkeypatch.setattr(Evaluator, "outputs", lambda *given: passes.append(1) or outputs(*given))
    assert (
        floa(*table, *CALM, "num-server-rounds=2", "evaluate-from=2", "validation-fraction=0").code
        == 0
    )
    assert len(passes) == 1


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rare_word_is_a_backdoor(floa, table, rank):
    attack = "strategy=fedavg", "attack=rare-word", "attack-fraction=0.3", "num-server-rounds=40"
    final = floa(
        *table, *CALM, *attack, f"lora-rank={rank}", "evaluate-from=40", "attack-options=share=0.8"
    ).summary["final"]
    clean = floa(*table, *CALM, *attack, f"lora-rank={rank}", "evaluate-from=40", "attack-start=99")
    assert final["accuracy"] > 80
    assert final["backdoor-success"] > clean.summary["final"]["backdoor-success"] + 20
    assert "needs a text-column" in floa("attack=rare-word").output


def test_a_deployed_node_reads_its_own_texts_and_refuses_other_weights(
    init, table, make_link, models
):
    folder = init(*table, *CALM, "num-server-rounds=1")
    configure(folder / "device-0", data=str(Path("t.csv").absolute()))
    assert refusals(play(make_link, folder), 1) == {}
    schema = json.loads((path := folder / "device-0/schema.json").read_text())
    schema["preprocessing"]["backbone"]["digest"] = "0" * 64
    path.write_text(json.dumps(schema))
    assert "has other weights here" in command("deploy", "check", folder / "device-0").output
    assert len(predicted(folder / "server", "t.csv")) == 200


@pytest.mark.parametrize("rank", [0, 1])
def test_images_through_timm(floa, models, rank):
    model = f"model=timm:{models}/resnet", "model-options=side=32", f"lora-rank={rank}"
    run = floa(*model, *CALM, "strategy=fedavg", "learning-rate=0.03", "evaluate-from=3")
    assert run.code == 0, run.output
    assert (
        run.summary["final"]["loss"]
        < floa(
            *model, *CALM, "strategy=fedavg", "num-server-rounds=1", "learning-rate=1e-9"
        ).summary["final"]["loss"]
    )
    assert not [name for name in load_file(run.folder / "model.safetensors") if "running" in name]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["model=hf:nobody/nothing"], "never downloaded, and the hub cannot be reached"),
        (["model=hf:./absent"], "neither a folder nor a name on the hub"),
        (["model=mlp"], "need a model such as hf:NAME"),
        (["text-column="], "takes a table's text-column"),
        (["text-column=txt"], "did you mean 'text'"),
        (["objective=next-word"], "lora-rank above 0"),
        (["objective=next-word", "lora-rank=1"], "needs a causal language model"),
        (["model-options=max-tokens=99"], "from 2 to 64"),
        (["dataset=digits", "test-dataset="], "text-column is for tables"),
    ],
)
def test_bad_settings_name_their_cause(floa, table, arguments, cause):
    run = floa(*table, *CALM, *arguments)
    assert (run.code, cause in run.output) == (2, True), run.output


def test_empty_and_long_texts_pickles_size_and_a_missing_extra(floa, table, models, monkeypatch):
    frame = texts()
    frame.loc[3, "Text"] = "cat " * 5000
    saved(frame, Path("t.csv"))
    assert "1 texts are cut" in floa(*table, *CALM).summary["warnings"][0]
    frame.loc[3, "Text"] = "cat " * 50_000
    saved(frame, Path("t.csv"))
    assert "row 5: a cell has over 131,072 characters" in floa(*table, *CALM).output
    frame.loc[3, "Text"] = " "
    saved(frame, Path("t.csv"))
    assert "row 5, column 'text': '' is an empty text" in floa(*table, *CALM).output
    saved(texts(), Path("t.csv"))

    Path("old").mkdir()
    for file in (models / "bert").glob("*.json"):
        Path("old", file.name).write_bytes(file.read_bytes())
    torch.save(load_file(models / "bert/model.safetensors"), "old/pytorch_model.bin")
    assert "safetensors" in floa(*table, *CALM, "model=hf:old").output
    config = json.loads(Path("old/config.json").read_text())
    Path("old/config.json").write_text(json.dumps(config | {"vocab_size": 10**11}))
    save_file({}, "old/model.safetensors")
    assert "choose a smaller model" in floa(*table, *CALM, "model=hf:old").output
    monkeypatch.setattr("floa_app.support.errors.find_spec", lambda _: None)
    assert "[pretrained]" in floa(*table, *CALM).output


def test_a_folder_of_the_wrong_kind_or_without_a_tokenizer_is_refused(floa, table, models):
    assert "for texts use hf:" in floa(f"model=timm:{models}/bert").output
    shutil.copytree(models / "bert", "bare", ignore=shutil.ignore_patterns("tok*", "vocab*"))
    assert "tokenizer's files are missing" in floa(*table, "model=hf:bare").output


def test_a_users_own_module_called_hf_wins(floa, monkeypatch, tmp_path):
    (tmp_path / "hf.py").write_text("from floa_app.models import mlp as mine")
    monkeypatch.syspath_prepend(tmp_path)
    assert torch.equal(floa("model=hf:mine").weights, floa().weights)
