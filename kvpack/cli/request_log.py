"""Write the server's log, a line of JSON for each request."""

import json
import os
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvpack.errors import OptionError
from kvpack.format.readers import OWNER

_MAX_WAITING = 10_000


class RequestLog:
    """A thread of its own writes, so that a full pipe or a slow disk stalls no request. Lines are then dropped."""

    def __init__(self, path: str | None) -> None:
        """Without a path it goes to standard error."""
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._file = None if path is None else os.open(path, flags, 0o600)
            if path is not None and os.path.isfile(path) and not Path(path).is_symlink():  # /dev/stdout is a link.
                OWNER.restrict(Path(path))
        except OSError as error:
            raise OptionError(f"Cannot write the log {path}: {error.strerror}. Choose another file.") from error
        self._lines: queue.Queue[bytes | None] = queue.Queue(_MAX_WAITING)
        self._writer = threading.Thread(target=self._write, name="kvpack-log", daemon=True)
        self._writer.start()

    def add(self, record: dict[str, Any]) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{json.dumps(record)}\n".encode())

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(2)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError, ValueError):
                os.write(sys.stderr.fileno() if self._file is None else self._file, line)
        if self._file is not None:
            os.close(self._file)
