"""Image data sets from the Hugging Face hub, or from a copy of one's repository."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from floa_app.data.decoding import Decoder
from floa_app.data.folders import TEST_NAMES
from floa_app.data.images import Images, Pair
from floa_app.support.errors import InputError, blame, unknown


def read_hub(repository: str, subset: str, label: str, decoder: Decoder) -> Images:
    import datasets
    from flwr_datasets import FederatedDataset
    from flwr_datasets.common import telemetry

    # Both would report the data set's name to a third party.
    telemetry.FLWR_TELEMETRY_ENABLED, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = "0", False
    source = FederatedDataset(
        dataset=repository, subset=subset or None, partitioners={}, shuffle=False
    )
    with blame(f"cannot load {repository!r} from the hub (without a network, set data-dir)"):
        train = source.load_split("train")
    features = train.features
    image = _only("image", [n for n, f in features.items() if isinstance(f, datasets.Image)])
    feature = features[image]
    if not label:
        labels = [n for n, f in features.items() if isinstance(f, datasets.ClassLabel)]
        label = "label" if "label" in features else _only("label", labels)
    if label not in features:
        raise unknown("label column", label, features)
    named = isinstance(features[label], datasets.ClassLabel)
    values = list(range(features[label].num_classes)) if named else sorted(set(train[label]))
    numbers = {value: number for number, value in enumerate(values)}

    def read(split: Any) -> Pair:
        if strangers := set(split[label]) - numbers.keys():
            raise InputError(f"the test split has a label that training lacks: {strangers.pop()!r}")
        files = split.select_columns(image).cast_column(image, datasets.Image(decode=False))
        images = decoder.decode(range(len(split)), lambda row: _opened(files[row][image], feature))
        return images, np.array([numbers[value] for value in split[label]])

    test = _labelled_test_split(source, label)
    classes = features[label].names if named else [str(value) for value in values]
    return Images.of(read(train), None if test is None else read(test), classes)


def _opened(file: dict[str, Any], feature: Any) -> Image.Image:
    """Not yet decoded where that is possible, since decoding would cut 16-bit colours to 8."""
    if feature.mode or not (file["bytes"] or Path(file["path"]).is_file()):
        return feature.decode_example(file)
    return Image.open(BytesIO(file["bytes"]) if file["bytes"] else file["path"])


def _labelled_test_split(source: Any, label: str) -> Any:
    for name in TEST_NAMES:
        try:
            split = source.load_split(name)
        except ValueError:
            continue
        if set(split[label]) != {-1}:  # the hub's mark for labels that are kept secret
            return split
    return None


def _only(kind: str, columns: list[str]) -> str:
    if len(columns) != 1:
        hint = "; name one with the setting label" if kind == "label" else ""
        raise InputError(f"expected one {kind} column, and found {columns or 'none'}{hint}")
    return columns[0]
