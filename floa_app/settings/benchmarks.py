"""The data sets that go by a name. A run on one of them has the papers' defaults."""

import re

IMAGE_BENCHMARKS = (
    "mnist",
    "fashion-mnist",
    "cifar10",
    "cifar100",
    "svhn",
    "cinic10",
    "tiny-imagenet",
)
TABLE_BENCHMARKS = ("adult", "shuttle", "energy", "sports", "uav")
BENCHMARKS = ("digits", *IMAGE_BENCHMARKS, *TABLE_BENCHMARKS)

_SPELLINGS = {name.replace("-", ""): name for name in BENCHMARKS}


def canonical_name(dataset: str) -> str | None:
    """The benchmark that is meant, in any spelling: CIFAR-10, cifar_10 or cifar10."""
    return _SPELLINGS.get(re.sub(r"[-_ ]", "", dataset.lower()))
