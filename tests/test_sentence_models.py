"""Sentence models get the prefix, pooling and layers that they were published with."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from conftest import PROJECT, Finished
from helpers import assert_close, command
from records import saved
from safetensors.torch import load_file, save_file
from tiny_models import CALM, WORDS, texts, write_json, write_models, write_modules, write_prompts

from floa_app.assembly.problem import load_problem
from floa_app.data.schema import read_own_data
from floa_app.data.texts import as_bytes
from floa_app.pretrained.inputs import converter
from floa_app.pretrained.opening import frozen_backbone
from floa_app.settings.model import validate
from floa_app.support.errors import InputError

BERT = Path("bert")
SAID = ["cat", "my bank fee loan card", "dog fish"]
MODES = ["mean", "cls", "lasttoken", "max", "mean_sqrt_len_tokens", "weightedmean"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def _copies(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(originals / BERT, BERT)
    saved(texts(60), Path("t.csv"))


def settings(options="", model=BERT, **more):
    text = {"dataset": "t.csv", "test-dataset": "t.csv", "text-column": "text"}
    return validate({"model": f"hf:{model}", "model-options": options, **text, **more})


def data_for(options="", stored=None, **more):
    return load_problem(settings(options, **more), torch.device("cpu"), stored=stored).data


def vectors(options="", said=SAID):
    """Of texts of unlike length, padded in one batch."""
    backbone = frozen_backbone(settings(options))
    return backbone.features(backbone.prepare(as_bytes(said)))


@torch.no_grad()
def by_definition(pool, prefix=""):
    """From each text's token states, without padding."""
    model = transformers.AutoModel.from_pretrained(BERT)
    rows = (["[CLS]", *(prefix + text).split(), "[SEP]"] for text in SAID)
    ids = (torch.tensor([[WORDS.index(word) for word in row]]) for row in rows)
    return torch.stack([pool(model(own).last_hidden_state[0]) for own in ids])


def write_cased_tokenizer():
    (listed := BERT / "words").write_text("\n".join(WORDS))
    transformers.BertTokenizerFast(str(listed), do_lower_case=False).save_pretrained(BERT)


def mean(states):
    return states.mean(dim=0)


def by_position(states):
    total = sum(place * state for place, state in enumerate(states, 1))
    return total / sum(range(len(states) + 1))


@pytest.mark.parametrize(
    ("flag", "mode", "option", "pool"),
    [
        ("cls_token", "cls", "cls", lambda states: states[0]),
        ("lasttoken", "lasttoken", "last", lambda states: states[-1]),
        ("max_tokens", "max", "max", lambda states: states.max(dim=0).values),
        ("mean_tokens", "mean", "mean", mean),
        ("weightedmean_tokens", "weightedmean", "weighted-mean", by_position),
        (
            "mean_sqrt_len_tokens",
            "mean_sqrt_len_tokens",
            "mean-sqrt",
            lambda states: states.sum(dim=0) / len(states) ** 0.5,
        ),
    ],
)
def test_each_pooling_as_an_option_and_in_both_forms_of_its_file(flag, mode, option, pool):
    expected = by_definition(pool)
    assert_close(vectors(f"pooling={option}"), expected)
    write_modules(BERT, {"pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True})
    assert_close(vectors(), expected)
    write_modules(BERT, {"pooling_mode": mode})
    assert_close(vectors(), expected)


def test_several_poolings_are_concatenated_and_may_leave_out_the_prefix():
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    write_modules(BERT, flags | {"include_prompt": False})
    write_prompts(BERT, "any", any="cf my ")
    expected = by_definition(lambda own: torch.cat([own[3:].amax(0), mean(own[3:])]), "cf my ")
    assert_close(vectors(), expected)


def test_the_layers_follow_the_published_pooling_and_no_other():
    write_modules(BERT, {"pooling_mode": "cls"}, "Dense", "Dropout", "Dense", "Normalize")
    first, second = (load_file(f"bert/{place}_Dense/model.safetensors") for place in (2, 4))

    def published(states):
        hidden = (first["linear.weight"] @ states[0] + first["linear.bias"]).tanh()
        return (vector := second["linear.weight"] @ hidden) / vector.norm()

    assert_close(vectors(), by_definition(published))
    assert_close(vectors("pooling=mean"), by_definition(mean))


def test_a_model_without_a_pooling_module_gets_the_mean():
    write_json(BERT / "modules.json", [{"path": "", "type": "pylate.models.Dense"}])
    assert_close(vectors(), by_definition(mean))


def test_a_cased_tokenizer_gets_lower_case_if_the_model_says_so():
    write_cased_tokenizer()
    shouted = [text.upper() for text in SAID]
    assert not torch.allclose(vectors(said=shouted), vectors())
    write_json(BERT / "sentence_bert_config.json", {"do_lower_case": True})
    assert_close(vectors(said=shouted), by_definition(mean))


@pytest.mark.parametrize(
    ("prompts", "options", "prefix"),
    [
        ({"default": "b", "a": "my ", "b": "cf "}, "", "cf "),
        ({"default": "query", "query": "my ", "Classification": "cf "}, "", "cf "),
        ({"query": "cf ", "passage": "my "}, "", "cf "),
        ({"query": "cf ", "document": ""}, "", ""),
        ({"default": "a", "a": "cf "}, "prefix=my", "my "),
        ({"default": "a", "a": "cf "}, 'prefix="my cf " max-tokens=20', "my cf "),
        ({"default": "a", "a": "cf "}, "prefix=none", ""),
        ({"default": "a", "a": "cf "}, "prefix=", ""),
    ],
)
def test_which_prompt_is_the_prefix(prompts, options, prefix):
    write_prompts(BERT, **prompts)
    assert_close(vectors(options), by_definition(mean, prefix))


@pytest.mark.parametrize(
    ("name", "card", "prefix"),
    [
        ("e5-small-v2", "", "query: "),
        ("intfloat_multilingual-e5-large", "", "query: "),
        ("ours", '# Each input text should start with "query: " or "passage: ".', "query: "),
        ("multilingual-e5-large-instruct", "", ""),
        ("sentence5-base", "", ""),
    ],
)
def test_a_prefix_that_only_the_model_card_gives(name, card, prefix):
    (BERT.rename(name) / "README.md").write_text(card)
    assert frozen_backbone(settings(model=name)).embedding.prefix == prefix


def test_the_cache_keeps_the_features_of_each_pooling_apart():
    for mode, pool in (("mean", mean), ("cls", lambda states: states[0])):
        write_modules(BERT, {"pooling_mode": mode})
        saved(pd.DataFrame({"Text": SAID * 4, "Label": list("ab" * 6)}), Path("t.csv"))
        about = data_for().preprocessing["backbone"]
        assert_close(about["mean"], mean(by_definition(pool)))


def test_a_party_goes_by_the_description_and_checks_the_dense_layers():
    write_modules(BERT, {"pooling_mode": "cls"}, "Dense")
    write_prompts(BERT, "a", a="cf ")
    server = data_for()
    schema = json.loads(json.dumps(server.description()))
    for name in ("modules.json", "config_sentence_transformers.json", "1_Pooling/config.json"):
        (BERT / name).unlink()
    party = read_own_data(Path("t.csv"), schema, convert=converter(schema, settings()))
    assert_close(party.sample(60)[0], server.test.inputs)
    for option in ("pooling=cls", "prefix=my"):
        with pytest.raises(InputError, match=f"trained with the {option.partition('=')[0]}"):
            data_for(option, schema)
    weights = load_file(file := "bert/2_Dense/model.safetensors")
    save_file({name: -own for name, own in weights.items()}, file)
    with pytest.raises(InputError, match=f"another {file.removeprefix('bert/')}"):
        data_for(stored=schema)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_rare_word_comes_after_the_prefix(rank):
    data = data_for("prefix=fee", **{"lora-rank": rank})
    convert = converter(data.description(), settings("prefix=fee", **{"lora-rank": rank}))
    marked = data.with_word(data.test.inputs, "cf")
    assert_close(marked, convert(as_bytes("cf " + texts(60).Text)), 1e-4)
    if rank:
        assert [WORDS[token] for token in marked[0, :4]] == ["[CLS]", "fee", "cf", "my"]


@pytest.mark.parametrize(
    ("pooling", "layers"),
    [
        (None, ()),
        ({"pooling_mode": "cls"}, ("Dense", "Dense", "Normalize")),
        ({"pooling_mode": MODES, "include_prompt": False}, ("Normalize",)),
    ],
)
def test_the_manuals_recipe_gets_our_predictions_from_plain_peft(pooling, layers):
    write_cased_tokenizer()
    if pooling:
        write_modules(BERT, pooling, *layers)
        write_prompts(BERT, "a", a="cf my ")
        write_json(BERT / "sentence_bert_config.json", {"do_lower_case": True})
    given = "dataset=t.csv", "text-column=text", "model=hf:bert", "model-options=max-tokens=12"
    done = command("run", *given, *CALM, "lora-rank=2", "output-dir=runs/intents")
    assert done.exit_code == 0, done.output
    said = [*SAID, " My BANK fee ", "cat " * 9 + "loan " * 9, "dog" + " " * 2048 + "card"]
    saved(pd.DataFrame({"Text": said}), Path("new.csv"))
    assert command("predict", "runs/intents", "new.csv").exit_code == 0
    ours = pd.read_csv("predictions.csv").filter(like="probability")

    code = re.search(r"```python\n(.*?)```", (PROJECT / "docs/pretrained.md").read_text(), re.S)[1]
    assert "floa_app" not in code
    exec(code, recipe := {})
    found = pd.DataFrame(map(recipe["predict"], said)).add_prefix("probability ")
    pd.testing.assert_frame_equal(found, ours, rtol=0, atol=1e-4)
    with recipe["model"].disable_adapter():  # so the agreement is no accident of a zero adapter
        assert abs(pd.DataFrame(map(recipe["predict"], said)).values - ours.values).max() > 1e-3


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_run_of_the_release_keeps_the_plain_mean_of_64_tokens(is_finished):
    shutil.copytree(PROJECT / "tests/release/f0b4e2f", ".", dirs_exist_ok=True)
    plain = Path(shutil.copytree("lora", "plain"))
    command("run", f"output-dir={plain}", "resume=true", "num-server-rounds=4")
    write_modules(BERT, {"pooling_mode": "cls"}, "Normalize")
    write_prompts(BERT, "a", a="a prefix ")
    if is_finished:
        assert command("predict", "lora", "new-notes.csv").exit_code == 0
        found, before = map(pd.read_csv, ("predictions.csv", "predicted-lora.csv"))
        pd.testing.assert_frame_equal(found, before, atol=1e-5)
    else:
        for name in ("model.safetensors", "summary.json"):
            Path("lora", name).unlink()
    done = command("run", "output-dir=lora", "resume=true", "num-server-rounds=4")
    run = Finished(done.exit_code, done.output, Path("lora"))
    assert "Resuming after round 2" in run.output
    assert_close(run.weights, Finished(0, "", plain).weights, 1e-3)
    about = json.loads(Path("lora/schema.json").read_text())["preprocessing"]["backbone"]
    assert about.get("longest", 64) == 64
    steps = json.loads(Path("lora/adapter/embedding.json").read_text())
    assert (steps["prefix"], steps["pooling"], steps["max-tokens"]) == ("", ["mean"], 64)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("1_Pooling/config.json", None, r"1_Pooling/config\.json is missing.*pooling=mean"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median' is not supported"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "for vectors of 32 numbers"),
        ("2_Dense/model.safetensors", None, r"2_Dense/model\.safetensors is missing"),
        ("2_Dense/config.json", {"activation_function": "os.abort"}, r"os\.abort of 2_Dense is"),
        ("2_Dense/config.json", {"use_residual": True}, "no plain dense layer"),
        ("modules.json", ("models.Dense", "models.LSTM"), "LSTM is not supported"),
        ("modules.json", ("sentence_transformers.models.D", "mine.D"), "Dense is not supported"),
        ("modules.json", ("2_Dense", "../2_Dense"), "not in a subfolder of the model"),
        ("modules.json", ("]", ""), r"modules\.json: JSONDecodeError"),
    ],
)
def test_what_cannot_be_followed_is_refused_unless_the_user_chooses_a_pooling(file, content, cause):
    write_modules(BERT, {"pooling_mode": "cls"}, "Dense")
    path = BERT / file
    if content is None:
        path.unlink()
    elif isinstance(content, dict):
        write_json(path, content)
    else:
        path.write_text(path.read_text().replace(*content))
    with pytest.raises(InputError, match=cause):
        vectors()
    assert vectors("pooling=mean").shape == (3, 16)


@pytest.mark.parametrize(
    ("options", "more", "cause"),
    [
        ("pooling=lasttoken", {}, "did you mean 'last'"),
        ("prefx=a", {}, "did you mean 'prefix'"),
        ("prefix='my cf' max-tokens=4", {}, "takes 4 of 4 tokens"),
        ("prefix=my", {"objective": "next-word", "lora-rank": 1}, "neither a pooling nor a prefix"),
    ],
)
def test_bad_options_name_their_cause(options, more, cause):
    with pytest.raises(InputError, match=cause):
        frozen_backbone(settings(options, **more))
