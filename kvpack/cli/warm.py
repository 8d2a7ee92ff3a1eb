"""Run ask and search in a warm process, which stays behind with the model loaded. This is the side of the client.

The client hands over its arguments and its three standard streams, and waits for the exit status. It imports only the
standard library, since all else is slow to import. Whatever fails here, the command runs in the client's own process.
"""

import hashlib
import json
import os
import re
import signal
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from kvpack.errors import OptionError

VERBS = ("ask", "search")
KEY_BYTES = 32
# The client sends its key, and gets READY. A warm process with another key ends instead, which is also how it is
# stopped. Then come the request, any of the client's signals, and the process's WRITING and exit status.
READY, WRITING, STATUS = b"r", b"w", b"s"
INTERRUPT, PAUSE, RESUME = b"i", b"p", b"c"

_DEFAULT_MINUTES, _MOST_MINUTES = 5, 10_000
_PATIENCE_SECONDS = 2
_HAS_SOCKETS = sys.platform in ("linux", "darwin") and hasattr(socket, "AF_UNIX")
# Such an argument may stand for one of the client's own files, as in `--questions <(...)`. And input that a warm
# process had read before a crash could not be read again.
_STREAM = re.compile(r"(^|=)(-$|/dev/(?!shm/)|/proc/)")
# A variable with one of these words in its name describes the shell or the terminal, and is set for each command. Any
# other may have been read when a library was imported, so changing it takes a new process.
_OF_TERMINAL = re.compile(
    r"^_$|(^|_)((OLD)?PWD|SHLVL|COLUMNS|LINES|(COLOR)?TERM|TERMINAL|TTY|COLOR|WINDOWID|PANE|SESSION|HISTORY|SSH)(_|$)"
)
_RIGHTS = re.compile(r"(?m)^(?:Umask|[UG]id|Groups|Cap\w+|NoNewPrivs|Seccomp|(?:Cpus|Mems)_allowed):.*")
_START = "import sys; sys.path[:] = sys.argv[1:]; from kvpack.cli.warm_process import serve; serve()"


def idle_seconds() -> float:
    text = os.environ.get("KVPACK_KEEP_WARM") or _DEFAULT_MINUTES
    with suppress(ValueError):
        if 0 <= float(text) <= _MOST_MINUTES:
            return 60 * float(text)
    raise OptionError(f"KVPACK_KEEP_WARM is a number of minutes, from 0 (off) to {_MOST_MINUTES}; got {text!r}.")


def run_command(arguments: list[str]) -> int | None:
    """The command's exit status, or None if it still has to be run."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    has_own_streams = None not in streams and streams == (sys.__stdin__, sys.__stdout__, sys.__stderr__)
    if not (_HAS_SOCKETS and has_own_streams and arguments and arguments[0] in VERBS):
        return None
    import fcntl

    with suppress(OSError, OptionError), ExitStack() as stack:
        if not idle_seconds():
            stop()
        elif not any(map(_STREAM.search, arguments)):
            path = _socket_path(create=True)
            stack.callback(os.close, lock := os.open(path.parent, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Waiting for another command could last for ever.
            key = _key()
            return _run(stack.enter_context(_greet(path, key) or _start(path, key)), arguments)
    return None


def stop() -> None:
    """End the warm process, and wait until its memory is free. A busy one ends after its command."""
    if _HAS_SOCKETS:
        with suppress(OSError):
            _greet(_socket_path(create=False), bytes(KEY_BYTES))


def is_same_user(connection: socket.socket) -> bool:
    """Linux's ucred and macOS's xucred both have the peer's user as their second field."""
    level, option = (socket.SOL_SOCKET, socket.SO_PEERCRED) if sys.platform == "linux" else (0, 1)
    return struct.unpack_from("II", connection.getsockopt(level, option, 128))[1] == os.geteuid()


def terminal_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _OF_TERMINAL.search(name)}


def _socket_path(*, create: bool) -> Path:
    folder = Path(os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("TMPDIR") or "/tmp", f"kvpack-{os.geteuid()}")
    if create:
        folder.mkdir(mode=0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private.")
    return folder / "socket"


def _key() -> bytes:
    """A hash of all that a process takes on as it starts: its code, its environment, its rights and its limits."""
    code = [path for path in Path(__file__).parents[1].rglob("*.*") if path.parent.name != "__pycache__"]
    # pip changes these folders when it installs or removes a package.
    code += [Path(each) for each in sys.path if each.endswith("-packages") and os.path.isdir(each)]
    facts: list[object] = [sys.executable, sys.version, sys.flags, sys.warnoptions, sys._xoptions, _import_path()]
    facts += sorted((path, path.stat().st_ctime_ns) for path in code)
    facts += [sorted(os.environ.items() - terminal_variables().items()), os.nice(0)]
    with suppress(OSError):  # Only Linux has these.
        own = Path("/proc/self")
        facts += [_RIGHTS.findall((own / "status").read_text()), (own / "limits").read_text()]
        facts += [(own / "cgroup").read_text(), sorted(each.readlink() for each in (own / "ns").iterdir())]
    return hashlib.sha256(ascii(facts).encode()).digest()


def _import_path() -> list[str]:
    return list(map(os.path.abspath, sys.path))


def _accepts(connection: socket.socket, key: bytes) -> bool:
    return is_same_user(connection) and connection.send(key) > 0 and connection.recv(1) == READY


def _greet(path: Path, key: bytes) -> socket.socket | None:
    """A connection to the warm process, if there is one, it has this key and it answers in time."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_PATIENCE_SECONDS)
    with suppress(OSError):
        connection.connect(str(path))
        if _accepts(connection, key):
            connection.settimeout(None)
            return connection
    connection.close()
    return None


def _start(path: Path, key: bytes) -> socket.socket:
    """Start a warm process, with the listening socket as its input. It takes the key of its first client.

    It is no fork, because `ps` would then show the first question for as long as it lives.
    """
    import subprocess

    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        (connection := socket.socket(socket.AF_UNIX)).connect(str(path))
        flags, null = subprocess._args_from_interpreter_flags(), subprocess.DEVNULL  # type: ignore[attr-defined]
        command = [sys.executable, *flags, "-c", _START, *_import_path()]
        subprocess.Popen(command, stdin=listener.fileno(), stdout=null, stderr=null, start_new_session=True)
    if not _accepts(connection, key):
        raise ConnectionError("The warm process did not start.")
    return connection


def _run(connection: socket.socket, arguments: list[str]) -> int | None:
    is_interrupted, reply = False, b""

    def forward(number: int, _: object) -> None:
        nonlocal is_interrupted
        with suppress(OSError):
            if number == signal.SIGINT:
                is_interrupted = True
                connection.send(INTERRUPT)
                return
            connection.send(PAUSE)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # This returns when the shell continues the job.
            signal.signal(number, forward)
            connection.send(RESUME)

    flushes_lines = any(getattr(sys.stdout, name) for name in ("line_buffering", "write_through"))
    request = json.dumps([arguments, str(Path.cwd()), terminal_variables(), flushes_lines])
    socket.send_fds(connection, [READY], [0, 1, 2])
    connection.sendall(f"{request}\n".encode())
    with ExitStack() as handlers, suppress(OSError):
        for number in (signal.SIGINT, signal.SIGTSTP):  # Any other signal ends the client, and so the warm process.
            if signal.getsignal(number) != signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, forward))
        while received := connection.recv(16):
            reply += received
    if status := reply.partition(STATUS)[2]:
        return int(status)
    if is_interrupted:
        return 128 + signal.SIGINT
    if not reply:
        return None
    with suppress(OSError):  # Running the command again would repeat a part of its output.
        os.write(2, b"\nError: The warm process ended during the command, so the output is cut short. Run it again.\n")
    return 1
