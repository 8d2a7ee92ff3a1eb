import dataclasses
import io
import json
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

import kvpack
from kvpack.format import guard
from kvpack.sync import worker
from tests.sync.conftest import append, texts_in, write

A = "packs/a.txt.safetensors"


def forget_sources(folder):
    """Make the packs as the first release wrote them."""
    Path(folder, ".kvpack.json").unlink()
    for path in kvpack.find_packs(folder):
        contents = kvpack.load(path)._contents
        header = msgspec.structs.replace(
            contents.header, source=msgspec.structs.replace(contents.header.source, file=None)
        )
        kvpack.Pack(dataclasses.replace(contents, header=header)).save(path)


@pytest.mark.parametrize("discard", [False, True])
def test_pruning_one_folder_spares_another_of_its_name_even_after_all_have_moved(update, discard):
    write({"old/hr/docs/pay.txt": "Pay.", "old/eng/docs/api.txt": "Api.", "old/eng/docs/old.txt": "Old."})
    for team in ("hr", "eng"):
        update(f"old/{team}/docs", "old/packs")
    Path("old").rename("new")
    Path("new/eng/docs/old.txt").unlink()
    assert update("new/eng/docs", "new/packs", prune=True, discard=discard)["old.txt"] == "pruned"
    assert texts_in("new/packs") == {"api.txt": "Api.", "pay.txt": "Pay."}
    shutil.rmtree("new/hr")
    assert update("new/eng/docs", "new/packs", prune=True, discard=discard)["pay.txt"] == "orphaned"


def test_two_record_files_of_one_name_neither_prune_nor_overwrite_each_other(update):
    write(
        {"hr/r.jsonl": '{"id": 1, "text": "One."}\n{"id": 2, "text": "Two."}', "eng/r.jsonl": '{"id": 2, "text": "B"}'}
    )
    update("hr/r.jsonl", "packs", records=True)
    assert update("eng/r.jsonl", "packs", records=True, prune=True) == {"2": "failed"}
    assert texts_in("packs") == {"1": "One.", "2": "Two."}


@pytest.mark.parametrize("source", ["eng", "eng/a.txt"])
@pytest.mark.parametrize("is_gone", [False, True])
def test_two_files_of_one_name_do_not_overwrite_each_other(run, source, is_gone):
    write({"hr/a.txt": "Pay.", "eng/a.txt": "Api."})
    run("build", "hr", "-o", "packs")
    if is_gone:
        shutil.rmtree("hr")
    refused = run("build", source, "-o", "packs")
    assert refused.status == 1 and "hr/a.txt" in refused.err and texts_in("packs") == {"a.txt": "Pay."}
    assert "--force" not in refused.err and run("build", source, "-o", "packs", "--force").status == 1
    discarded = run("build", source, "-o", "packs", "--discard")
    assert discarded.status == 0 and "hr/a.txt" in discarded.err and texts_in("packs") == {"a.txt": "Api."}


def test_a_file_that_two_folders_share_stays_with_the_first(update):
    write({"hr/LICENSE": "Free.", "eng/LICENSE": "Free.", "eng/a.txt": "Api."})
    update("hr", "packs")
    assert update("eng", "packs")["LICENSE"] == "unchanged"
    Path("eng/LICENSE").unlink()
    assert update("eng", "packs", prune=True) == {"a.txt": "unchanged"}


def test_appended_text_follows_a_rename_and_a_new_ratio_and_is_never_pruned(update, fits):
    write({"docs/a.txt": "First.", "docs/z.txt": "Last."})
    update("docs", "packs")
    append(A, "Added.")
    assert update("docs", "packs")["a.txt"] == "unchanged"
    Path("docs/a.txt").rename("docs/b.txt")
    assert update("docs", "packs", prune=True) == {"b.txt": "reused", "z.txt": "unchanged", "a.txt": "pruned"}
    assert update("docs", "packs", ratio=0.5)["b.txt"] == "built"
    assert update("docs", "packs", keep_text=False, include=["b.txt"])["b.txt"] == "failed"
    Path("docs/b.txt").unlink()
    assert update("docs", "packs", prune=True)["b.txt"] == "orphaned"
    assert texts_in("packs") == {"b.txt": "First.\n\nAdded.", "z.txt": "Last."}
    assert update("docs", "packs", prune=True, force=True)["b.txt"] == "orphaned"
    assert update("docs", "packs", prune=True, discard=True)["b.txt"] == "pruned"


@pytest.mark.parametrize("option", ["--force", "--discard"])
def test_no_option_drops_the_appended_text_of_a_folder_s_unchanged_file(run, fits, option):
    write({"docs/a.txt": "First."})
    run("build", "docs", "-o", "packs")
    append(A, "Added.")
    assert run("build", "docs", "-o", "packs", option).status == 0
    assert texts_in("packs") == {"a.txt": "First.\n\nAdded."} and len(fits) == 1 + (option == "--force")


@pytest.mark.parametrize(
    "arguments", [["docs", "-o", "packs"], ["docs/a.txt", "-o", "packs"], [A, "--no-text"]], ids=" ".join
)
def test_only_discard_lets_go_of_appended_text(run, arguments):
    write({"docs/a.txt": "First."})
    run("build", "docs", "-o", "packs")
    append(A, "Added.")
    write({"docs/a.txt": "Other."})
    refused = run("build", *arguments, "--force")
    assert refused.status == 1 and "--discard" in refused.err and texts_in("packs") == {"a.txt": "First.\n\nAdded."}
    assert run("build", *arguments, "--discard").status == 0 and b"Added" not in Path(A).read_bytes()


def test_saving_from_python_drops_no_appended_text_and_no_other_document(pack, pack_path, model, tokenizer):
    pack.append(model, tokenizer, "Wombats.").save(pack_path)
    with pytest.raises(kvpack.PackError, match="appended text"):
        pack.save(pack_path)
    kvpack.build(model, tokenizer, "The only copy.", ratio=1).save(other := pack_path.with_name("other"))
    chat = kvpack.Session(pack, model, tokenizer).chat()
    chat.add("Who?", "Idra.")
    with pytest.raises(kvpack.PackError, match="lacks"):
        chat.save(other)
    assert kvpack.read_document(other).text == "The only copy."


@pytest.mark.parametrize("options", [[], ["--force", "--discard"]])
@pytest.mark.parametrize("source", ["docs", "docs/a.txt", A])
def test_a_build_leaves_an_append_that_ended_meanwhile(run, monkeypatch, source, options):
    write({"docs/a.txt": "First."})
    run("build", "docs", "-o", "packs")
    build = worker.fit_document
    monkeypatch.setattr(worker, "fit_document", lambda *a, **k: append(A, "Added.") or build(*a, **k))
    result = run("build", source, "-o", "packs", "--ratio", 0.5, *options)
    assert result.status == 1 and "meanwhile" in result.err and texts_in("packs") == {"a.txt": "First.\n\nAdded."}


def test_pruning_leaves_an_append_that_ended_meanwhile(update):
    write({"docs/a.txt": "First.", "docs/z.txt": "Last."})
    update("docs", "packs")
    Path("docs/a.txt").unlink()
    statuses = update(
        "docs", "packs", prune=True, on_result=lambda result: result.name == "z.txt" and append(A, "Added.")
    )
    assert statuses["a.txt"] == "failed" and texts_in("packs")["a.txt"] == "First.\n\nAdded."


def test_saving_a_loaded_pack_leaves_what_another_has_appended(pack_path, model, tokenizer):
    first, second = (kvpack.load(pack_path).append(model, tokenizer, text) for text in ("Wombats.", "Zebras."))
    first.save(pack_path)
    first.append(model, tokenizer, "More.").save(pack_path)
    with pytest.raises(kvpack.PackError, match="appended text that this pack lacks"):
        second.save(pack_path)
    assert kvpack.read_document(pack_path).text.endswith("Wombats.\n\nMore.")
    second.save(pack_path, force=True)
    assert kvpack.read_document(pack_path).text.endswith("Zebras.")


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_of_two_chats_that_save_to_one_file_the_second_goes_elsewhere(
    run, pack_path, model_folder, monkeypatch, options
):
    other = kvpack.Session(kvpack.load(pack_path), *kvpack.load_model(model_folder)).chat()
    other.add("Who?", "Idra.")

    class Lines(io.StringIO):
        def readline(self):
            other.save("talk.safetensors")
            return super().readline()

    monkeypatch.setattr("sys.stdin", Lines("Why?\nHow?\n"))
    result = run("chat", pack_path, "--save", "talk.safetensors", "-m", model_folder, "--max-new-tokens", 2, *options)
    (elsewhere,) = Path().glob("talk.*.safetensors")
    assert result.status == 1 and f"Saved the conversation in {elsewhere}" in result.err
    asked = [kvpack.read_header(path).conversation.messages[::2] for path in ("talk.safetensors", elsewhere)]
    assert [[turn["content"] for turn in turns] for turns in asked] == [["Who?"], ["Why?", "How?"]]


def test_packs_that_know_no_path_are_treated_with_caution_and_learn_it(update, fits):
    write({"hr/docs/a.txt": "Pay.", "hr/docs/b.txt": "Leave.", "eng/docs/a.txt": "Api."})
    update("hr/docs", "packs")
    forget_sources("packs")
    assert update("eng/docs", "packs", prune=True) == {"a.txt": "failed", "b.txt": "orphaned"}
    assert set(update("hr/docs", "packs").values()) == {"unchanged"} and len(fits) == 2
    write({"hr/docs/a.txt": "More pay."})
    Path("hr/docs/b.txt").unlink()
    assert update("hr/docs", "packs", prune=True) == {"a.txt": "built", "b.txt": "pruned"}


def test_packs_that_know_no_path_but_stand_beside_their_sources_are_sure_of_them(update):
    write({"docs/a.txt": "Pay.", "docs/b.txt": "Leave."})
    update("docs")
    forget_sources("docs")
    write({"docs/a.txt": "Other."})
    Path("docs/b.txt").unlink()
    assert update("docs", prune=True) == {"a.txt": "built", "b.txt": "pruned"}


def test_an_empty_folder_prunes_nothing_and_a_newer_pack_is_not_replaced(update, monkeypatch):
    write({"docs/a.txt": "Pay."})
    update("docs", "packs")
    Path("docs/a.txt").unlink()
    assert update("docs", "packs", prune=True) == {"a.txt": "orphaned"}
    write({"docs/a.txt": "Other."})
    monkeypatch.setattr("kvpack.format.header.FORMAT_VERSION", 0)
    assert update("docs", "packs") == {"a.txt": "failed"}


def test_standard_input_does_not_replace_an_earlier_one_unless_the_pack_is_named(run, monkeypatch):
    for text, options, status in [("One.", [], 0), ("Two.", [], 1), ("Three.", ["-o", "stdin.safetensors"], 0)]:
        write({"input": text})
        with Path("input").open() as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            assert run("build", "-", "--json", *options).status == status
    assert json.loads(run("inspect", "stdin.safetensors", "--json").out)["tokens"] == len("Three.")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(int(os.environ.get("KVPACK_TEST_RUNS", "6"))))
def test_random_runs_never_lose_text_that_has_no_other_copy(seed, loaded, monkeypatch):
    """Each text is one word. It may go only once its own file was deleted and its folder pruned, or written anew."""
    rng, folders, locked = random.Random(seed), [Path("hr/docs"), Path("eng/docs")], guard.locked
    files_of, appended, steps_left = {}, set(), [0]

    def dying(folder):
        """Each write and removal takes the lock, so a kill is tried before each of them."""
        steps_left[0] -= 1
        if steps_left[0] == 0:
            raise Killed
        return locked(folder)

    def words(texts):
        return {word for text in texts for word in text.split()}

    monkeypatch.setattr(guard, "locked", dying)
    for folder in folders:
        folder.mkdir(parents=True)
    for step in range(60):
        folder, word = rng.choice(folders), f"w{step}."
        file, other = (each / f"{rng.choice('abcd')}.txt" for each in (folder, rng.choice(folders)))
        action = rng.choice(["write", "write", "build", "build", "prune", "prune", "append", "rename", "delete"])
        before, steps_left[0] = words(texts_in("packs").values()), rng.choice([0, 0, 1, 2, 3])
        with suppress(Killed, kvpack.KvpackError, FileNotFoundError):
            if action == "write":
                file.write_text(word)
                files_of[word] = {file}
            elif action == "rename" and not other.exists():
                files_of[file.read_text()].add(file.rename(other))
            elif action == "delete":
                file.unlink()
            elif action == "append":
                appended.add(word)
                append(f"packs/{file.name}.safetensors", word)
            elif action in ("build", "prune"):
                kvpack.build_folder(folder, "packs", prune=action == "prune", ratio=1, effort="fast")
        sources = [path.read_text() for each in folders for path in each.iterdir()]
        for lost in before - words([*texts_in("packs").values(), *sources]):
            own = [path for path in files_of.get(lost, ()) if path.parent == folder]
            assert lost not in appended and own, (step, lost)
            assert action == "prune" or (action == "build" and any(path.exists() for path in own)), (step, lost)
