"""The image data sets that are known by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from floa_app.data import published
from floa_app.data.decoding import Decoder
from floa_app.data.folders import read_folder
from floa_app.data.hub import read_hub
from floa_app.data.images import Images
from floa_app.support.errors import InputError

Reader = Callable[[Path], Images | None]


@dataclass(frozen=True)
class NamedImages:
    hub_id: str
    files: str
    """What `data-dir` should hold, in words."""
    subfolders: Sequence[str]
    """Where its archive, or torchvision, puts the files."""
    readers: Sequence[Reader] = ()
    label: str = "label"
    subset: str = ""

    def places(self, data_dir: Path) -> Iterator[Path]:
        candidates = [*(data_dir / name for name in self.subfolders), data_dir]
        return (folder for folder in candidates if folder.is_dir())

    def from_hub(self) -> Images:
        return read_hub(self.hub_id, self.subset, self.label, Decoder())

    def from_files(self, data_dir: Path) -> Images:
        for folder in self.places(data_dir):
            for reader in self.readers:
                if (images := reader(folder)) is not None:
                    return images
            if (folder / "train").is_dir():
                return read_folder(folder, Decoder())
            if any(folder.glob("*/train-*.parquet")):
                return read_hub(str(folder), self.subset, self.label, Decoder())
        raise InputError(
            f"{data_dir} holds neither {self.files}, nor folders train/CLASS, "
            f"nor a copy of the hub's {self.hub_id}"
        )


_CLOTHES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"
_IDX_FILES = "the four IDX files"
_CIFAR_FILES = "the binary or Python version's files"
_CIFAR10 = [f"data_batch_{number}.bin" for number in range(1, 6)]

IMAGE_SETS = {
    "mnist": NamedImages(
        "ylecun/mnist",
        _IDX_FILES,
        ["mnist", "MNIST/raw", "raw"],
        [partial(published.idx, classes=published.DIGITS)],
    ),
    "fashion-mnist": NamedImages(
        "zalando-datasets/fashion_mnist",
        _IDX_FILES,
        ["fashion-mnist", "FashionMNIST/raw", "raw"],
        [partial(published.idx, classes=_CLOTHES.split())],
    ),
    "cifar10": NamedImages(
        "uoft-cs/cifar10",
        _CIFAR_FILES,
        ["cifar10", "cifar-10-batches-bin", "cifar-10-batches-py"],
        [
            lambda at: published.cifar_binary(
                at, _CIFAR10, "test_batch.bin", 1, "batches.meta.txt", 10
            ),
            partial(published.cifar_python, name="CIFAR10"),
        ],
    ),
    "cifar100": NamedImages(
        "uoft-cs/cifar100",
        _CIFAR_FILES,
        ["cifar100", "cifar-100-binary", "cifar-100-python"],
        [
            lambda at: published.cifar_binary(
                at, ["train.bin"], "test.bin", 2, "fine_label_names.txt", 100
            ),
            partial(published.cifar_python, name="CIFAR100"),
        ],
        label="fine_label",
    ),
    "svhn": NamedImages(
        "ufldl-stanford/svhn",
        "train_32x32.mat and test_32x32.mat",
        ["svhn"],
        [published.svhn],
        subset="cropped_digits",
    ),
    "cinic10": NamedImages("flwrlabs/cinic10", "the unpacked archive", ["cinic10", "CINIC-10"]),
    "tiny-imagenet": NamedImages(
        "zh-plus/tiny-imagenet",
        "the unpacked archive",
        ["tiny-imagenet", "tiny-imagenet-200"],
        [published.tiny_imagenet],
    ),
}
