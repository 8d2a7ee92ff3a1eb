"""A folder of documents is asked from its text, and packed part by part."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import kvpack
from kvpack.ask.options import Options
from kvpack.ask.planning import Planner
from kvpack.search import models
from kvpack.sync import packing
from kvpack.sync.fitter import Fitter
from kvpack.sync.packing import Packer
from kvpack.sync.worker import Worker

ANIMALS = ("zebra", "otter", "heron", "bison", "gecko", "llama")


def story(animal, count=3):
    return "\n\n".join(
        f"The {animal} number {at} lives by the river, and eats {at + 4} figs a day." for at in range(count)
    )


@pytest.fixture
def shelf(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs/wild").mkdir(parents=True)
    for animal in ANIMALS:
        Path(f"docs/wild/{animal}.txt").write_text(story(animal))
    (shelf := kvpack.Shelf("docs", model=str(model_folder))).update()
    monkeypatch.setattr(Fitter, "fit", lambda _, spec, *part: shelf.worker.fit_stored(*part))
    return shelf


def found(shelf, query):
    return [each.name for each in kvpack.Library(shelf.packs).search(query)]


def pack_of(shelf, animal):
    return shelf.packs / f"wild/{animal}.txt.safetensors"


def storage(shelf):
    return {each: kvpack.read_header(pack_of(shelf, each)).parts[0].storage for each in ANIMALS}


def settle(packer, shelf, **asked):
    for animal, count in asked.items():
        for _ in range(count):
            packer.note([kvpack.Source(None, 0, path=pack_of(shelf, animal))])
    for _ in range(100):
        if not packer.step(kvpack.Library(shelf.packs).paths, may_fit=True):
            return
        assert packer._max_disk is None or packer.usage()[0] <= packer._max_disk
    raise AssertionError("The packer does not come to rest.")


def test_documents_are_asked_at_once_and_their_folder_is_left_alone(shelf):
    answer = kvpack.Session(kvpack.Library(shelf.packs)).ask("Where does the otter live?", max_new_tokens=2)
    assert (answer.sources[0].name, answer.sources[0].is_pending) == ("wild/otter.txt", True)
    assert {path.suffix for path in Path("docs").rglob("*.*")} == {".txt"}
    assert stat.S_IMODE(shelf.packs.stat().st_mode) == 0o700


def test_an_unchanged_folder_needs_no_model_and_no_reading(shelf, model_folder, monkeypatch):
    monkeypatch.setattr(Worker, "__init__", None)
    monkeypatch.setattr("kvpack.sync.jobs.Job.read", None)
    (again := kvpack.Shelf.of("docs", model=str(model_folder))).update()
    assert (again.packs, again.waiting, again.failures) == (shelf.packs, [], {})


def test_a_move_keeps_the_slots_and_a_deletion_leaves_no_text(shelf):
    settle(Packer(shelf, None), shelf)
    before = kvpack.read_header(pack_of(shelf, "otter")).parts
    Path("docs/wild/otter.txt").rename("docs/moved.txt")
    Path("docs/wild/heron.txt").unlink()
    shelf.update()
    assert found(shelf, "otter") == ["moved.txt"] and found(shelf, "heron") == []
    assert kvpack.read_header(shelf.packs / "moved.txt.safetensors").parts == before and before[0].slots
    assert [path for path in shelf.packs.rglob("*") if path.is_file() and b"The heron" in path.read_bytes()] == []


def test_an_edit_keeps_the_slots_of_the_other_parts(shelf):
    Path("docs/long.txt").write_text(text := story("moose", 12))
    shelf.update()
    settle(Packer(shelf, None), shelf)
    Path("docs/long.txt").write_text(text.replace("15 figs", "19 figs"))
    shelf.update()
    *others, last = kvpack.load(shelf.packs / "long.txt.safetensors").parts
    assert "19 figs" in last.text and last.source.is_pending and others[0].num_slots


def test_broken_temporary_and_half_written_files_harm_nothing(shelf):
    for name in ("broken.pdf", ".a.txt.swp", "a.txt~", "~$a.docx", "a.pdf.crdownload", "half.txt"):
        Path("docs", name).write_text("%PDF-1.4 walrus" if "pdf" in name else "walrus")
    os.utime("docs/broken.pdf", (1, 1))
    shelf.update(quiet_seconds=600)
    assert (list(shelf.failures), shelf.waiting, found(shelf, "walrus")) == (["broken.pdf"], ["half.txt"], [])
    shelf.update()
    assert "damaged" in shelf.failures["broken.pdf"] and found(shelf, "walrus") == ["half.txt"]
    Path("docs/broken.pdf").unlink()
    shelf.update()
    assert shelf.failures == {}


def test_a_folder_that_is_gone_answers_nothing_and_loses_no_slots(shelf):
    settle(Packer(shelf, None), shelf)
    Path("docs").rename("away")
    shelf.update()
    assert found(shelf, "otter") == []
    Path("docs").mkdir()  # As a mount point without its disk.
    shelf.update()
    assert found(shelf, "otter") == []
    Path("docs").rmdir()
    shutil.copytree("away", "docs")
    shelf.update()
    assert found(shelf, "otter") == ["wild/otter.txt"] and set(storage(shelf).values()) == {"plain"}


def test_a_folder_of_the_users_own_packs_is_never_pruned(shelf, model_folder):
    kvpack.build_folder("docs", "packs", model=str(model_folder), ratio=0.5, include=["otter.txt", "new.txt"])
    Path("docs/wild/otter.txt").unlink()
    Path("docs/new.txt").write_text(story("moose"))
    kvpack.Shelf("docs", "packs").update()
    assert Path("packs/wild/otter.txt.safetensors").exists()
    assert [kvpack.read_header(each).settings.ratio for each in kvpack.Library("packs").paths] == [0.5]


def test_which_folders_are_of_documents(shelf, model_folder):
    for output in ("packs", "docs/inner"):
        kvpack.build_folder("docs", output, model=str(model_folder), include=["otter.txt"])
        assert kvpack.Shelf.of(output) is None
    assert kvpack.Shelf.of(pack_of(shelf, "otter")) is None and kvpack.Shelf.of(shelf.packs) is None
    kvpack.build_folder("docs", model=str(model_folder), include=["otter.txt"])
    assert kvpack.Shelf.of("docs").packs == Path("docs")


def test_the_packer_fits_what_a_build_would_the_most_asked_first(shelf):
    Path("docs/note.txt").write_text("A short note.")
    shelf.update()
    (packer := Packer(shelf, None)).note([kvpack.Source(None, 0, path=pack_of(shelf, "gecko"))])
    packer.save_heat()
    assert Packer(shelf, None).step(kvpack.Library(shelf.packs).paths, may_fit=True)
    assert [each for each, own in storage(shelf).items() if own != "text"] == ["gecko"]
    settle(packer, shelf)
    assert kvpack.read_header(shelf.packs / "note.txt.safetensors").num_pending == 1
    fitted = kvpack.read_header(pack_of(shelf, "gecko")).parts
    kvpack.build_folder("docs", shelf.packs, force=True, include=["gecko.txt"])
    assert kvpack.read_header(pack_of(shelf, "gecko")).parts == fitted


def test_cold_parts_shrink_before_they_are_dropped_and_hot_ones_grow_again(shelf, monkeypatch):
    text_bytes = sum(Packer(shelf, None).usage()) if kvpack.Library(shelf.packs).paths else 0
    settle(free := Packer(shelf, None), shelf)
    slot_bytes = sum(free.usage()) - text_bytes
    with monkeypatch.context() as without_model:
        without_model.setattr(Fitter, "fit", None)
        seen = []
        for share in np.arange(1.1, 0.6, -0.05):
            packer = Packer(shelf, text_bytes + int(share * slot_bytes))
            packer.note([kvpack.Source(None, 0, path=pack_of(shelf, "otter"))] * 50)
            while packer.step(kvpack.Library(shelf.packs).paths, may_fit=False):
                pass
            assert packer.usage()[0] <= packer._max_disk
            seen.append(storage(shelf))
    first = next(each for each in seen if set(each.values()) != {"plain"})
    assert set(first.values()) == {"plain", "coded"} and "text" in seen[-1].values()
    assert all(each["otter"] == max(each.values(), key=["text", "coded", "plain"].index) for each in seen)
    cold = next(each for each, own in seen[-1].items() if own == "text")
    settle(Packer(shelf, text_bytes + slot_bytes), shelf, **{cold: 500})
    assert storage(shelf)[cold] == "plain"
    for path in kvpack.Library(shelf.packs).paths:
        kvpack.load(path).verify()
    kvpack.build_folder("docs", shelf.packs)
    assert set(storage(shelf).values()) == {"plain"}


def test_after_a_failed_fit_the_packer_waits(shelf, monkeypatch):
    def fail(*_):
        raise kvpack.ModelError("Out of memory.")

    monkeypatch.setattr(Fitter, "fit", fail)
    monkeypatch.setattr(packing.time, "monotonic", lambda: 100.0)
    packer, paths = Packer(shelf, None), kvpack.Library(shelf.packs).paths
    with pytest.raises(kvpack.ModelError):
        packer.step(paths, may_fit=True)
    assert not packer.step(paths, may_fit=True)


def test_inspect_tells_a_shrunk_pack(shelf, run):
    settle(packer := Packer(shelf, None), shelf)
    packer._change(packer._parts[pack_of(shelf, "otter")][1][0], packing.SHRUNK)
    shown = run("inspect", pack_of(shelf, "otter")).out
    assert "halved 1 part" in shown and "Fidelity" not in shown


def test_shrunk_slots_are_close_to_the_whole_ones(pack):
    whole = pack.parts[0]._read()
    old, new = (
        each.slots(pack.header.model.head_size) for each in (whole, packing.shrunk(whole, pack.header.model.head_size))
    )
    assert (old.origins == new.origins).all() and abs(old.bias - new.bias).max() < 0.02
    assert (new.keys - old.keys).std() < 0.07 * old.keys.std() and (
        new.values - old.values
    ).std() < 0.15 * old.values.std()


@pytest.mark.parametrize("option", [{"questions": ["Who eats figs?"]}, {"keep_text": False}, {"portable": True}])
def test_what_cannot_be_made_again_is_never_dropped(shelf, option):
    kvpack.build_folder("docs", shelf.packs, include=["otter.txt"], **option)
    before = pack_of(shelf, "otter").read_bytes()
    while Packer(shelf, 1).step([pack_of(shelf, "otter")], may_fit=True):
        pass
    assert pack_of(shelf, "otter").read_bytes() == before


def test_a_long_part_without_slots_is_read_as_an_excerpt_with_focus(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr("kvpack.documents.passages.PASSAGE_BYTES", 100)
    monkeypatch.setattr(Worker, "usual_part_tokens", lambda _: 600)
    (tmp_path / "docs").mkdir()
    table = "| Item | Cost |\n|---|---|\n" + "".join(f"| Box {at} | {at}0 |\n" for at in range(9)) + "| Kayak | 77 |"
    (tmp_path / "docs/shop.md").write_text(f"# Shop\n\n{story('otter', 4)}\n\n## Prices\n\n{table}\n")
    (shelf := kvpack.Shelf(tmp_path / "docs", model=str(model_folder))).update()
    session = kvpack.Session(library := kvpack.Library(shelf.packs))

    def segment(question):
        route = library._route(question, Options())
        return Planner(library, session.engine, Options()).plans([route])[0].segments[0]

    text = session.engine.tokenizer.decode((own := segment("What is the cost of a kayak?")).content)
    assert text.startswith("# Shop\n\n## Prices\n\n| Item | Cost |\n|---|---|\n| Box") and "otter" not in text
    assert [text[start:end].strip() for start, end, _ in own.focus] == ["| Kayak | 77 |", "77"]
    assert not isinstance(segment("Summarise the prices of boxes").content, tuple)
    assert session.ask("What is the cost of a kayak?", max_new_tokens=1).num_prompt_tokens < 400


def test_embedding_can_wait(shelf, monkeypatch):
    embedded = []
    monkeypatch.setattr("kvpack.search.index._SHORT_BACKLOG", 1)
    monkeypatch.setattr(models, "load_models", lambda *_: None)
    monkeypatch.setattr(models, "is_common", lambda *_, **__: True)
    monkeypatch.setattr(models, "relevance", lambda *_: 1.0)
    monkeypatch.setattr(models, "embed_query", lambda *_: np.ones(4))
    monkeypatch.setattr(models, "embed_passages", lambda _, texts: embedded.extend(texts) or np.ones((1, 4)))
    monkeypatch.setenv("KVPACK_SEARCH_MODELS", "english")
    library = kvpack.Library(shelf.packs, embeds_later=True)
    assert [each.name for each in library.search("otter", retriever="hybrid")] == ["wild/otter.txt"]
    assert len(embedded) == 1 and library.embed(lambda left: left > 3) == 3
    assert kvpack.Library(shelf.packs, embeds_later=True).embed() == 0 and len(embedded) == len(set(embedded)) == 6


def test_the_commands_take_a_folder_of_documents(run):
    Path("docs").mkdir()
    assert "No packs or documents in docs" in run("ask", "docs", "Who?").err
    Path("docs/otter.txt").write_text(story("otter"))
    Path("docs/bad.pdf").write_text("%PDF-")
    result = run("ask", "docs", "Where does the otter live?", "--max-new-tokens", 2, "-o", "packs")
    assert result.status == 0 and "The packs of docs are in packs" in result.err and "bad.pdf is damaged" in result.err
    assert "otter.txt" in run("search", "docs", "otter").out
    assert run("ask", "docs", "packs", "Who?", "-o", "other").status == 2
    assert "is for a folder of documents" in run("serve", "packs", "--max-disk", "1GB").err
