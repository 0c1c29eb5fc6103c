"""Images of every depth, and with transparency, in files that are written here byte by byte."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import assert_close, command
from PIL import Image, ImageOps

from floa_app.data.decoding import Decoder
from floa_app.data.image_sets import load_images
from floa_app.data.loading import load_data
from floa_app.data.schema import read_own_data
from floa_app.settings.model import validate
from floa_app.support.errors import InputError

RAMP = np.linspace(0, 1, 1024).reshape(32, 32, 1)
COLOURS = np.concatenate([RAMP, RAMP[::-1], RAMP / 2], axis=2)
BAR = np.zeros((8, 8, 1))
BAR[1:7, 3:5] = 1


def whole(shares, white, kind):
    return (shares * white).round().astype(kind)


def png(values, *chunks):
    height, width, channels = values.shape
    colour = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">2I5B", width, height, 8 * values.itemsize, colour, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for row in values)
    parts = [b"IHDR" + header, *chunks, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(f">I{len(own)}sI", len(own) - 4, own, zlib.crc32(own)) for own in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(values, packed=False, planes=1):
    order, (height, width, channels) = values.dtype.str[0], values.shape
    body = zlib.compress(values.tobytes()) if packed else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if packed else 1}
    tags |= {262: 1 + (channels > 1), 273: 8, 277: channels, 278: height, 279: len(body)}
    tags |= {284: planes, 339: {"u": 1, "i": 2, "f": 3}[values.dtype.kind]}
    entries = (struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def netpbm(shares, white):
    height, width, channels = shares.shape
    head = f"P{5 if channels == 1 else 6} {width} {height} {white}\n"
    return head.encode() + whole(shares, white, ">u2").tobytes()


def put(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def decoded(folder, *files, **how):
    paths = [put(folder / f"{k}.png", content) for k, content in enumerate(files)]
    return Decoder(**how).decode(paths).transpose(0, 2, 3, 1)


def settings(**given):
    return validate({key.replace("_", "-"): str(value) for key, value in given.items()})


FORMS = {
    "16-bit png": lambda shares: png(whole(shares, 65535, "u2")),
    "12-bit png": lambda shares: png(whole(shares, 4095, "u2")),
    "16-bit netpbm": lambda shares: netpbm(shares, 65535),
    "12-bit netpbm": lambda shares: netpbm(shares, 4095),
    "float tiff": lambda shares: tiff(shares.astype("<f4")),
    "8-bit png": lambda shares: png(whole(shares, 255, "u1")),
}


@pytest.mark.parametrize("shares", [RAMP, COLOURS], ids=["grey", "colour"])
@pytest.mark.parametrize("form", list(FORMS)[:4])
def test_every_level_is_kept(tmp_path, form, shares):
    found = decoded(tmp_path, FORMS[form](shares))[0]
    assert np.abs(found - 255 * shares).max() < 255 / 4095
    assert len(np.unique(found[..., 0])) == 1024


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("kind", "black", "white", "shares"),
    [
        ("u2", 0, 65535, RAMP),
        ("u2", 0, 4095, COLOURS),
        ("i2", -1024, 3071, RAMP),
        ("i4", 0, 2**20 - 1, RAMP),
        ("f4", 0, 1, RAMP),
        ("f4", -1000, 3000, RAMP),
        ("f4", 0, 1e-6, RAMP),
    ],
)
def test_tiff_in_either_byte_order(tmp_path, packed, order, kind, black, white, shares):
    values = (black + shares * (white - black)).astype(order + kind)
    assert np.abs(decoded(tmp_path, tiff(values, packed))[0] - 255 * shares).max() < 255 / 4000


def test_low_values_and_the_highest(tmp_path):
    assert np.array_equal(decoded(tmp_path, png(low := whole(RAMP, 212, "u2")))[0], low)
    assert np.allclose(decoded(tmp_path, tiff(whole(RAMP, 2**32 - 1, "<u4")))[0], 255 * RAMP)


@pytest.mark.parametrize("size", [0, 16])
def test_mixed_depths_share_a_scale_and_dark_images_stay_dark(tmp_path, size):
    forms = "8-bit png", "12-bit png", "float tiff"
    files = [FORMS[form](RAMP * light) for light in (0.02, 1) for form in forms]
    means = decoded(tmp_path, *files, size=size).mean(axis=(1, 2, 3))
    assert means == pytest.approx(np.repeat([0.02, 1], 3) * 255 / 2, abs=0.3)


@pytest.mark.parametrize(("white", "kind"), [(255, "u1"), (65535, "u2")])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("ink", [0, 1])
def test_ink_on_a_transparent_background_shows(tmp_path, white, kind, channels, ink):
    shares = np.concatenate([np.full((8, 8, channels), ink), 0.8 * BAR], axis=2)
    expected = 255 * (0.8 * BAR if ink else 1 - 0.8 * BAR)
    assert np.allclose(decoded(tmp_path, png(whole(shares, white, kind)))[0], expected)


def test_a_transparent_colour_or_palette_entry_is_background(tmp_path):
    keyed = [png(whole(BAR, 1, kind), b"tRNS\0\0") for kind in ("u1", "u2")]
    assert np.allclose(decoded(tmp_path, *keyed), 255 - 254 * BAR)
    image = Image.frombytes("P", (8, 8), BAR.astype("u1").tobytes())
    image.putpalette([0] * 6)
    for name in ("bar.png", "bar.gif"):
        image.save(tmp_path / name, transparency=0, optimize=False)
        assert np.array_equal(Decoder().decode([tmp_path / name])[0, 0], 255 - 255 * BAR[..., 0])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_opaque_bytes_are_what_pillow_gives(tmp_path, mode):
    noise = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    (image := Image.fromarray(noise).convert(mode)).save(tmp_path / "0.tif")
    expected = ImageOps.fit(image.convert("L" if mode[0] in "1L" else "RGB"), (12, 12))
    found = Decoder(12).decode([tmp_path / "0.tif"])[0].transpose(1, 2, 0)
    assert found.dtype == np.uint8
    assert np.array_equal(found, np.atleast_3d(expected))


def test_what_has_no_one_meaning_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"0\.png: it holds NaN"):
        decoded(tmp_path, tiff(np.where(BAR, np.nan, 0).astype("<f4")))
    with pytest.raises(InputError, match="separate planes"):
        decoded(tmp_path, tiff(whole(COLOURS, 4095, "<u2"), planes=2))
    with pytest.raises(InputError, match=r"values from 0 to 65535.*from 0 to 4095"):
        decoded(tmp_path, FORMS["16-bit png"](RAMP), ranges={"16-bit": [0, 4095]})


def scans(folder, form="12-bit png"):
    """The classes differ in brightness alone, by less than one level of 8 bits."""
    rng, shares = np.random.default_rng(0), []
    for name, light in (("dark", 0.0980), ("light", 0.0998)):
        for k in range(10):
            shares.append(light + 0.5 * BAR * (k == 0) + rng.uniform(0, 0.0004, BAR.shape))
            put(folder / name / f"{k}.png", FORMS[form](shares[-1]))
    return torch.tensor(np.stack(shares)).permute(0, 3, 1, 2)


def as_shares(examples, how):
    inputs = examples.inputs_at(torch.arange(len(examples.targets)))
    return (inputs * how["std"][0] + how["mean"][0]) / 255


def test_sites_and_parties_of_other_depths_agree(tmp_path):
    forms = {"a": "12-bit png", "b": "float tiff", "c": "8-bit png"}
    for site, form in forms.items():
        shares = scans(tmp_path / "sites" / site, form)
    data = load_data(settings(sites=tmp_path / "sites", test_dataset=tmp_path / "sites/a"))
    assert (
        as_shares(data.train, data.preprocessing) - shares.repeat(3, 1, 1, 1)
    ).abs().max() < 3e-3
    inputs = data.sample(60)[0]
    assert (float(inputs.mean()), float(inputs.std())) == pytest.approx((0, 1), abs=1e-3)
    for trained in "ac":
        schema = load_data(settings(dataset=tmp_path / "sites" / trained)).description()
        for site in "ab":
            own = read_own_data(tmp_path / "sites" / site, schema).train
            assert (as_shares(own, schema["preprocessing"]) - shares).abs().max() < 1 / 4095


def test_a_hubs_deep_colours(monkeypatch):
    import datasets

    files = [{"bytes": FORMS["12-bit png"](COLOURS), "path": None}] * 2
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(2))
    split = datasets.Dataset.from_dict({"image": files, "label": [0, 1]}, features)
    served = datasets.DatasetDict(train=split, test=split)
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: served)
    found = load_data(settings(dataset="someone/scans")).test.inputs[0].permute(1, 2, 0)
    assert np.abs(found.numpy() - 255 * COLOURS).max() < 255 / 4095


def test_a_model_of_scans_predicts_and_exports_as_it_was_tested(floa):
    shares = scans(Path("scans/train"))
    scans(Path("scans/test"))
    calm = "attack=none", "strategy=fedavg", "num-devices=2", "fraction-train=1"
    run = floa("dataset=scans", "root-dataset=scans/test", *calm)
    for file in ("scans/test", "scans/test/light/3.png"):
        assert command("predict", run.folder, file, "--output", f"{len(file)}.csv").exit_code == 0
    every, alone = pd.read_csv("10.csv"), pd.read_csv("22.csv")
    right = every.prediction == every.file.str.partition("/")[0]
    assert 100 * right.mean() == pytest.approx(run.summary["final"]["accuracy"])
    expected = torch.tensor(every["probability light"].to_numpy()).float()
    assert alone["probability light"][0] == pytest.approx(float(expected[13]), abs=1e-6)
    for name in ("model.pt2", "model.onnx"):
        assert command("export", run.folder, name).exit_code == 0
    in_files = (shares * 4095).round().float()
    assert_close(torch.export.load("model.pt2").module()(in_files).softmax(1)[:, 1], expected, 1e-5)
    graph = onnxruntime.InferenceSession("model.onnx")
    found = graph.run(["probabilities"], {"inputs": in_files.numpy()})[0]
    assert np.allclose(found[:, 1], expected, atol=1e-5)


def test_stored_preprocessing_is_kept_and_without_ranges_it_means_the_high_byte(tmp_path):
    shares, given = scans(tmp_path / "train"), settings(dataset=tmp_path)
    scans(tmp_path / "test")
    stored = json.loads(json.dumps(load_images(given.data).description()))
    put(tmp_path / "train/light/new.png", png(whole(BAR, 5000, "u2")))
    data = load_images(given.data, stored)
    assert data.description() == stored
    assert (as_shares(data.test, stored["preprocessing"]) - shares).abs().max() < 1 / 4095
    del stored["preprocessing"]["ranges"]
    data = load_images(given.data, stored)
    assert data.description() == stored
    for examples in (data.test, read_own_data(tmp_path / "test", stored).train):
        assert torch.equal(examples.inputs.long(), (shares * 4095).round().long() // 256)


def test_an_initial_model_sees_new_scans_on_the_scale_that_it_learnt(floa):
    for folder in ("first/train", "first/test", "later/train", "later/test"):
        scans(Path(folder))
    put("later/train/light/glare.png", png(whole(BAR, 4000, "u2")))
    calm = "strategy=fedavg", "num-devices=2", "fraction-train=1", "root-size=4"
    first = floa("dataset=first", *calm)
    assert first.code == 0, first.output
    later = floa("dataset=later", *calm, f"initial-model={first.folder}", "learning-rate=1e-12")
    assert later.summary["final"]["loss"] == pytest.approx(first.summary["final"]["loss"], 1e-4)


def test_the_cache_is_its_owners_alone_though_it_was_open(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOA_CACHE_DIR", str(cache := tmp_path / "cache"))
    put(cache / "features/earlier.safetensors", b"").parent.chmod(0o755)
    scans(tmp_path / "scans")
    load_data(settings(dataset=tmp_path / "scans"))
    folders = {file.parent for file in cache.rglob("*.safetensors")}
    assert {own.name: own.stat().st_mode & 0o777 for own in folders} == {
        "images": 0o700,
        "features": 0o700,
    }
