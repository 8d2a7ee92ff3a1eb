"""What a server does for a folder of documents between questions: it reads changes, embeds passages and packs."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from kvpack.ask.library import Library
from kvpack.errors import KvpackError
from kvpack.format.files import SUFFIX
from kvpack.sync.packing import Packer
from kvpack.sync.shelf import Shelf

QUIET_SECONDS = 1  # A file that was written more recently may be only half there.
_READING_SECONDS = 3  # A long list of new files is read in turns, so that the first can be asked meanwhile.
_EMBEDDING_SECONDS = 10  # Embedding pauses this often, so that the packer can keep the folder within max_disk.
_RESCAN_SECONDS = 30  # A network drive sends no events.
_REST_SECONDS = 60  # After this long without work, the process that packs gives back its memory.
_log = logging.getLogger(__name__)


class Keeper:
    """Runs two threads: one reads the files that change, and the other embeds and packs."""

    def __init__(
        self,
        shelf: Shelf,
        libraries: Callable[[], list[Library]],
        max_disk: int | None,
        on_warning: Callable[[str], None],
        *,
        embeds: bool,
    ) -> None:
        """libraries gives the whole library, and then each key's."""
        self.shelf, self.packer, self.num_unembedded = shelf, Packer(shelf, max_disk), 0
        self._libraries, self._max_disk, self._on_warning, self._embeds = libraries, max_disk, on_warning, embeds
        self._stopping, self._has_news, self._is_idle = threading.Event(), threading.Event(), threading.Event()
        self._num_requests, self._warned, self._refreshing = 0, set[str](), threading.Lock()
        self._is_idle.set()

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [threading.Thread(target=self._keep_on, args=(work,)) for work in (self._watch, self._pack)]
        if self._embeds:  # A small folder is indexed whole before the first question.
            self.num_unembedded = self._libraries()[0].embed(partial(self._embeds_on, time.monotonic() + 5))
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            self._has_news.set()
            self.packer.fitter.rest(for_good=True)
            for thread in threads:
                thread.join()
            self.packer.save_heat()

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """Hold the upkeep back while a request lasts. Only the thread that serves HTTP calls this."""
        self._num_requests += 1
        self._is_idle.clear()
        self.packer.fitter.pause(True)
        try:
            yield
        finally:
            self._num_requests -= 1
            if not self._num_requests:
                self.packer.fitter.pause(False)
                self._is_idle.set()
                self._has_news.set()

    def _keep_on(self, work: Callable[[], None]) -> None:
        """No failure ends the upkeep. Each in a row doubles the pause before the next try."""
        pause = 0.5
        while not self._stopping.is_set():
            start = time.monotonic()
            try:
                work()
            except BaseException as error:  # A panic of a library in Rust is no Exception.
                if not isinstance(error, KvpackError | OSError):
                    _log.error("The upkeep of the folder failed", exc_info=error)
                elif not self._stopping.is_set():
                    self._warn(str(error))
                pause = 1 if time.monotonic() - start > _REST_SECONDS else min(2 * pause, _REST_SECONDS)
                self._stopping.wait(pause)

    def _watch(self) -> None:
        """Read changes until the folder is replaced or removed, which ends its events."""
        import watchfiles

        shelf, folder, due = self.shelf, self.shelf.folder, 0.0
        self._read()  # If the system has no watches left, each new try at least reads the folder.
        if not os.path.isdir(folder):
            self._stopping.wait(1)
            return
        inode = folder.stat().st_ino
        for changes in watchfiles.watch(
            folder,
            watch_filter=lambda _, path: not (path.endswith(SUFFIX) or "/.kvpack" in path),
            debounce=500,
            stop_event=self._stopping,
            rust_timeout=300,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            if not os.path.isdir(folder) or folder.stat().st_ino != inode:
                return
            if changes or shelf.waiting or time.monotonic() > due:
                start = time.monotonic()
                self._read()
                due = time.monotonic() + _RESCAN_SECONDS + 10 * (time.monotonic() - start)
                _ = shelf.worker  # The first new document should not wait for its libraries to be imported.

    def _read(self) -> None:
        known = self.shelf.failures
        self.shelf.update(_READING_SECONDS, quiet_seconds=QUIET_SECONDS)
        for name, cause in self.shelf.failures.items():
            if known.get(name) != cause:
                self._on_warning(cause)
        self._refresh()
        self._has_news.set()

    def _refresh(self) -> None:
        """Index what has changed now, so that the next question does not have to."""
        with self._refreshing:
            for library in self._libraries():
                library._forget_replaced()
                left = library.embed(lambda _: False) if self._embeds else 0
                self.num_unembedded = max(left, self.num_unembedded)

    def _pack(self) -> None:
        saved_at = worked_at = time.monotonic()
        while not self._stopping.is_set():
            self._has_news.clear()
            whole, *others = self._libraries()
            if self.num_unembedded:
                goes_on = partial(self._embeds_on, time.monotonic() + _EMBEDDING_SECONDS)
                self.num_unembedded = whole.embed(goes_on) or sum(each.embed(goes_on) for each in others)
            is_free = self._is_idle.is_set() and not (self.num_unembedded or self.shelf.waiting)
            if self.packer.step(whole.paths, may_fit=is_free):
                self._refresh()
                worked_at = time.monotonic()
            else:
                if self._max_disk and self.packer.usage()[0] > self._max_disk:
                    self._warn("the texts and their index alone take more than --max-disk. Allow more.")
                if is_free and time.monotonic() - worked_at > _REST_SECONDS:
                    self.packer.fitter.rest()
                self._has_news.wait(0 if self.num_unembedded else _RESCAN_SECONDS)
                self._stopping.wait(0.2)
            if time.monotonic() - saved_at > _REST_SECONDS:
                self.packer.save_heat()
                saved_at = time.monotonic()

    def _embeds_on(self, end: float, left: int) -> bool:
        """Whether to embed more. Searches need the embeddings, so a request only slows that down."""
        self._is_idle.wait(0.2)
        return time.monotonic() < end and not self._stopping.is_set()

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._on_warning(message)
