"""A folder answers from what its documents say now, and what is removed is gone."""

import dataclasses
import json
import os
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvpack
from kvpack.search import models
from kvpack.serving.access import Names
from kvpack.sync import worker
from tests.sync.conftest import append, found, texts_in, write
from tests.tiny import TEXT

A = "packs/a.txt.safetensors"
FILES = {"docs/a.txt": "The fee is nine crowns.", "docs/z.txt": "Zebras graze."}


@pytest.fixture(params=[1000, 0], ids=["polled", "notified"])
def library(request, build, monkeypatch):
    """An open library of FILES, which looks for changes as a small one does, or as a large one."""
    monkeypatch.setattr("kvpack.search.catalogue.ALWAYS_POLLED", request.param, raising=False)
    write(FILES)
    build()
    library = kvpack.Library("packs")
    assert found("fee", library) == found("fee", library) == [FILES["docs/a.txt"]]
    return library


def as_another_user(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another").absolute()))


def test_an_edited_source_is_answered_from_its_present_text_until_it_is_built(library, build, loaded, monkeypatch):
    write({"docs/a.txt": (text := "The fee is five crowns.")})
    session, options = kvpack.Session(library, *loaded), {"max_new_tokens": 6, "focus": False}
    expected = kvpack.Session(kvpack.build(*loaded, text, ratio=1), *loaded).ask("Fee?", exact=True, **options).text

    def check():
        for answer in (session.ask("Fee?", **options), session.ask("Fee?", exact=True, **options)):
            assert (answer.text, answer.sources[0].passages[0].text) == (expected, text)
        assert session.ask("Fee?", **options).sources[0].is_pending and found("nine", library) == []

    check()
    fit = worker.fit_document
    monkeypatch.setattr(worker, "fit_document", lambda *a, **k: check() or fit(*a, **k))
    assert build()["a.txt"] == "built" and not library.search("five")[0].is_pending


def test_a_long_edited_source_is_read_in_parts_and_a_chat_over_it_is_saved(build, loaded):
    write({"docs/a.txt": TEXT})
    build(part_tokens=100)
    write({"docs/a.txt": f"{TEXT} Zebras graze. 斑马在河边吃草。"})
    for reader in (kvpack.Library("packs"), kvpack.load(A, follow=True)):
        chat = kvpack.Session(reader, *loaded).chat(max_new_tokens=2)
        assert chat.ask("Zebras?").sources[0].num_parts > 1
        chat.save("talk", force=True)
        kvpack.load("talk").verify(*loaded)
        assert "斑马".encode() in Path("talk").read_bytes()


def test_the_command_line_follows_a_pack_that_is_named(run):
    run("build", "doc.txt", "--ratio", 1)
    write({"doc.txt": "Zebras graze."})
    result = run("ask", "doc.txt.safetensors", "Zebras?", "--quote", "--json", "--max-new-tokens", 2)
    assert json.loads(result.out)["sources"][0]["passages"][0]["text"] == "Zebras graze."
    write({"doc.txt": ""})
    result = run("ask", "doc.txt.safetensors", "Zebras?")
    assert result.status == 1 and "is empty" in result.err
    assert run("verify", "doc.txt.safetensors", "--sources").status == 1
    Path("doc.txt").unlink()
    assert run("ask", "doc.txt.safetensors", "Who?", "--max-new-tokens", 2).status == 0


def test_appended_text_stays_beside_an_edited_source(library):
    append(A, "Children ride free.")
    write({"docs/a.txt": "The fee is five crowns."})
    assert found("children nine", library) == ["The fee is five crowns.\n\nChildren ride free."]


@pytest.mark.parametrize(
    "change", [Path.unlink, lambda path: path.write_text(" \n"), lambda path: path.write_bytes(b"\0\1")]
)
def test_a_source_that_is_gone_or_has_no_text_leaves_the_search_and_the_server(library, build, change):
    change(Path("docs/a.txt"))
    for _ in range(2):
        assert found("fee", library) == found("fee") == [] and list(library.withdrawn) == [Path(A)]
        assert list(Names(library, Path("packs")).all()) == ["library", "z.txt"]
        assert kvpack.check_sources([A])[Path(A)] in ("gone", "changed")
        build()
    write(FILES)
    assert found("fee", library) == [FILES["docs/a.txt"]]


def test_a_file_that_moves_to_another_scope_is_no_longer_served_in_the_first(build):
    write({"docs/public/a.txt": "The fee is nine.", "docs/hr/z.txt": "Zebras."})
    build()
    public = kvpack.Library("packs").within("packs/public")
    assert found("fee", public)
    Path("docs/public/a.txt").rename("docs/hr/a.txt").write_text("The fee is five.")
    assert found("fee", public) == []
    build()
    assert found("fee", public) == [] and found("fee") == ["The fee is five."]


def test_its_owner_can_ask_a_withdrawn_pack_and_keep_it(library, build, run):
    Path("docs/a.txt").unlink()
    assert found("fee", A) == [FILES["docs/a.txt"]]
    assert run("keep", A).status == 0 and build(prune=True) == {"z.txt": "unchanged"}
    assert found("fee", library) == [FILES["docs/a.txt"]]


def test_a_pack_without_text_does_not_answer_for_a_changed_source(build):
    write(FILES)
    build(keep_text=False)
    write({"docs/a.txt": "Other."})
    with pytest.raises(kvpack.PackError, match="changed"):
        kvpack.Library("packs").load(A)


def test_records_are_followed_one_by_one(build):
    write({"r.jsonl": '{"id": 1, "text": "Fee nine."}\n{"id": 2, "text": "Fee two."}\n{"id": 3, "text": "Fee six."}'})
    build("r.jsonl", records=True)
    write({"r.jsonl": '{"id": 1, "text": "Fee five."}\n{"id": 3, "text": "Fee six.", "team": "hr"}'})
    assert found("fee") == ["Fee five.", "Fee six."]
    assert kvpack.Library("packs").search("six")[0].fields == {"team": "hr"}


@pytest.mark.parametrize("is_mount_point", [False, True])
def test_packs_answer_while_their_source_disk_is_away(library, is_mount_point):
    Path("docs").rename("away")
    if is_mount_point:
        Path("docs").mkdir()
    assert found("fee", library) == [FILES["docs/a.txt"]]


@pytest.mark.parametrize("output", ["packs", "docs"])
def test_packs_that_were_shipped_without_their_sources_answer(build, output):
    write(FILES)
    build(output=output)
    shutil.copytree(output, f"shipped/{output}", ignore=shutil.ignore_patterns("*.txt"))
    assert found("fee", f"shipped/{output}") == [FILES["docs/a.txt"]]


@pytest.mark.parametrize("how", ["packs moved", "both moved", "both copied", "renamed and built"])
def test_sources_are_still_followed_after_a_move(build, how):
    write({"docs/a.txt": "Fee nine.", "docs/sub/b.txt": "Fee two."})
    build()
    source, output = {"packs moved": ("docs", "new/packs"), "renamed and built": ("new/docs", "packs")}.get(
        how, ("new/docs", "new/packs")
    )
    for old, new in {("docs", source), ("packs", output)} - {("docs", "docs"), ("packs", "packs")}:
        (shutil.copytree if "copied" in how else os.renames)(old, new)
    Path(source, "sub/b.txt").unlink()
    if "built" in how:
        build(source, output)
    write({f"{source}/a.txt": "Fee five!"})
    assert found("fee", output) == ["Fee five!"]


@pytest.mark.parametrize("name", ["a.txt", "keys.db"])
def test_no_file_is_read_because_a_stranger_s_pack_names_it(library, build, name, monkeypatch):
    write({"home/key": "Fee hunter2.", "docs/keys.db": "Fee hunter2."})
    contents = kvpack.load(A)._contents
    file = msgspec.structs.replace(
        contents.header.source.file, path="../home/key" if name == "a.txt" else f"../docs/{name}"
    )
    header = msgspec.structs.replace(
        contents.header, source=msgspec.structs.replace(contents.header.source, name=name, file=file)
    )
    kvpack.Pack(dataclasses.replace(contents, header=header)).save(planted := f"packs/{name}.safetensors")
    opened, own = [], open
    monkeypatch.setattr("builtins.open", lambda path, *a, **k: opened.append(str(path)) or own(path, *a, **k))
    kvpack.check_sources([planted])
    build()
    assert found("hunter2", library) == [] and not [path for path in opened if "key" in Path(path).name[:4]]


def test_a_stranger_s_ledger_withdraws_packs_but_leads_to_no_file(library, monkeypatch):
    as_another_user(monkeypatch)
    assert found("fee") == [FILES["docs/a.txt"]] and kvpack.check_sources([A]) == {Path(A): "unchecked"}
    write({"docs/a.txt": "The fee is five crowns."})
    Path("docs/z.txt").unlink()
    assert found("fee zebras") == [] and len(kvpack.Library("packs").withdrawn) == 2


def test_a_damaged_ledger_stops_its_packs_until_a_build(library, build):
    write({"packs/.kvpack-sources": "{"})
    assert found("fee", library) == [] and "Build the folder again" in library.withdrawn[Path(A)]
    assert set(build().values()) == {"unchanged"} and found("fee", library)


def test_a_pack_overwritten_in_place_is_noticed_among_many(loaded, pack):
    Path("many").mkdir()
    kvpack.build(*loaded, "Filler.", ratio=1).save("filler")
    for number in range(1100):
        shutil.copyfile("filler", f"many/{number}.safetensors")
    pack.save("ferry")
    library = kvpack.Library("many")
    assert found("captain", library) == found("captain", library) == []
    shutil.copyfile("ferry", "many/7.safetensors")
    assert found("captain", library)


def holders(word):
    return [str(path) for path in Path("packs").rglob("*") if path.is_file() and word in path.read_bytes().lower()]


@pytest.mark.parametrize("how", ["prune", "no text", "edit", "by hand"])
def test_text_that_is_removed_is_in_no_file(build, how):
    write({"docs/a.txt": "The qzxvword is nine.", **{f"docs/{number}.txt": f"Zebra {number}." for number in range(3)}})
    build()
    assert found("qzxvword") and len(holders(b"qzxv")) > 1
    if how in ("prune", "by hand"):
        Path("docs/a.txt").unlink()
    elif how == "edit":
        write({"docs/a.txt": "Other."})
    if how == "by hand":
        Path(A).unlink()
        found("zebra")
    else:
        build(prune=True, **{"keep_text": False, "include": ["a.txt"]} if how == "no text" else {})
    assert holders(b"qzxv") == [] and len(found("zebra")) == 3


def test_vectors_go_with_their_pack(build, monkeypatch):
    monkeypatch.setattr(models, "load_models", lambda *_: None)
    monkeypatch.setattr(models, "is_common", lambda *_, **__: True)
    monkeypatch.setattr(models, "embed_passages", lambda _, texts: np.ones((len(texts), 4), np.float32))
    monkeypatch.setattr(models, "embed_query", lambda *_: np.ones(4, np.float32))
    monkeypatch.setattr("kvpack.ask.pack._MAX_UNSAVED_TOKENS", 0)
    write(FILES)
    build()
    for reader in (kvpack.Library("packs"), kvpack.load(A)):
        reader.search("fee nine crowns", retriever="hybrid")
    files = sorted(Path("packs/.kvpack").glob("vectors*"))
    assert [path.stat().st_mode & 0o077 for path in files] == [0, 0]
    Path("docs/a.txt").unlink()
    build(prune=True)
    assert len(safetensors.numpy.load_file(files[0])["digests"]) == 1 and not files[1].exists()


NAMES = st.sampled_from(["a.txt", "b.txt", "hr/a.txt", "hr/c.txt"])
ACTIONS = [
    "write",
    "write",
    "empty",
    "move",
    "delete",
    "append",
    "ignore",
    "exclude",
    "build",
    "build",
    "force",
    "prune",
]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(steps=st.lists(st.tuples(st.sampled_from(ACTIONS), NAMES, NAMES), min_size=10, max_size=16))
@pytest.mark.slow
def test_whatever_happens_answers_come_from_the_folder_and_no_only_copy_is_lost(steps, build, loaded):
    """Each text is one word. A pack's word may go when its file is written anew and built, or is pruned."""
    with chdir(tempfile.mkdtemp(dir=".")):
        write({"docs/a.txt": "fee a", "docs/hr/c.txt": "fee c"})
        build()
        session = kvpack.Session(kvpack.Library("packs"), *loaded)
        appended, left_out = set(), set()
        for number, (action, name, other) in enumerate(steps):
            file, before = Path("docs", name), texts_in("packs")
            with suppress(FileNotFoundError, kvpack.KvpackError):
                if action in ("write", "empty"):
                    file.write_text(f"fee w{number}" if action == "write" else "")
                elif action == "move":
                    file.rename(Path("docs", other))
                elif action == "delete":
                    file.unlink()
                elif action == "append":
                    append(f"packs/{name}.safetensors", f"added{number}")
                    appended.add(f"added{number}")
                elif action == "ignore":
                    with Path("docs/.gitignore").open("a") as ignored:
                        print(f"/{name}", file=ignored)
                    left_out.add(name)
                elif action == "exclude":
                    left_out |= {name, f"hr/{name}"}
                    build(exclude=[name])
                else:
                    build(force=action == "force", prune=action == "prune")
            present = {str(path.relative_to("docs")): path.read_text() for path in Path("docs").rglob("*.txt")}
            allowed = {name: set(text.split()) for name, text in present.items() if text and name not in left_out}
            after = texts_in("packs")

            answer = session.ask("fee?", top_k=4, max_new_tokens=2)
            shown = [
                (each.name, passage.text)
                for each in (*session.search("fee"), *answer.sources)
                for passage in each.passages
            ]
            for own, text in (*shown, *((each.name, each.passage.text) for each in answer.citations)):
                assert set(text.split()) - appended == allowed.get(own)
            assert {own for own, _ in shown} == allowed.keys() & after.keys()

            kept = {word for text in (*after.values(), *present.values()) for word in text.split()}
            for own, text in before.items():
                if lost := set(text.split()) - kept:
                    assert not lost & appended and (own in allowed or action == "prune")
