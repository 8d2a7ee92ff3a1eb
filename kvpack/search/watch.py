"""Tell at once whether any of many files has changed."""

import os
import stat
import sys
import weakref
from contextlib import suppress

from kvpack.format.container import Stamp, settled_stamp, stamp_of

ALWAYS_POLLED = 1000  # Looking at this many paths takes about 2 ms.
# On these every change passes through this machine's kernel, which is not so on a network drive.
_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


class Watch:
    """The stamps of all the paths that something was made from.

    Each check compares them all. Where there are many, Linux's inotify names the few that need to be compared. It
    queues an event before the write that caused it returns, so no change is missed.
    """

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp | None] = {}
        self._notifier: _Notifier | None = None
        self._has_tried = self._has_changed = False

    def look(self, path: str) -> Stamp | None:
        """Note a path, before it is read."""
        if path not in self._stamps:
            self._stamps[path] = settled_stamp(path)
            self._notifier, self._has_tried = None, False
        return self._stamps[path]

    def has_changed(self) -> bool:
        suspects = self._notifier.suspects() if self._notifier else None
        if not self._has_tried and len(self._stamps) > ALWAYS_POLLED and sys.platform == "linux":
            self._has_tried = True
            with suppress(OSError):  # The system allows only so many watches.
                self._notifier = _Notifier(list(self._stamps))
        stamps = self._stamps
        paths = stamps if suspects is None else filter(stamps.__contains__, suspects)
        self._has_changed = self._has_changed or any(stamp_of(path) != stamps[path] for path in paths)
        return self._has_changed


class _Notifier:
    def __init__(self, paths: list[str]) -> None:
        import psutil
        from inotify_simple import INotify, flags

        self._inotify, self._process = INotify(), os.getpid()
        weakref.finalize(self, self._inotify.close)
        self._lost = flags.Q_OVERFLOW | flags.UNMOUNT | flags.IGNORED
        changes = flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB  # A write through a mapping shows only on closing.
        changes |= flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        mounts = {each.mountpoint.rstrip("/") + "/": each.fstype for each in psutil.disk_partitions(all=True)}
        self._folders: dict[int, list[str]] = {}
        shared = []
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                status = os.lstat(path)
                if stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1):
                    shared.append(path)  # It can change under another name.
                if not stat.S_ISREG(status.st_mode) and os.path.isdir(path):
                    mount = max(filter(f"{os.path.realpath(path)}/".startswith, mounts), key=len, default="")
                    if mounts.get(mount) in _LOCAL:
                        self._folders.setdefault(self._inotify.add_watch(path, changes), []).append(path)
        watched = {path for each in self._folders.values() for path in each}
        unwatched = [path for path in paths if os.path.split(path)[0] not in watched]
        # Mounting a disk over a folder causes no event.
        self._polled = {*shared, *unwatched, *sorted(watched, key=len)[: ALWAYS_POLLED // 4]}

    def suspects(self) -> set[str] | None:
        """The paths that may have changed since the last call. None if any may have."""
        if os.getpid() != self._process:  # A forked process would take its parent's events.
            return None
        paths = set(self._polled)
        for event in self._inotify.read(timeout=0):
            if event.mask & self._lost:
                self._process = 0
                return None
            for folder in self._folders.get(event.wd, ()):
                paths |= {folder, os.path.join(folder, event.name)}  # noqa: PTH118
        return paths
