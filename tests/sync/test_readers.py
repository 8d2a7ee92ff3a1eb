"""Whatever holds a document's text is no more readable than the document."""

import os
import stat
from pathlib import Path

import pytest

import kvpack
from kvpack.cli.serve import RequestLog
from kvpack.compact import building
from kvpack.sync import worker
from tests.sync.conftest import write
from tests.tiny import TEXT

A = "packs/a.txt.safetensors"


@pytest.fixture(autouse=True)
def usual_umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    ("file", "folder", "expected"),
    [(0o644, 0o755, 0o644), (0o600, 0o755, 0o600), (0o644, 0o700, 0o600), (0o644, 0o750, 0o640)],
)
def test_a_pack_and_its_folder_have_the_readers_of_the_document_and_its_folder(build, file, folder, expected):
    write({"docs/hr/a.txt": "Pay.", "docs/b.txt": "Menu."})
    Path("docs/hr/a.txt").chmod(file)
    Path("docs/hr").chmod(folder)
    build()
    assert (mode("packs/hr/a.txt.safetensors"), mode("packs/hr")) == (expected, folder)
    assert (mode("packs/b.txt.safetensors"), mode("packs")) == (0o644, 0o755)
    assert mode(kvpack.build_file("docs/hr/a.txt", "one", ratio=1).path) == expected


def test_a_private_folder_gives_a_private_folder_of_packs_or_records(build):
    write({"docs/a.txt": "Pay.", "r.jsonl": '{"id": 1, "text": "One."}'})
    Path("docs").chmod(0o700)
    Path("r.jsonl").chmod(0o600)
    build()
    build("r.jsonl", None, records=True)
    assert [mode(each) for each in ("packs", A, "r.jsonl.packs", "r.jsonl.packs/1.safetensors")] == [0o700, 0o600] * 2


def test_a_group_reads_a_pack_only_if_it_is_the_document_s_group(build, monkeypatch):
    write({"docs/a.txt": "Pay."})
    Path("docs/a.txt").chmod(0o640)
    try:
        os.chown("docs/a.txt", -1, group := next(iter(set(os.getgroups()) - {os.getegid()}), 4321))
    except PermissionError:
        pytest.skip("This user has only one group.")
    build()
    assert (mode(A), Path(A).stat().st_gid) == (0o640, group)
    monkeypatch.setattr(os, "chown", lambda *_: None)
    build(output="other")
    assert mode("other/a.txt.safetensors") == 0o600


def test_a_locked_pack_stays_locked_and_a_build_locks_that_of_a_document_that_was_locked_since(build):
    write({"docs/a.txt": "Pay.", "docs/z.txt": "Leave."})
    build()
    Path(A).chmod(0o600)
    Path("docs/a.txt").rename("docs/b.txt")
    Path("docs/z.txt").chmod(0o600)
    assert build() == {"b.txt": "reused", "z.txt": "unchanged", "a.txt": "pruned"}
    write({"docs/b.txt": "More pay."})
    build()
    kvpack.build_file("packs/b.txt.safetensors", "copy", ratio=0.5)
    assert {mode(path) for path in ("copy", *kvpack.find_packs("packs"))} == {0o600}


def test_appending_a_private_file_locks_the_pack(build):
    write({"docs/a.txt": "Menu.", "secret": "Pay."})
    build()
    Path("secret").chmod(0o600)
    kvpack.append_file(A, "secret")
    assert mode(A) == 0o600


def test_the_index_is_its_owner_s_alone_even_if_it_was_open_before(build):
    write({"docs/a.txt": "Pay."})
    build()
    Path("packs/.kvpack").mkdir()
    assert kvpack.Library("packs").search("pay")
    assert [path for path in (Path("packs/.kvpack"), *Path("packs/.kvpack").rglob("*")) if mode(path) & 0o077] == []


@pytest.mark.parametrize("is_new", [False, True])
def test_unfinished_work_is_as_private_as_its_document(loaded, monkeypatch, is_new):
    write({"docs/a.txt": TEXT})
    if not is_new:
        kvpack.build_folder("docs", "packs", ratio=1, part_tokens=100)
    Path("docs/a.txt").chmod(0o600)
    own, modes = building._build_part, set()

    def fit(*arguments):
        modes.update(mode(path) for path in Path("packs").glob("*.safetensors" if is_new else ".*.unfinished"))
        return own(*arguments)

    monkeypatch.setattr(building, "_build_part", fit)
    monkeypatch.setattr(worker, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(worker, "SAVING_SHARE", 1e9)
    kvpack.build_folder("docs", "packs", ratio=1, part_tokens=120)
    assert modes == {0o600}


def test_text_from_no_file_a_chat_and_a_log_are_their_owner_s_alone(loaded, run, pack, monkeypatch):
    pack.save("saved")
    with Path("doc.txt").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        kvpack.build_file("-", "piped", ratio=1)
    chat = kvpack.Session(pack, *loaded).chat()
    chat.add("Who?", "Idra.")
    chat.save("talk")
    Path("log").touch()
    RequestLog("log").close()
    assert {mode(name) for name in ("saved", "piped", "talk", "log")} == {0o600}


@pytest.mark.parametrize("own", [0o600, 0o644])
def test_an_export_has_the_readers_of_its_pack(run, own):
    pytest.importorskip("gguf")
    Path("doc.txt").chmod(own)
    kvpack.build_file("doc.txt", ratio=1, portable=True)
    before = set(Path().iterdir())
    kvpack.export_file("doc.txt.safetensors", to="llama.cpp")
    assert [mode(path) for path in set(Path().iterdir()) - before] == [own, own]
