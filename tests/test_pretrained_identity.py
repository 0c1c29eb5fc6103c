"""Which pretrained model a run gets, and that it is the same one later. The hub is a local mock."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlparse

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import command
from PIL import Image
from records import saved
from safetensors.torch import load_file, save_file
from tiny_models import CALM, WORDS, texts, write_models, write_modules, write_tokenizer

from floa_app.assembly.problem import load_problem
from floa_app.data.schema import read_own_data
from floa_app.data.texts import as_bytes
from floa_app.pretrained import hub, opening
from floa_app.pretrained.inputs import converter
from floa_app.settings.model import validate
from floa_app.support.errors import InputError

CPU = torch.device("cpu")
FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"), positions=128)


@pytest.fixture(autouse=True)
def _copies(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    saved(texts(), Path("t.csv"))


def settings(model, **more):
    text = {"dataset": "t.csv", "text-column": "text"} if model.startswith("hf") else {}
    options = {} if text else {"model-options": "side=8"}
    return validate({"model": model, **text, **options, **more})


def data_for(model, stored=None, **more):
    return load_problem(settings(model, **more), CPU, stored=stored).data


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def drop(folder, prefix):
    weights = load_file(path := f"{folder}/model.safetensors")
    kept = {name: own.clone() for name, own in weights.items() if not name.startswith(prefix)}
    assert len(kept) < len(weights)
    save_file(kept, path, {"format": "pt"})


def swap_words(folder):
    write_tokenizer(Path(folder), [*WORDS[:5], *WORDS[:4:-1]])


@pytest.mark.parametrize(
    ("model", "unused", "needed"),
    [("hf:bert", "pooler.", "encoder.layer.0.output"), ("timm:resnet", "fc.", "layer2.0.conv1")],
)
def test_a_checkpoint_may_lack_only_what_is_not_used(model, unused, needed):
    whole, folder = data_for(model).sample(8)[0], model.partition(":")[2]
    drop(folder, unused)
    assert torch.equal(data_for(model).sample(8)[0], whole)
    drop(folder, needed)
    with pytest.raises(InputError, match=f"its checkpoint lacks .* such as {needed}"):
        data_for(model)


def test_a_language_model_needs_its_own_head():
    edit("gpt/config.json", tie_word_embeddings=False)
    with pytest.raises(InputError, match="such as lm_head"):
        data_for("hf:gpt", **{"objective": "next-word", "lora-rank": 1})


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("file", ["tokenizer.json", "config.json"])
def test_predicting_refuses_another_tokenizer_or_config(floa, rank, file):
    run = floa("dataset=t.csv", "text-column=text", "model=hf:bert", f"lora-rank={rank}", *CALM)
    edit("bert/config.json", transformers_version="9.0")  # also drops the file's layout
    assert command("predict", run.folder, "t.csv").exit_code == 0
    swap_words("bert") if file == "tokenizer.json" else edit(f"bert/{file}", hidden_act="relu")
    done = command("predict", run.folder, "t.csv")
    assert (done.exit_code, f"another {file}" in done.output) == (2, True), done.output


def test_another_image_normalisation_is_refused_and_has_features_of_its_own():
    before = data_for("timm:resnet")
    how = json.loads(Path("resnet/config.json").read_text())["pretrained_cfg"]
    edit("resnet/config.json", pretrained_cfg=how | {"mean": [0, 0, 0]})
    with pytest.raises(InputError, match=r"another config\.json"):
        data_for("timm:resnet", before.description())
    assert not torch.equal(data_for("timm:resnet").sample(8)[0], before.sample(8)[0])


def test_a_backbone_sees_deep_scans_as_it_sees_bytes():
    noise = np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8)
    for k, pixels in enumerate(noise):
        for name, values in (("bytes", pixels), ("floats", (pixels / 255).astype("f4"))):
            Path(name, str(k % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(f"{name}/{k % 2}/{k}.tif")
    plain, deep = (data_for("timm:resnet", dataset=name) for name in ("bytes", "floats"))
    assert torch.allclose(deep.sample(16)[0], plain.sample(16)[0], atol=1e-3)


def test_long_texts_are_read_whole_unless_a_stored_model_does_not_say_so():
    frame = texts().assign(Text=lambda own: "my " * 70 + own.Text)
    saved(frame, Path("t.csv"))
    data = data_for("hf:bert")
    assert (len(data.sample(20)[0].unique(dim=0)) > 10, data.warnings) == (True, ())
    stored = data.description()
    for field in ("files", "revision", "longest", "embedding"):
        del stored["preprocessing"]["backbone"][field]
    edit("bert/config.json", note="only the weights count")
    features = converter(stored, settings("hf:bert"))(as_bytes(frame.Text[:20]))
    assert torch.allclose(features, features[0], atol=1e-3)  # the first 64 tokens are the same
    assert data_for("hf:bert", stored).description() == stored


class Hub(BaseHTTPRequestHandler):
    """One repository, `some/one`, whose commits are the folders of the server's `commits`."""

    def do_GET(self):
        self.server.requests.append((path := urlparse(self.path).path, self.headers["User-Agent"]))
        parts = path.removeprefix("/api/models").split("/")[1:]
        kind, revision, *rest = parts[2:] or ["revision", "main"]
        commit = self.server.names.get(revision, revision)
        if parts[:2] != ["some", "one"] or commit not in self.server.commits:
            return self.send_error(404)
        folder = Path(self.server.commits[commit])
        found = filter(Path.is_file, folder.rglob("*"))
        files = {own.relative_to(folder).as_posix(): own.read_bytes() for own in found}
        listed = [
            {"type": "file", "path": k, "rfilename": k, "size": len(v), "oid": self.tag(v)}
            for k, v in files.items()
        ]
        about = {"id": "some/one", "sha": commit, "siblings": listed}
        body = files.get("/".join(rest)) or json.dumps(listed if kind == "tree" else about).encode()
        self.send_response(200)
        headers = {"X-Repo-Commit": commit, "ETag": self.tag(body), "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_POST = do_GET  # noqa: N815

    def tag(self, content):
        return hashlib.sha1(content).hexdigest()

    def log_message(self, *_):
        pass


@pytest.fixture
def served(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits, server.names, server.requests = {FIRST: "bert"}, {"main": FIRST}, []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": False,
        "HF_HUB_CACHE": str(tmp_path / "downloads"),
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    template = huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE  # older versions copy it
    monkeypatch.setattr(
        huggingface_hub.file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, False
    )
    assert huggingface_hub.hf_hub_url("some/one", "config.json").startswith(endpoint)
    yield server
    server.shutdown()
    server.server_close()
    start_afresh()


def start_afresh():
    """As another process would."""
    hub._on_hub.cache_clear()
    opening._shared.cache_clear()


def publish(server, folder):
    server.commits[SECOND], server.names = folder, {"main": SECOND, "v1": FIRST}
    start_afresh()


def test_the_revision_that_was_loaded_is_used_again_after_the_hub_moves_on(floa, served):
    run = floa("dataset=t.csv", "text-column=text", "model=hf:some/one", "lora-rank=1", *CALM)
    adapter = json.loads((run.folder / "adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("some/one", FIRST)
    command("predict", run.folder, "t.csv", "--output", "before.csv")
    first = data_for("hf:some/one")
    stored = json.loads(json.dumps(first.description()))
    swap_words(shutil.copytree("bert", "later"))
    publish(served, "later")
    shutil.rmtree("downloads")

    command("predict", run.folder, "t.csv", "--output", "after.csv")
    assert pd.read_csv("after.csv").equals(pd.read_csv("before.csv"))
    assert data_for("hf:some/one").preprocessing["backbone"]["revision"] == SECOND
    for again in (data_for("hf:some/one", stored), data_for("hf:some/one@v1")):
        assert again.description() == stored
    saved(texts(), Path("party.csv"))
    party = read_own_data(
        Path("party.csv"), stored, convert=converter(stored, settings("hf:some/one"))
    )
    assert torch.cdist(first.sample(9)[0], party.sample(200)[0]).min(dim=1).values.max() < 0.02


def test_timm_takes_a_revision_and_a_download_serves_without_the_hub(served, monkeypatch):
    served.commits[FIRST] = "resnet"
    publish(served, "bert")
    stored = data_for("timm:some/one@v1").description()
    assert stored["preprocessing"]["backbone"]["revision"] == FIRST
    for model in ("timm:some/one@v9", "timm:some/other"):
        with pytest.raises(InputError, match=r"never downloaded.*no such model or revision"):
            data_for(model)
    monkeypatch.setattr(hub, "get_hf_file_metadata", Mock(side_effect=ConnectionError("no route")))
    start_afresh()
    served.requests.clear()
    for again in (data_for("timm:some/one@v1"), data_for("timm:some/one", stored)):
        assert again.description() == stored
    assert not served.requests
    with pytest.raises(InputError, match=r"cannot be reached.*no route"):
        data_for("timm:some/one")


def test_of_the_subfolders_only_a_sentence_models_own_are_downloaded(served, monkeypatch):
    write_modules(Path("bert"), {"pooling_mode": "cls"}, "Dense", "Normalize")
    shutil.copytree("gpt", "bert/onnx")
    Path("bert/2_Dense/pytorch_model.bin").write_text("a pickle")
    Path("bert/README.md").write_text('Each text should start with "query: "')
    fetched, local = data_for("hf:some/one"), data_for("hf:bert")
    assert torch.equal(fetched.sample(8)[0], local.sample(8)[0])
    snapshot = next(Path("downloads").rglob(f"snapshots/{FIRST}"))
    assert {own.relative_to(snapshot).as_posix() for own in snapshot.glob("*/*")} == {
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "2_Dense/model.safetensors",
    }
    monkeypatch.setattr(hub, "get_hf_file_metadata", Mock(side_effect=ConnectionError("no route")))
    start_afresh()
    assert data_for("hf:some/one").description() == fetched.description()
    (snapshot / "1_Pooling/config.json").unlink()
    with pytest.raises(InputError, match=r"1_Pooling/config\.json was never downloaded"):
        data_for("hf:some/one")


@pytest.mark.parametrize("has_safetensors", [True, False])
def test_only_the_download_reaches_the_hub(served, has_safetensors):
    """With a pickle alone, transformers would ask a service to convert the model."""
    edit("bert/config.json", attn_implementation="kernels-community/flash-attn")
    Path("bert/modeling.py").write_text("raise SystemExit")
    torch.save(load_file("bert/model.safetensors"), "bert/pytorch_model.bin")
    if has_safetensors:
        data_for("hf:some/one")
    else:
        Path("bert/model.safetensors").unlink()
        with pytest.raises(InputError, match="safetensors"):
            data_for("hf:some/one")
    assert served.requests
    for path, agent in served.requests:
        listing = path.startswith(("/api/models/some/one/revision/", "/api/models/some/one/tree/"))
        is_file = path.startswith("/some/one/resolve/") and path.endswith(
            (".json", ".txt", ".safetensors")
        )
        assert listing or is_file or path == "/api/models/some/one"
        assert "torch" not in agent


def test_no_kernel_is_fetched_as_if_on_cuda(monkeypatch):
    from transformers.integrations import hub_kernels
    from transformers.models.rwkv import modeling_rwkv

    config = transformers.RwkvConfig(vocab_size=len(WORDS), hidden_size=8, num_hidden_layers=2)
    transformers.RwkvModel(config).save_pretrained("bert")
    monkeypatch.setattr(hub_kernels, "get_kernel", fetch := Mock())
    for name in ("is_torch_cuda_available", "is_ninja_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, name, lambda: True)
    monkeypatch.setattr(modeling_rwkv, "rwkv_cuda_kernel", None)
    assert not opening.open_backbone(settings("hf:bert")).module.use_kernels
    assert not fetch.called
    transformers.RwkvModel(config)
    assert fetch.called


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"transformers_weights": "adapter_model.bin"}, "no safetensors file"),
    ],
)
def test_a_config_cannot_ask_for_code_or_a_pickle(change, cause):
    edit("bert/config.json", **change)
    with pytest.raises(InputError, match=cause):
        data_for("hf:bert")
