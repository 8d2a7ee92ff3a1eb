"""The passages' embeddings, kept in a file so that each text is embedded once. Like the index, it is only a cache."""

import hashlib
import os
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from operator import methodcaller
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvpack.errors import PackError
from kvpack.format.container import read_header
from kvpack.format.guard import Guard
from kvpack.format.provenance import decode_path
from kvpack.format.readers import OWNER
from kvpack.progress import Progress
from kvpack.search import models

CACHE_FOLDER = ".kvpack"
_CHUNK_TEXTS = 128
_SAVE_SECONDS = 60  # A long run that is stopped loses no more work than this.

Known = dict[int, NDArray[np.float16]]


def digest_of(text: str) -> int:
    """The number that a text's vector is kept under. Another model would give it another."""
    return int.from_bytes(hashlib.sha256(f"{models.EMBEDDERS}\n{text}".encode()).digest()[:7])


class Vectors:
    def __init__(self, path: Path | None, *, is_borrowed: bool = False, packs: Mapping[str, str] | None = None) -> None:
        """Without a path, or where it cannot be written, they last only as long as this object.

        A borrowed file belongs to a larger index, and is only read. packs is for a file that has no index on disk: the
        hash of each pack's text, by the pack's path from the file's folder.
        """
        self._path, self._is_borrowed, self._known, self._packs = path, is_borrowed, Known(), dict(packs or {})

    def keep_only(self, digests: Container[int]) -> None:
        stored = self._read()
        self._known = {digest: vector for digest, vector in (stored | self._known).items() if digest in digests}
        if stored.keys() - self._known.keys():
            self._write()

    def of(self, digests: Sequence[int], text_of: Callable[[int], str], progress: Progress) -> NDArray[np.float32]:
        """A row for each digest. text_of gives a row's text, if it has to be embedded. All others are forgotten."""
        self.keep_only(rows := {digest: row for row, digest in enumerate(digests)})
        missing, saved_at = [digest for digest in rows if digest not in self._known], time.monotonic()
        for start in range(0, len(missing), _CHUNK_TEXTS):
            progress("Indexing by meaning", start, len(missing))
            chunk = missing[start : start + _CHUNK_TEXTS]
            vectors = models.embed_passages([text_of(rows[digest]) for digest in chunk]).astype(np.float16)
            self._known.update(zip(chunk, vectors, strict=True))
            progress("Indexing by meaning", start + len(chunk), len(missing))
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                self._write()
                saved_at = time.monotonic()
        if missing:
            self._write()
        return np.array([self._known[digest] for digest in digests], dtype=np.float32)

    def _read(self) -> Known:
        if self._path is not None:
            with suppress(OSError, SafetensorError, KeyError, ValueError):
                stored = safetensors.numpy.load(self._path.read_bytes())
                if _checksum(stored["digests"], stored["vectors"]) == stored["checksum"].tobytes():
                    return dict(zip(stored["digests"].tolist(), stored["vectors"], strict=True))
        return {}

    def _write(self) -> None:
        if self._path is None or self._is_borrowed:
            return
        digests, vectors = np.array(list(self._known), dtype=np.int64), np.array(list(self._known.values()))
        checksum = np.frombuffer(_checksum(digests, vectors), dtype=np.uint8)
        data = safetensors.numpy.save(
            {"digests": digests, "vectors": vectors, "checksum": checksum}, self._packs or None
        )
        with suppress(OSError, PackError):
            make_cache_folder(self._path.parent)
            if self._path.is_symlink():  # A guard would write through it.
                self._path.unlink()
            Guard.begin(self._path).write(methodcaller("write", data), OWNER, lambda: True)


def make_cache_folder(folder: Path) -> None:
    """It holds text from packs that have different readers, so it is its owner's alone. Raises OSError if not ours."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} is someone else's.")
    OWNER.restrict(folder)


def remove_stale_vectors(folder: Path) -> None:
    """Remove the vectors of packs in this folder that were asked by their paths, once one has lost its text."""
    for path in (folder / CACHE_FOLDER).glob("vectors-*"):
        if not _is_of_present_packs(path):
            with suppress(OSError):
                path.unlink()


def _is_of_present_packs(path: Path) -> bool:
    try:
        with safe_open(path, "np") as file:
            packs = file.metadata() or {}
        sources = [(read_header(decode_path(name, path.parent)).source, sha256) for name, sha256 in packs.items()]
    except (OSError, SafetensorError, PackError):
        return False
    return bool(sources) and all(source.has_text and source.sha256 == sha256 for source, sha256 in sources)


def _checksum(digests: NDArray[np.generic], vectors: NDArray[np.generic]) -> bytes:
    return hashlib.sha256(f"{vectors.shape}{vectors.dtype}".encode() + digests.tobytes() + vectors.tobytes()).digest()
