"""The warm process. It runs one command at a time, on the standard streams of a client from warm.py."""

import io
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any, BinaryIO

from kvpack.cli import warm


def serve() -> None:
    try:
        listener, key = socket.socket(fileno=os.dup(0)), None
        listener.settimeout(warm.idle_seconds())
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Its starter may have ignored Ctrl-C.
        while True:
            with listener.accept()[0] as connection:
                if not warm.is_same_user(connection):
                    continue
                theirs = connection.recv(warm.KEY_BYTES)
                if theirs != (key := key or theirs) or not _serve_command(connection):
                    os._exit(0)  # With the connection still open, the client sees it close once the memory is free.
    finally:
        os._exit(0)  # Nothing needs saving, and unloading the libraries is slow.


def _serve_command(connection: socket.socket) -> bool:
    """Returns whether the process is worth keeping."""
    connection.send(warm.READY)
    streams, orders = socket.recv_fds(connection, 1, 3)[1], connection.makefile("rb")
    arguments, folder, variables, flushes_lines = json.loads(orders.readline())
    has_ended = threading.Event()
    watcher = _watch(orders, has_ended)
    os.chdir(folder)
    for name in warm.terminal_variables():
        del os.environ[name]
    os.environ.update(variables)
    _replace_streams(streams)
    output = io.BufferedWriter(_Output(connection))
    sys.stdout = io.TextIOWrapper(output, sys.stdout.encoding, sys.stdout.errors, line_buffering=flushes_lines)

    from kvpack.cli import held, verbs

    status, is_sound = 0, True
    try:
        verbs.run(arguments)
    except SystemExit as stop:
        status = int(stop.code or 0)
        is_sound = status != 128 + signal.SIGINT  # An interrupt can leave an import or a cache half done.
    except Exception:
        sys.excepthook(*sys.exc_info())
        status, is_sound = 1, False

    # The reader of a pipe waits until every copy of it is closed.
    _replace_streams([os.open(os.devnull, os.O_RDWR) for _ in streams])
    sys.stdout.flush()  # What could not be written must not reach the next client.
    sys.stderr.flush()
    os.chdir("/")
    has_ended.set()
    connection.send(b"%s%d" % (warm.STATUS, status))
    connection.shutdown(socket.SHUT_RDWR)
    watcher.join()
    return is_sound and bool(held.latest)


def _replace_streams(files: list[int]) -> None:
    for number, file in enumerate(files):
        os.dup2(file, number)
        os.close(file)


def _watch(orders: BinaryIO, has_ended: threading.Event) -> threading.Thread:
    """Start a thread that passes on Ctrl-C and Ctrl-Z, and ends the process if the client is killed."""
    may_run, main = threading.Event(), threading.get_ident()
    signal.signal(signal.SIGUSR1, lambda *_: may_run.wait())

    def watch() -> None:
        with orders, suppress(OSError):
            while order := orders.read(1):
                if order == warm.PAUSE:
                    may_run.clear()
                    signal.pthread_kill(main, signal.SIGUSR1)
                    continue
                may_run.set()
                if order == warm.INTERRUPT:
                    signal.pthread_kill(main, signal.SIGINT)
        if not has_ended.is_set():
            os._exit(1)
        may_run.set()

    (thread := threading.Thread(target=watch, name="kvpack-client", daemon=True)).start()
    return thread


class _Output(io.FileIO):
    """Standard output. Before its first bytes, it tells the client that the command can no longer be run again."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(1, "w", closefd=False)
        self._untold = [connection]

    def write(self, data: Any) -> int:
        if self._untold:
            self._untold.pop().send(warm.WRITING)
        return super().write(data)
