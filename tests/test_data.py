"""Splits, and each layout of files on small samples made here."""

import gzip
import hashlib
import pickle
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from floa_app.data import decoding, image_sets, loading
from floa_app.data.named import IMAGE_SETS
from floa_app.data.split import SplitPlan
from floa_app.settings.model import validate
from floa_app.support.errors import InputError

LABELS = torch.arange(10_100) % 10


def load(**settings):
    return loading.load_data(validate({k.replace("_", "-"): str(v) for k, v in settings.items()}))


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "two-class"])
@pytest.mark.parametrize("root", ["iid", "partition", "two-class", "all-class"])
def test_every_example_goes_to_exactly_one_party(partition, root):
    split = SplitPlan(100, partition, 0.05, root, 60, 0.1).split(LABELS, 1)
    assert sorted(np.concatenate([split.root, split.validation, *split.devices])) == list(
        range(10_100)
    )
    assert (len(split.devices), len(split.validation)) == (100, 1010)
    assert min(map(len, [split.root, *split.devices])) >= 1


@pytest.mark.parametrize(
    ("root", "classes", "size"), [("two-class", 2, 2 / 202), ("all-class", 10, 10 / 210)]
)
def test_root2_and_root10(root, classes, size):
    split = SplitPlan(100, "two-class", root=root).split(LABELS, 0)
    assert {len(LABELS[part].unique()) for part in split.devices} == {2}
    assert len(LABELS[split.root].unique()) == classes
    assert len(split.root) == pytest.approx(size * len(LABELS), rel=0.06)


@pytest.mark.parametrize("concentration", [0.1, 5.0])
def test_dirichlet_shares_have_the_distributions_variance(concentration):
    labels = torch.arange(200_000) % 100
    split = SplitPlan(19, "dirichlet", concentration, "partition").split(labels, 0)
    shares = (
        np.stack([np.bincount(labels[p], minlength=100) for p in [split.root, *split.devices]])
        / 2000
    )
    assert shares.var() == pytest.approx((1 / 20) * (19 / 20) / (20 * concentration + 1), rel=0.15)


def test_iid_parts_are_shuffled_and_equal():
    ordered = LABELS.sort().values
    split = SplitPlan(100, root="partition").split(ordered, 0)
    assert {len(part) for part in [split.root, *split.devices]} == {100}
    assert min(len(ordered[part].unique()) for part in split.devices) >= 9


def test_digits_are_standardised_on_the_training_part():
    data = load(dataset="digits")
    assert len(data.train.targets) + len(data.test.targets) == 1797
    inputs = data.sample(2000)[0]
    assert (float(inputs.mean()), float(inputs.std())) == pytest.approx((0, 1), abs=1e-3)


def pictures(count, channels=3, side=32):
    return np.random.default_rng(count).integers(0, 256, (count, channels, side, side), np.uint8)


def assert_holds(part, images, labels):
    assert np.array_equal(part.inputs, images)
    assert part.targets.tolist() == list(labels)


def write_idx(folder, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for part, count in (("train", 20), ("t10k", 10)):
        contents = {
            "images-idx3": struct.pack(">4I", 2051, count, 28, 28)
            + pictures(count, 1, 28).tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, count) + bytes(i % 10 for i in range(count)),
        }
        for kind, content in contents.items():
            (folder / f"{part}-{kind}-ubyte{suffix}").write_bytes(
                gzip.compress(content) if suffix else content
            )


@pytest.mark.parametrize(
    ("name", "place", "suffix"), [("MNIST", "MNIST/raw", ""), ("Fashion_MNIST", ".", ".gz")]
)
def test_idx(tmp_path, name, place, suffix):
    write_idx(tmp_path / place, suffix)
    assert_holds(load(dataset=name, data_dir=tmp_path).test, pictures(10, 1, 28), range(10))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_damaged_or_missing_file_is_named_even_after_caching(tmp_path, suffix):
    write_idx(tmp_path, suffix)
    load(dataset="mnist", data_dir=tmp_path)
    victim = tmp_path / f"train-images-idx3-ubyte{suffix}"
    victim.write_bytes(victim.read_bytes()[:500])
    with pytest.raises(InputError, match=r"train-images.* is damaged"):
        load(dataset="mnist", data_dir=tmp_path)
    victim.unlink()
    with pytest.raises(InputError, match="lacks train-images"):
        load(dataset="mnist", data_dir=tmp_path)


def test_cifar_binary(tmp_path):
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        (tmp_path / f"{name}.bin").write_bytes(
            b"".join(bytes([i]) + p.tobytes() for i, p in enumerate(pictures(4)))
        )
    assert_holds(
        load(dataset="CIFAR-10", data_dir=tmp_path).train,
        np.tile(pictures(4), (5, 1, 1, 1)),
        [0, 1, 2, 3] * 5,
    )
    for name in ("train", "test"):
        (tmp_path / f"{name}.bin").write_bytes(
            b"".join(bytes([1, 90 + i]) + p.tobytes() for i, p in enumerate(pictures(4)))
        )
    assert_holds(load(dataset="cifar100", data_dir=tmp_path).test, pictures(4), range(90, 94))


def test_cifar_pickles_open_only_with_the_right_checksum(tmp_path, monkeypatch):
    from torchvision.datasets import CIFAR10

    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    content = pickle.dumps(
        {"data": pictures(2).reshape(2, -1), "labels": [1, 0], "label_names": ["a", "b"]}
    )
    for name in ("data_batch_1", "test_batch", "batches.meta"):
        (folder / name).write_bytes(content)
    with pytest.raises(InputError, match="corrupted"):
        load(dataset="cifar10", data_dir=tmp_path)
    checksum = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", checksum]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", checksum]])
    monkeypatch.setitem(CIFAR10.meta, "md5", checksum)
    assert_holds(load(dataset="cifar10", data_dir=tmp_path).train, pictures(2), [1, 0])


def test_svhn(tmp_path):
    from scipy.io import savemat

    for part in ("train", "test"):
        savemat(
            tmp_path / f"{part}_32x32.mat",
            {"X": pictures(3).transpose(2, 3, 1, 0), "y": [[10], [1], [9]]},
        )
    assert_holds(load(dataset="svhn", data_dir=tmp_path).train, pictures(3), [0, 1, 9])


def picture(pixels):
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(pixels).save(path, "PNG")


def write_folders(folder, parts=("train", "test"), count=10):
    for part in parts:
        for i, pixels in enumerate(pictures(count)):
            save(folder / part / ["cat", "dog"][2 * i // count] / f"{i}.png", pixels)


def test_cinic10_and_tiny_imagenet(tmp_path):
    write_folders(tmp_path / "CINIC-10", ("train", "valid"))
    write_folders(tmp_path / "CINIC-10", ("test",), 4)
    assert_holds(load(dataset="cinic-10", data_dir=tmp_path).test, pictures(4), [0, 0, 1, 1])
    tiny, (first, second) = tmp_path / "tiny-imagenet-200", pictures(2)
    for path, pixels in [
        ("train/n1/images/a", first),
        ("train/n2/images/b", second[:1]),
        ("val/images/v", first),
    ]:
        save(tiny / f"{path}.JPEG", pixels)
    (tiny / "wnids.txt").write_text("n2\nn1\n")
    (tiny / "val/val_annotations.txt").write_text("v.JPEG\tn2\t0\t0\t9\t9\n")
    data = load(dataset="tiny-imagenet", data_dir=tmp_path)
    assert_holds(data.train, [first, second[[0, 0, 0]]], [0, 1])
    assert_holds(data.test, [first], [1])


def test_a_folder_as_people_leave_it(tmp_path):
    write_folders(tmp_path, ("Train", "val"))
    (tmp_path / "Train/cat/0.png").rename(tmp_path / "Train/cat/0.PNG")
    for litter in (
        "Train/.DS_Store",
        "Train/cat/Thumbs.db",
        "Train/cat/._1.png",
        "Train/__MACOSX/x.png",
        "Train/.ipynb_checkpoints/x.png",
    ):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text("litter")
    data = load(dataset=tmp_path)
    assert data.classes == ("cat", "dog")
    assert_holds(data.train, pictures(10), [0] * 5 + [1] * 5)


def test_a_folder_without_a_test_part_gives_a_fifth(tmp_path):
    write_folders(tmp_path, (".",))
    data = load(dataset=tmp_path)
    assert (len(data.train.targets), data.test.targets.tolist()) == (8, [0, 1])


def test_bad_folders_name_their_cause(tmp_path, monkeypatch):
    write_folders(tmp_path)
    save(tmp_path / "train/cat/big.png", pictures(1, side=40)[0])
    with pytest.raises(InputError, match=r"big\.png.*set image-size"):
        load(dataset=tmp_path)
    assert load(dataset=tmp_path, image_size=16).train.inputs.shape == (11, 3, 16, 16)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="over the limit"):
        patch.setattr(decoding, "LARGEST_DECODED", 1000)
        load(dataset=tmp_path, image_size=20)
    save(tmp_path / "test/cow/0.png", pictures(1)[0])
    with pytest.raises(InputError, match="'cow', which training lacks"):
        load(dataset=tmp_path)
    (tmp_path / "test/cow").rename(tmp_path / "train/cow")
    (tmp_path / "train/cow/0.png").write_text("no image")
    with pytest.raises(InputError, match=r"cannot read the image .*0\.png"):
        load(dataset=tmp_path, image_size=16)


def test_images_are_decoded_once_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    write_folders(tmp_path / "data")
    monkeypatch.setenv("FLOA_CACHE_DIR", str(tmp_path / "cache"))
    calls, read = [], image_sets.read_folder
    monkeypatch.setattr(image_sets, "read_folder", lambda *a: calls.append(a) or read(*a))
    for _ in range(2):
        load(dataset=tmp_path / "data")
    assert len(calls) == 1
    next((tmp_path / "cache").rglob("*.safetensors")).write_text("damaged")
    assert_holds(load(dataset=tmp_path / "data").train, pictures(10), [0] * 5 + [1] * 5)


HUB_LAYOUTS = {
    "mnist": ("ylecun/mnist", "image", "label", "test"),
    "fashion-mnist": ("zalando-datasets/fashion_mnist", "image", "label", "test"),
    "cifar10": ("uoft-cs/cifar10", "img", "label", "test"),
    "cifar100": ("uoft-cs/cifar100", "img", "fine_label", "test"),
    "svhn": ("ufldl-stanford/svhn", "image", "label", "test"),
    "cinic10": ("flwrlabs/cinic10", "image", "label", "test"),
    "tiny-imagenet": ("zh-plus/tiny-imagenet", "image", "label", "valid"),
    "someone/pets": ("someone/pets", "photo", "species", "validation"),
}


def hub_split(image, label, count):
    import datasets

    features = datasets.Features(
        {image: datasets.Image(), label: datasets.ClassLabel(names=list("abcd"))}
    )
    return datasets.Dataset.from_dict(
        {image: list(map(picture, pictures(count))), label: range(count)}, features
    )


@pytest.mark.parametrize("name", HUB_LAYOUTS)
def test_the_hub_through_flwr_datasets(name, monkeypatch):
    import datasets

    repository, image, label, test = HUB_LAYOUTS[name]
    splits = datasets.DatasetDict(
        {"train": hub_split(image, label, 4), test: hub_split(image, label, 3)}
    )
    served = {(repository, "cropped_digits" if name == "svhn" else None): splits}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name: served[path, name])
    assert_holds(load(dataset=name).test, pictures(3), range(3))
    assert set(IMAGE_SETS) < set(HUB_LAYOUTS)


def test_a_copy_of_a_hub_repository(tmp_path):
    (tmp_path / "plain_text").mkdir()
    for part, count in (("train", 4), ("test", 3)):
        hub_split("img", "label", count).to_parquet(
            tmp_path / f"plain_text/{part}-00000-of-00001.parquet"
        )
    assert_holds(load(dataset="cifar10", data_dir=tmp_path).test, pictures(3), range(3))


def test_an_unreachable_hub_points_to_data_dir():
    with pytest.raises(InputError, match="set data-dir"):
        load(dataset="nobody/nothing")
