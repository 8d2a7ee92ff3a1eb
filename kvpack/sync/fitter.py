"""Fit single parts in a second process, which can be stopped at once for a question, and whose memory can be freed."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvpack.engines.models import ModelSpec
from kvpack.errors import KvpackError, ModelError, as_failure
from kvpack.format.header import Header, PartInfo

if TYPE_CHECKING:
    from kvpack.format.tensors import PartTensors

NICENESS = 19  # Packing gets only the time that other programs leave, and so next to none while all cores are busy.
_START = "import os, sys; os.nice({}); sys.path[:] = sys.argv[1:]; import kvpack.sync.fitter as own; own.work()"


class Fitter:
    """One thread fits, and any may pause or close. The process only reads, so it can be killed at any time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_paused, self._is_closed = threading.Lock(), False, False

    def fit(self, spec: ModelSpec, path: Path, index: int) -> "tuple[Header, PartInfo, PartTensors]":
        with self._lock:
            if self._process is None and not self._is_closed:
                # In a group of its own it gets no Ctrl-C, and the system ends it if the server dies while it is paused.
                command, pipe = [sys.executable, "-c", _START.format(NICENESS), *sys.path], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
                self._process.send_signal(signal.SIGSTOP if self._is_paused else signal.SIGCONT)
            process = self._process
        try:
            assert process and process.stdin and process.stdout
            pickle.dump((spec, path, index), process.stdin)
            process.stdin.flush()
            outcome = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, AssertionError, pickle.UnpicklingError) as error:
            self.rest()
            raise ModelError("The process that packs has ended, perhaps for lack of memory.") from error
        if isinstance(outcome, KvpackError):
            raise outcome
        return outcome

    def pause(self, is_paused: bool) -> None:
        with self._lock:
            self._is_paused = is_paused
            if self._process is not None:
                self._process.send_signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

    def rest(self, *, for_good: bool = False) -> None:
        """End the process. The next fit starts another."""
        with self._lock:
            process, self._process, self._is_closed = self._process, None, self._is_closed or for_good
        if process is not None:
            with suppress(OSError), process:
                process.kill()


def work() -> None:
    """The second process. It ends when its input does."""
    with suppress(OSError):  # If memory runs out, Linux should end this process and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    replies, worker = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)  # What a library prints must not get among the replies.
    logging.disable(logging.WARNING)
    import transformers

    from kvpack.sync.worker import Worker

    transformers.logging.disable_progress_bar()
    with suppress(EOFError, BrokenPipeError):
        while True:
            spec, path, index = pickle.load(sys.stdin.buffer)
            outcome: object
            try:
                worker = worker or Worker(spec)
                outcome = worker.fit_stored(path, index)
            except Exception as error:
                if (outcome := as_failure(error)) is None:
                    raise
            pickle.dump(outcome, replies)
            replies.flush()
    os._exit(0)
