"""Compile a C file for this CPU on first use, and keep the library in the user's cache folder."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from kvpack.machine import cache_folder, cpu_features, write_whole

_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")


@functools.cache
def compiled(source: Path, *flags: str) -> ctypes.CDLL | None:
    """None if no compiler here can compile it. The headers beside the source count as part of it."""
    for compiler in _compilers():
        command = [*compiler, *_FLAGS, *flags, *shlex.split(os.environ.get("KVPACK_CFLAGS", ""))]
        with suppress(OSError, subprocess.SubprocessError):
            return _load(source, command)
    return None


def _compilers() -> list[list[str]]:
    """The machine's own is the quicker. Zig's comes with kvpack, for a machine that has none."""
    return [shlex.split(os.environ.get("CC") or "cc"), [sys.executable, "-m", "ziglang", "cc"]]


def _load(source: Path, command: list[str]) -> ctypes.CDLL:
    texts = [each.read_bytes() for each in (source, *sorted(source.parent.glob("*.h")))]
    # Machines with other CPUs may share a home folder, and must not load each other's libraries.
    cpu = cpu_features() or (platform.node(), platform.machine())
    name = f"{source.stem}-{hashlib.sha256(repr((texts, command, cpu)).encode()).hexdigest()[:32]}.so"
    kept = cache_folder() / "kernels" / name
    with suppress(OSError):  # It may not be there yet.
        if _is_private(kept.parent):
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, name)
        arguments = [*command, str(source), "-o", str(library), "-lm"]
        subprocess.run(arguments, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
        with suppress(OSError):  # Without a cache, each process compiles for itself.
            kept.parent.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(kept.parent):
                write_whole(kept, library.read_bytes(), 0o600)
                return ctypes.CDLL(str(kept))
        return ctypes.CDLL(str(library))


def _is_private(folder: Path) -> bool:
    """Whoever could write there could have their code run as this user."""
    status = folder.stat()
    return not status.st_mode & 0o022 and status.st_uid == os.geteuid()
