"""The memory, cores and caches that this process may use. A container has less than its machine."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# The files of the limit and the usage, and the entry for cached files that could be dropped: in version 2, and in 1.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_memory() -> int:
    import psutil

    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _groups())]))


def total_memory() -> int:
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _groups())])


def cpu_features() -> list[str]:
    """The CPU's sets of instructions. Only Linux tells them."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].split() for line in lines if line.startswith(("flags", "Features"))), [])
    return []


def num_cores() -> int:
    import joblib

    return joblib.cpu_count()  # It honours a container's quota, and the cores that the process is pinned to.


def num_threads() -> int:
    """The threads for a library that does not read OMP_NUM_THREADS itself."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdecimal() else num_cores()


def cache_folder() -> Path:
    """For files that kvpack can make again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvpack")  # noqa: PTH111


def state_folder() -> Path:
    """For files that kvpack cannot make again. It may not exist yet."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "kvpack")  # noqa: PTH111


def write_whole(path: Path, data: bytes | memoryview, mode: int = 0o666) -> None:
    """Write a file of the cache, in a folder that exists. Another process sees all of it or none of it."""
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def hub_snapshots(repository: str, revision: str | None, cache: str | None = None) -> Iterator[Path]:
    """A repository's folders in the hub's cache: that of the revision, or else that of main and then all others.

    huggingface_hub's own look-up imports its HTTP client, which takes a fifth of a second.
    """
    from huggingface_hub import constants

    folder, commit = Path(cache or constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}"), revision
    with suppress(OSError, ValueError):
        commit = (folder / "refs" / (revision or "main")).read_text().strip()
    with suppress(OSError, ValueError):
        found = sorted(folder.joinpath("snapshots").iterdir(), key=lambda each: (each.name != commit, each.name))
        yield from (each for each in found if revision is None or each.name == commit)


def import_onnxruntime() -> Any:
    """ONNX Runtime reports to Microsoft from the moment that it is imported, unless this variable forbids it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def _groups() -> Iterator[tuple[int, int]]:
    """The limit and the usage of this process's control group, and of each group above it."""
    paths = {}
    with suppress(OSError, ValueError):
        paths = {kind: path for _, kind, path in (line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines())}
    for kind, limit, usage, cached in _MEMORY_FILES:
        own = Path(paths.get(kind, "/").lstrip("/"))
        for folder in (CGROUPS / kind / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # A group without a limit says "max".
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = (
                    int((folder / usage).read_text())
                    - int(counts.get(cached, 0))
                    - int(counts.get(cached.replace("inactive", "active"), 0))
                )
                yield int((folder / limit).read_text()), used
