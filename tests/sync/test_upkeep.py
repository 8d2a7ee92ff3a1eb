import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kvpack
from kvpack.search import index
from kvpack.search.ranking import search
from tests.sync.conftest import texts_in, write
from tests.tiny import TEXT, tiny_model


@pytest.fixture
def other(run, tokenizer):
    tiny_model(seed=1).save_pretrained("other")
    tokenizer.save_pretrained("other")
    return str(Path("other").resolve())


def headers(folder="packs"):
    return {header.source.name: header for header in map(kvpack.read_header, kvpack.find_packs(folder))}


def test_a_bare_build_keeps_the_model_settings_and_patterns(run, other, fits):
    write({"docs/a.txt": "Pay.", "docs/salaries.txt": "Secret.", "docs/COPYING": "Free."})
    given = ["-m", other, "--ratio", 0.5, "--system", "Be brief.", "--exclude", "salaries*", "--also", "COPYING"]
    run("build", "docs", "-o", "packs", *given)
    run("build", "packs/COPYING.safetensors", "--ratio", 0.9)
    write({"docs/a.txt": "More pay.", "docs/b.txt": "Leave.", "docs/c.txt": "Sick.", "lone.txt": "Alone."})
    fits.clear()
    run("build", "docs", "-o", "packs", "--ratio", 0.5, "--include", "?.txt")
    assert run("build", "lone.txt", "-o", "packs").status == 0
    write({"docs/COPYING": "Not free."})
    result = run("build", "docs", "-o", "packs")
    assert fits == ["a.txt", "b.txt", "c.txt", "lone.txt", "COPYING"] and "salaries.txt" in result.out
    assert {(each.model.name, each.settings.system) for each in headers().values()} == {(other, "Be brief.")}
    assert [each.settings.ratio for each in headers().values()] == [0.9, 0.5, 0.5, 0.5, 0.5]
    run("build", "docs", "-o", "packs", "--reset")
    reset = headers()["salaries.txt"]
    assert (reset.model.name, reset.settings.ratio, headers()["a.txt"].settings.system) == (other, 0.2, None)


def test_an_earlier_include_does_not_let_other_packs_go_stale(update):
    write({"docs/a.txt": "Pay.", "docs/b.txt": "Leave."})
    update("docs", "packs")
    update("docs", "packs", include=["a.txt"])
    write({"docs/b.txt": "Other."})
    assert update("docs", "packs") == {"a.txt": "unchanged", "b.txt": "built"}


def test_a_change_of_model_is_stated_and_can_be_declined(run, other, model_folder, monkeypatch):
    write({"docs/a.txt": "Pay.", "docs/b.txt": "Leave."})
    run("build", "docs", "-o", "packs")
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["kvpack.cli.build"], "ask_yes", lambda question: False)
        assert run("build", "docs", "-o", "packs", "-m", other).status == 2
    assert {each.model.name for each in headers().values()} == {str(model_folder)}
    stated = run("build", "docs", "-o", "packs", "-m", other, "--include", "a.txt").err
    assert f"changes from {model_folder} to {other}" in stated and "b.txt.safetensors" in stated
    for mixed in (run("build", "docs", "-o", "packs"), run("ask", "packs", "Pay?", "--max-new-tokens", 1)):
        assert "2 different models" in mixed.err
    assert f"kvpack build packs/b.txt.safetensors -m {other}" in run("ask", "packs", "Leave?").err


def test_weights_that_changed_in_place_are_not_taken_unasked(update, other):
    write({"docs/a.txt": "Pay."})
    update("docs", "packs", model=other)
    tiny_model(seed=2).save_pretrained(other)
    with pytest.raises(kvpack.ModelMismatchError, match="other weights"):
        update("docs", "packs")


def test_a_server_names_the_packs_of_another_model_as_it_starts(run, other, monkeypatch):
    pytest.importorskip("fastapi")
    monkeypatch.setattr("kvpack.serving.server._run", lambda *_: None)
    write({"docs/a.txt": "Pay.", "docs/b.txt": "Leave."})
    run("build", "docs", "-o", "packs")
    refused = run("serve", "packs", "--port", 0, "-m", other)
    assert refused.status == 1 and "other weights" in refused.err
    run("build", "packs/b.txt.safetensors", "-m", other)
    started = run("serve", "packs", "--port", 0)
    assert started.status == 0 and f"built with {other}: packs/b.txt.safetensors" in started.err


@pytest.mark.parametrize("source", [["docs", "-o", "packs"], ["packs"], ["packs/a.txt.safetensors"]])
def test_a_moved_model_is_mended_by_naming_it_once(run, other, fits, source):
    write({"docs/a.txt": "Pay."})
    run("build", "docs", "-o", "packs", "-m", other)
    Path(other).rename("moved")
    for command in (["build", "docs", "-o", "packs"], ["ask", "packs", "Pay?"]):
        assert "Name its new place with -m" in run(*command).err
    assert run("build", *source, "-m", "moved").status == 0 and fits == ["a.txt"]
    assert run("ask", "packs", "Pay?", "--max-new-tokens", 1).status == 0


def test_a_rebuild_names_the_packs_whose_source_is_gone(run):
    write({"docs/a.txt": "Pay.", "docs/salaries.txt": "Secret."})
    run("build", "docs", "-o", "packs")
    Path("docs/salaries.txt").unlink()
    result = run("build", "docs", "-o", "packs")
    assert result.status == 0 and "salaries.txt.safetensors stays on disk" in result.err and "--prune" in result.err


def test_renames_and_swaps_cost_no_fit_and_give_the_bytes_of_one(update, fits):
    write({f"docs/{name}.txt": f"Text {name}." for name in "abc"})
    update("docs", "packs")
    write({"docs/a.txt": "Text b.", "docs/b.txt": "Text a.", "docs/sub/d.txt": "Text c.", "docs/c.txt": "New."})
    assert update("docs", "packs", dry_run=True) == update("docs", "packs") | {"c.txt": "planned"}
    assert fits[3:] == ["c.txt"]
    update("docs", "fresh")
    reused, fresh = ([path.read_bytes() for path in kvpack.find_packs(name)] for name in ("packs", "fresh"))
    assert len(reused) == 4 and reused == fresh


def test_a_long_document_is_fitted_again_only_if_its_parts_would_open_with_another_title(update, fits):
    write({"docs/a.txt": TEXT})
    update("docs", "packs", part_tokens=120)
    os.renames("docs/a.txt", "docs/sub/a.txt")
    assert update("docs", "packs") == {"sub/a.txt": "reused", "a.txt": "pruned"}
    os.renames("docs/sub/a.txt", "docs/b.txt")
    assert update("docs", "packs") == {"b.txt": "built", "sub/a.txt": "pruned"}


def test_a_damaged_pack_is_not_reused(update):
    write({"docs/a.txt": "Pay day."})
    update("docs", "packs")
    pack = Path("packs/a.txt.safetensors")
    pack.write_bytes(pack.read_bytes().replace(b"Pay day", b"Bay day"))
    Path("docs/a.txt").rename("docs/b.txt")
    assert update("docs", "packs")["b.txt"] == "built" and texts_in("packs") == {"b.txt": "Pay day."}


def test_a_changed_field_costs_no_fit(update, fits):
    for state, status in [("open", "built"), ("closed", "reused")]:
        write({"r.jsonl": json.dumps({"id": 1, "text": "The printer.", "state": state})})
        assert update("r.jsonl", "packs", records=True) == {"1": status}
        assert kvpack.Library("packs").search("printer")[0].fields == {"state": state}
    assert fits == ["1"]


@pytest.mark.parametrize("source", ["docs/sub", "docs/sub/b.txt"])
@pytest.mark.parametrize("output", ["packs", "packs/sub"])
def test_a_subfolder_or_a_file_alone_goes_to_its_place(run, fits, source, output):
    write({"docs/a.txt": "Pay.", "docs/sub/b.txt": "Leave.", "docs/sub/c.txt": "Sick."})
    run("build", "docs", "-o", "packs")
    write({"docs/sub/b.txt": "Other."})
    assert run("build", source, "-o", output).status == 0
    assert "3 unchanged" in run("build", "docs", "-o", "packs").out and fits[3:] == ["sub/b.txt"]
    assert texts_in("packs") == {"a.txt": "Pay.", "sub/b.txt": "Other.", "sub/c.txt": "Sick."}


def test_one_file_of_a_new_subfolder_goes_to_its_place(run):
    write({"docs/a.txt": "Pay."})
    run("build", "docs", "-o", "packs")
    write({"docs/new/b.txt": "Leave."})
    assert run("build", "docs/new/b.txt", "-o", "packs").status == 0 and "new/b.txt" in texts_in("packs")


def test_a_source_that_moved_alone_is_found_by_its_text(update, fits):
    write({"docs/a.txt": "Pay."})
    update("docs", "packs")
    Path("docs").rename(moved := os.fsdecode(b"100% \xff"))
    assert update(moved, "packs") == {"a.txt": "unchanged"}
    write({f"{moved}/a.txt": "Other."})
    assert update(moved, "packs") == {"a.txt": "built"}


def test_verify_tells_which_packs_are_out_of_date(run, pack):
    write({f"docs/{name}.txt": f"Text {name}." for name in "abc"})
    write({"r.jsonl": "\n".join(json.dumps({"id": number, "text": "Same."}) for number in (1, 2, 3))})
    run("build", "docs", "-o", "packs")
    run("build", "r.jsonl", "--records", "-o", "packs")
    run("append", "packs/a.txt.safetensors", "doc.txt")
    pack.save("packs/z.safetensors")
    write({"docs/b.txt": "Other.", "r.jsonl": '{"id": 1, "text": "Same."}\n{"id": 2, "text": "Same.", "new": 1}'})
    Path("docs/c.txt").unlink()
    assert run("verify", "packs").status == 0
    result = run("verify", "packs", "--sources", "--json")
    assert [each["source"] for each in json.loads(result.out)] == ["current", "changed", "gone"] * 2 + ["unknown"]
    assert result.status == 1 and "b.txt.safetensors is out of date" in run("verify", "packs", "--sources").out


def test_ignored_files_are_named_and_can_be_added(run):
    write({"docs/a.txt": "Pay.", "docs/README.Debian": "Apt.", "docs/.git/HEAD": "Main.", "elsewhere/b.txt": "Leave."})
    Path("docs/linked").symlink_to("../elsewhere")
    assert all(name in run("build", "docs").out for name in ("README.Debian", "--also", ".git/", "linked/"))
    run("build", "docs", "--also", "README.*")
    assert texts_in("docs") == {"README.Debian": "Apt.", "a.txt": "Pay."}


def test_an_unreadable_subfolder_is_reported(run, monkeypatch):
    write({"docs/a.txt": "Pay.", "docs/locked/b.txt": "Leave."})
    run("build", "docs", "-o", "packs")
    scandir = os.scandir

    def refuse(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    found, verified, listed = run("search", "packs", "pay"), run("verify", "packs"), run("inspect", "packs")
    assert (found.status, verified.status, listed.status) == (0, 1, 1)
    assert all("folder packs/locked: Permission denied" in text for text in (found.err, verified.out, listed.err))


@pytest.mark.parametrize("most_words", [4096, 5])
def test_a_long_question_keeps_its_subject(monkeypatch, most_words):
    monkeypatch.setattr(index, "MAX_QUERY_WORDS", most_words)
    filler = " ".join(f"word{number}" for number in range(600))
    found = search(index.index_texts(["The zeppelin.", filler, filler]), f"Zeppelin: {filler}. The zeppelin?", 3)
    assert "0" in [each.key for each in found]


def test_a_looped_link_among_packs_is_named(run):
    write({"docs/a.txt": "Pay.", "docs/loop.txt": "Loop."})
    Path("packs").mkdir()
    Path("packs/loop.txt.safetensors").symlink_to("loop.txt.safetensors")
    Path("more").mkdir()
    commands = ["build docs -o packs --prune", "inspect packs", "verify packs --sources", "search packs more pay"]
    for command in [*commands, "ask packs Pay? --max-new-tokens 1", "build docs/loop.txt -o packs --force"]:
        result = run(*command.split())
        assert "loop.txt.safetensors: Too many levels" in result.out + result.err, command


def test_piped_inspect_keeps_names_whole(run, pack_path):
    shutil.copy(pack_path, name := "a long name " * 12 + ".safetensors")
    assert name in run("inspect").out


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("inspect PACK >/dev/full", 1, "No space left"),
        ("extract PACK >/dev/full", 1, "No space left"),
        ("--help >/dev/full", 1, "No space left"),
        ("inspect PACK --json >&-", 1, "Cannot write the output"),
        ("inspect missing 2>/dev/full", 1, ""),
        ("inspect PACK 2>&- <&-", 0, ""),
        ("extract - <&-", 1, "is empty"),
    ],
)
def test_full_and_closed_streams_give_no_traceback(pack_path, command, status, words):
    line = f"{sys.executable} -m kvpack {command.replace('PACK', str(pack_path))}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1 if words else 0) and words in done.stderr
