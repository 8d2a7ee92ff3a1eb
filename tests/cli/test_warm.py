"""The warm process. Most tests search by words, which starts quickly. A named pipe holds a command in mid-run."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import kvpack
from kvpack.cli import held, verbs, warm
from tests.tiny import TEXT, tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The tests find the process through /proc.")

SEARCH = ("search", "ferry.safetensors", "captain")
WAITING = ("ask", "ferry.safetensors", "--questions", "pipe")


def warm_processes():
    """Those of this test, which has a runtime folder of its own."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if warm._START in process.cmdline() and process.environ().get("TEST_FOLDER") == os.environ["TEST_FOLDER"]:
                found.append(process)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start(*arguments, **options):
    options = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    } | options
    return subprocess.Popen([sys.executable, "-P", "-m", "kvpack", *map(str, arguments)], **options)


def outcome(status, out, err):
    return status, out, err.replace("Indexing...\n", "")  # A warm process indexes a pack only once.


def finish(process, text=None):
    """This returns only once no process holds the pipes."""
    out, err = process.communicate(text, timeout=120)
    return outcome(process.returncode, out, err)


def cli(*arguments, **variables):
    return finish(start(*arguments, env=os.environ | variables))


@pytest.fixture
def runtime(monkeypatch, tmp_path, pack_path):
    """The folder of the socket. tmp_path is too long for one."""
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("XDG_RUNTIME_DIR", "TEST_FOLDER"):
            monkeypatch.setenv(name, folder)
        monkeypatch.setenv("PYTHONPATH", str(Path(kvpack.__file__).parents[1]))
        monkeypatch.delenv("KVPACK_KEEP_WARM")
        yield Path(folder, f"kvpack-{os.geteuid()}")
        for process in warm_processes():
            process.kill()
        wait_until(lambda: not warm_processes())


@pytest.fixture
def found(run, pack_path):
    """What the search gives without a warm process."""
    return outcome(*run(*SEARCH))


def test_commands_give_what_they_give_without_it_and_share_one_process(runtime, run):
    commands = [SEARCH, (*SEARCH, "--json"), ("search", "ferry.safetensors", "zeppelin"), ("search", "no", "Wh\udcff?")]
    commands += [(*SEARCH, "--top-k", "0"), ("ask", "--nonsense")]
    seen = set()
    for command, expected in [(command, outcome(*run(*command))) for command in commands]:
        assert cli(*command) == expected
        seen |= set(warm_processes())
    (process,) = seen
    assert "captain" not in str(process.cmdline()) and process.cwd() == "/"
    assert [path.is_socket() for path in runtime.iterdir()] == [True] and runtime.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_the_second_ask_loads_no_model_and_answers_the_same(runtime, model_folder):
    command = ("ask", "ferry.safetensors", "Who is the captain?", "-m", model_folder, "--max-new-tokens", "8")
    (status, out, err), second = cli(*command), cli(*command)
    assert status == 0 and out.strip() and second == (0, out, err.replace(f"Loading {model_folder}...\n", "")) != err
    assert "Loading" in err


def test_the_client_imports_none_of_the_slow_libraries(runtime, found):
    cli(*SEARCH, PYTHONPROFILEIMPORTTIME="1")
    _, out, err = cli(*SEARCH, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in err.splitlines()}
    assert out == found[1] and "socket" in imported and not imported & {"typer", "rich", "numpy", "msgspec"}


def test_each_command_has_its_own_folder_and_terminal(runtime, found, tokenizer):
    assert cli(*SEARCH) == found
    processes = warm_processes()
    Path("other").mkdir()
    kvpack.build(tiny_model(), tokenizer, "The captain is Osk.", ratio=1).save("other/ferry.safetensors")
    assert "Osk" in finish(start(*SEARCH, cwd="other"))[1]
    assert max(map(len, cli(*SEARCH, COLUMNS="40")[1].splitlines())) <= 40
    ours, theirs = pty.openpty()
    assert finish(start(*SEARCH, stdout=theirs, env=os.environ | {"TERM": "xterm", "NO_COLOR": ""}))[0] == 0
    assert b"\x1b[1m1. ferry.txt" in os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert cli(*SEARCH) == found and warm_processes() == processes


def test_a_failed_output_does_not_reach_the_next_command(runtime, found):
    with Path("/dev/full").open("w") as full:
        status, _, err = finish(start(*SEARCH, "--json", stdout=full))
    assert status == 1 and "Cannot write the output" in err and cli(*SEARCH) == found


def test_a_command_reads_its_own_input(runtime):
    assert "line 1" in finish(start(*WAITING[:-1], "-", stdin=subprocess.PIPE), "{")[2]
    reading, writing = os.pipe()
    os.write(writing, b"{"), os.close(writing)
    assert "line 1" in finish(start(*WAITING[:-1], f"/dev/fd/{reading}", pass_fds=[reading]))[2]
    os.close(reading)


@pytest.mark.parametrize("change", ["variable", "code", "package", "umask", "cores"])
def test_a_change_to_what_a_process_starts_with_changes_the_key(change, monkeypatch, tmp_path, request):
    for folder in ("kvpack/cli", "site-packages"):
        (tmp_path / folder).mkdir(parents=True)
    (code := tmp_path / "kvpack/cli/warm.py").touch()
    monkeypatch.setattr(warm, "__file__", str(code))
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    key = warm._key()
    monkeypatch.setenv("TERM_SESSION_ID", "another tab")
    assert warm._key() == key
    kvpack.format.files.settled_stamp(code)
    if change == "variable":
        monkeypatch.setenv("SOME_LIBRARY_DETERMINISTIC", "1")
    elif change == "code":
        code.write_text("pass")
    elif change == "package":
        (tmp_path / "site-packages/new").mkdir()
    elif change == "umask":
        old = os.umask(0o137)
        request.addfinalizer(lambda: os.umask(old))
    elif len(cores := os.sched_getaffinity(0)) > 1:
        os.sched_setaffinity(0, [min(cores)])
        request.addfinalizer(lambda: os.sched_setaffinity(0, cores))
    else:
        pytest.skip("needs two cores")
    assert warm._key() != key


def test_another_environment_replaces_the_process(runtime, found):
    cli(*SEARCH)
    (old,) = warm_processes()
    assert cli(*SEARCH, HF_HOME="elsewhere") == found
    (new,) = warm_processes()
    assert new != old


@pytest.mark.parametrize("way", ["stop", "off", "build"])
def test_it_is_stopped(way, runtime, run):
    cli(*SEARCH)
    assert warm_processes()
    if way == "off":
        assert cli(*SEARCH, KVPACK_KEEP_WARM="0")[0] == 0
    else:
        assert run(*["stop"] if way == "stop" else ["build", "missing.txt"]).status == (way == "build")
    assert not warm_processes()


def test_it_ends_when_it_is_idle_or_holds_nothing(runtime, found):
    assert cli(*SEARCH, KVPACK_KEEP_WARM="0.001") == found and (runtime / "socket").exists()
    wait_until(lambda: not warm_processes())
    assert cli("ask", "--help")[0] == 0
    wait_until(lambda: not warm_processes())


@pytest.mark.parametrize("minutes", ["soon", "-1", "nan", "1e30"])
def test_a_wrong_setting_is_reported(minutes, run, pack_path, monkeypatch):
    monkeypatch.setenv("KVPACK_KEEP_WARM", minutes)
    result = run(*SEARCH)
    assert result.status == 2 and "KVPACK_KEEP_WARM is a number of minutes" in result.err


@pytest.mark.parametrize("fault", ["missing", "shared", "long"])
def test_without_a_usable_folder_the_command_runs_in_its_own_process(fault, runtime, found):
    folder = runtime.parent / {"missing": "missing", "shared": "", "long": "x" * 120}[fault]
    if fault != "missing":
        (folder / runtime.name).mkdir(0o755 if fault == "shared" else 0o700, parents=True)
    assert cli(*SEARCH, XDG_RUNTIME_DIR=str(folder)) == found and not warm_processes()


def test_a_peer_of_another_user_is_told_apart(monkeypatch):
    one, other = warm.socket.socketpair()
    with one, other:
        assert warm.is_same_user(one)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not warm.is_same_user(one)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_process_that_does_not_answer_is_replaced(number, runtime, found):
    cli(*SEARCH)
    (old,) = warm_processes()
    old.send_signal(number)
    assert cli(*SEARCH) == found and len(set(warm_processes()) - {old}) == 1


def test_a_second_command_does_not_wait_for_the_first(runtime, found):
    first = start(*WAITING)
    with Path("pipe").open("w") as pipe:
        assert cli(*SEARCH) == found and len(warm_processes()) == 1
        pipe.write("{")
    assert "pipe, line 1" in finish(first)[2]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_ctrl_c_or_a_kill_ends_the_command(number, status, runtime):
    client = start(*WAITING, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    with Path("pipe").open("w"):
        client.send_signal(number)
        assert finish(client) == (status, "", "")
    wait_until(lambda: not warm_processes())


def test_a_command_goes_on_after_ctrl_z(runtime):
    client = start(*WAITING, process_group=0)
    with Path("pipe").open("w") as pipe:
        client.send_signal(signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(client.pid, os.WUNTRACED)[1])
        pipe.write("{")
    client.send_signal(signal.SIGCONT)
    assert "pipe, line 1" in finish(client)[2]


def test_after_a_crash_the_command_runs_in_its_own_process(runtime):
    client = start(*WAITING)
    with Path("pipe").open("w"):
        Path("pipe").unlink()
        Path("pipe").write_text("{")
        warm_processes()[0].kill()
        assert "pipe, line 1" in finish(client)[2]


def test_a_crash_after_some_output_is_an_error_and_repeats_nothing(runtime):
    import fcntl

    Path("packs").mkdir()
    for number in range(30):
        shutil.copy("ferry.safetensors", f"packs/{number}.safetensors")
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)  # The output does not fit, so the process waits in mid-output.
    client = start("search", "packs", "captain", "--json", "--top-k", "30", stdout=writing)
    os.close(writing)
    with os.fdopen(reading, "rb", buffering=0) as output:
        assert output.read(1) == b"["
        warm_processes()[0].kill()
        status, _, err = finish(client)
        assert status == 1 and "cut short" in err and len(output.read()) < 4096


@pytest.fixture
def again(run, capsys, model_folder):
    """Runs commands as a warm process does, on packs/doc.txt.safetensors, whose model is in the folder `model`."""
    shutil.copytree(model_folder, "model")
    Path("packs").mkdir()
    assert run("build", "doc.txt", "-o", "packs", "-m", "model", "--ratio", "1").status == 0

    def again(*arguments):
        with pytest.raises(SystemExit):
            verbs.run(["ask", *arguments, "--max-new-tokens", "2", "--explain"])
        return capsys.readouterr().err

    yield again
    held.latest.clear()


@pytest.mark.parametrize("path", ["packs", "packs/doc.txt.safetensors"])
def test_held_documents_follow_their_pack_and_their_source(again, path):
    def text():
        again(path, "Who is the captain?", "--top-k", "1")
        return held.latest["documents"][1].search("captain")[0].passages[0].text

    assert text() in TEXT
    documents, engine = held.latest["documents"][1], held.latest["session"][1].engine
    assert text() in TEXT and held.latest["documents"][1] is documents
    Path("doc.txt").write_text("The captain is Osk.")
    assert text() == "The captain is Osk."
    Path("new.txt").write_text("The captain is Bren.")
    kvpack.build_file("new.txt", "packs/doc.txt.safetensors", model="model", ratio=1, force=True)
    assert text() == "The captain is Bren." and held.latest["session"][1].engine is engine


def test_a_held_library_reports_to_the_present_command(again):
    assert "Indexing" in again("packs", "Who is the captain?") and "Indexing" not in again("packs", "Captain?")
    Path("doc.txt").write_text("The captain is Osk.")
    assert "Indexing" in again("packs", "Who is the captain?")


def test_a_changed_model_is_loaded_anew_once_the_old_one_is_freed(again, monkeypatch):
    asked = ("packs/doc.txt.safetensors", "Who is the captain?")
    assert "Loading" in again(*asked) and "Loading" not in again(*asked)
    assert "Loading" in again(*asked, "--device", "cpu")
    old, session = weakref.ref(held.latest["session"][1].model), kvpack.Session

    def start_session(*given, **named):
        assert old() is None
        return session(*given, **named)

    monkeypatch.setattr(kvpack, "Session", start_session)
    other = tiny_model()
    for weight in other.parameters():
        weight.data.neg_()
    other.save_pretrained("model")
    assert "other weights" in again(*asked, "--device", "cpu")
