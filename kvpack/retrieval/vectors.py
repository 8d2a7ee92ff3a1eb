"""The passages' embeddings, kept in a file so that each text is embedded once. Like the index, it is only a cache."""

import hashlib
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from kvpack.progress import Progress
from kvpack.retrieval import models

_CHUNK_TEXTS = 128
_SAVE_SECONDS = 60  # A long run that is stopped loses no more work than this.

Known = dict[int, NDArray[np.float16]]


def digest_of(text: str) -> int:
    """The number that a text's vector is kept under. Another model would give it another."""
    return int.from_bytes(hashlib.sha256(f"{models.EMBEDDERS}\n{text}".encode()).digest()[:7])


class Vectors:
    def __init__(self, path: Path | None, *, is_borrowed: bool = False) -> None:
        """Without a path, or where it cannot be written, they last only as long as this object.

        A borrowed file belongs to a larger index, and is only read.
        """
        self._path, self._is_borrowed, self._known = path, is_borrowed, Known()

    def of(self, digests: Sequence[int], text_of: Callable[[int], str], progress: Progress) -> NDArray[np.float32]:
        """A row for each digest. text_of gives a row's text, if it has to be embedded. All others are forgotten."""
        stored, rows = self._read(), {digest: row for row, digest in enumerate(digests)}
        self._known = {digest: vector for digest, vector in (stored | self._known).items() if digest in rows}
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
        if stored.keys() != self._known.keys():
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
        draft = self._path.with_name(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(
                    safetensors.numpy.save({"digests": digests, "vectors": vectors, "checksum": checksum})
                )
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)


def _checksum(digests: NDArray[np.generic], vectors: NDArray[np.generic]) -> bytes:
    return hashlib.sha256(f"{vectors.shape}{vectors.dtype}".encode() + digests.tobytes() + vectors.tobytes()).digest()
