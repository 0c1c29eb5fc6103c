"""A model's files: a folder of the user's, or one revision of a repository on the hub.

The libraries are only ever given the folder, so that this download is all that the hub sees.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from floa_app.support.errors import InputError, describe

CONFIG = "config.json"
CARD = "README.md"

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.tokenizer"]
_WEIGHTS = ["model*.safetensors"]
_NEVER = ["*/*", "adapter_config.json"]  # which would name another repository
_IN_A_SUBFOLDER = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OF_THE_SAVING = "transformers_version", "_name_or_path"


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    revision: str = ""
    """The hub's commit. Empty for a folder of the user's."""
    is_online: bool = False

    def fetch_weights(self) -> None:
        """They come last, so that a model that is refused need not be downloaded."""
        if self.is_online:
            _download(self.name, self.revision, _WEIGHTS, _NEVER)

    def fetch(self, name: str) -> Path:
        """The path of a file in a subfolder, which is downloaded only now that it is needed."""
        if not _IN_A_SUBFOLDER.fullmatch(name):  # the name comes from a downloaded file
            raise InputError(f"{name!r} is not in a subfolder of the model")
        if not (path := self.folder / name).exists() and self.is_online:
            _download(self.name, self.revision, [name], [])
        if not path.exists():
            is_offline = self.revision and not self.is_online
            raise InputError(
                f"{name} was never downloaded, and the hub cannot serve it now"
                if is_offline
                else f"{name} is missing"
            )
        return path

    def digests(self, files: Iterable[str]) -> dict[str, str]:
        """Of those that exist. Line endings and the layout of JSON make no difference."""
        found = [name for name in sorted(set(files)) if (self.folder / name).exists()]
        return {name: hashlib.sha256(_content(self.folder / name)).hexdigest() for name in found}


def locate(spelt: str, stored_revision: str = "", owner: str = "") -> Source:
    """`spelt` is a folder, NAME or NAME@REVISION. `owner` is that of a NAME without one."""
    if Path(spelt).is_dir():
        return Source(spelt, Path(spelt).absolute())
    name, at, revision = spelt.partition("@")
    if at and not revision:
        raise InputError("a branch, tag or commit must follow the @")
    if at and Path(name).is_dir():
        raise InputError(f"{name} is a folder, and only a model on the hub has revisions")
    name = f"{owner}/{name}" if owner and "/" not in name else name
    return _on_hub(name, stored_revision or revision or "main")


@cache  # so that a branch means one commit for as long as the process lives
def _on_hub(name: str, revision: str) -> Source:
    if not (trouble := _trouble(name, revision)):
        folder = _download(name, revision, [CARD, *_SMALL_FILES], _NEVER)
    elif isinstance(config := try_to_load_from_cache(name, CONFIG, revision=revision), str):
        folder = Path(config).parent
    else:
        what = "it" if revision == "main" else f"its revision {revision}"
        raise InputError(f"no folder has that name, {what} was never downloaded, and {trouble}")
    return Source(name, folder, folder.name, is_online=not trouble)


def _trouble(name: str, revision: str) -> str:
    """Why the hub cannot serve it. Asks once, since a download retries for half a minute."""
    try:
        with _quietly():
            get_hf_file_metadata(hf_hub_url(name, CONFIG, revision=revision))
    except HFValidationError:
        raise InputError("it is neither a folder nor a name on the hub") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        lacks = "has no such model or revision, or none that you may read"
        return f"the hub {lacks if status < 500 else 'is failing'} (HTTP {status})"
    except Exception as error:  # its HTTP library, and so the type, depends on the version
        return f"the hub cannot be reached ({describe(error)})"
    return ""


def _download(name: str, revision: str, files: list[str], never: list[str]) -> Path:
    with _quietly():
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns=never)
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Without telemetry or progress bars; only for a while, as this may be a user's notebook."""
    with patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True), ExitStack() as undo:
        if not are_progress_bars_disabled():
            undo.callback(enable_progress_bars)
            disable_progress_bars()
        yield


def _content(path: Path) -> bytes:
    if path.suffix == ".safetensors":
        return path.read_bytes()
    if path.suffix != ".json":
        return path.read_bytes().replace(b"\r\n", b"\n")
    content = json.loads(path.read_bytes())
    if path.name == CONFIG:
        content = {k: v for k, v in content.items() if k not in _OF_THE_SAVING}
    return json.dumps(content, sort_keys=True).encode()
