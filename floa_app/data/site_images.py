"""Sites that each have a folder of images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from floa_app.data.cache import fingerprint, training_images
from floa_app.data.decoding import Decoder
from floa_app.data.examples import Data
from floa_app.data.folders import labelled_paths, read_classes, subfolders
from floa_app.data.images import Images
from floa_app.data.names import folded
from floa_app.data.site_files import SiteFiles
from floa_app.settings.model import Settings


def load_site_images(
    settings: Settings, files: SiteFiles, stored: Mapping[str, Any] | None = None
) -> Data:
    """`stored` is the description of a run that resumes."""
    folders = [Path(str(part.path)) for part in files.parts]
    spelt = [child.name for folder in folders for child in subfolders(folder)]
    classes = sorted({folded(name): name for name in reversed(spelt)}.values())
    paths, labels = zip(*(labelled_paths(folder, classes) for folder in folders), strict=True)
    division = files.divide(list(map(len, labels)), targets := np.concatenate(labels), settings)
    test = [Path(str(settings.data.test_dataset))] if settings.data.test_dataset else []

    def decode(decoder: Decoder) -> Images:
        pixels = decoder.decode([path for own in paths for path in own])
        train, held = ((pixels[rows], targets[rows]) for rows in (division.kept, division.held))
        return Images.of(train, read_classes(test[0], classes, decoder) if test else held, classes)

    key = "sites", fingerprint([*folders, *test]), settings.data.test_sites
    return training_images(key, decode, settings.data.image_size or 0, stored).at_sites(
        division.sites
    )
