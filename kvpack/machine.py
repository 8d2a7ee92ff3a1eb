"""The memory and the cores that this process may use. In a container they are fewer than the machine's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# The files of the limit and the usage, and the entry for cached files that could be dropped: in version 2, and in 1.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _groups())]))


def total_memory() -> int:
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
