"""A round's updates on disk, once there are too many for the memory."""

import mmap
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

IN_MEMORY = 1 << 27
"""The bytes of a round that stay in memory."""

_FILE_SIZE = 1 << 30
_ALIGNMENT = 64


@dataclass
class _File:
    """It has no name, so it goes when its last tensor does, or the process."""

    handle: BinaryIO
    pages: mmap.mmap
    start: int
    """The address of its first byte."""
    used: int = 0


class Spool:
    """Its tensors are maps of files. Reading one brings it into memory, until `release`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: list[_File] = []
        self._seen = 0

    @property
    def is_used(self) -> bool:
        """Whether anything of this round is on disk."""
        return bool(self._files)

    def keep(self, tensors: Mapping[str, Tensor], at_once: bool = False) -> Mapping[str, Tensor]:
        """The same values. While there is room in memory, the very same mapping."""
        self._seen += sum(t.nbytes for t in tensors.values() if not self._holds(t))
        if self._seen <= IN_MEMORY and not at_once:
            return tensors
        return {name: t if self._holds(t) else self._write(t) for name, t in tensors.items()}

    def release(self) -> None:
        """Let go of the pages that have been read. The tensors stay valid."""
        for file in self._files:
            file.pages.madvise(mmap.MADV_DONTNEED)

    def clear(self) -> None:
        """Begin another round."""
        self._files, self._seen = [], 0

    def _holds(self, tensor: Tensor) -> bool:
        at = tensor.data_ptr()
        return not tensor.numel() or any(0 <= at - own.start < own.used for own in self._files)

    def _write(self, tensor: Tensor) -> Tensor:
        file = self._with_room(tensor.nbytes)
        offset, file.used = file.used, file.used + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        # Written, not assigned to the map, where a full disk would kill the process.
        file.handle.seek(offset)
        file.handle.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.handle.flush()
        flat = torch.frombuffer(file.pages, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        return flat.view(tensor.shape)

    def _with_room(self, size: int) -> _File:
        if not self._files or self._files[-1].used + size > len(self._files[-1].pages):
            self._folder.mkdir(parents=True, exist_ok=True)
            handle = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            handle.truncate(max(size, _FILE_SIZE))
            pages = mmap.mmap(handle.fileno(), 0)
            start = torch.frombuffer(pages, dtype=torch.uint8).data_ptr()
            self._files.append(_File(handle, pages, start))
            weakref.finalize(self._files[-1], handle.close)
        return self._files[-1]
