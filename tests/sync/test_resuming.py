import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvpack
from kvpack.compact import building
from kvpack.compact.building import split_into_parts
from kvpack.compact.settings import make_settings
from kvpack.format.guard import unfinished_path
from kvpack.sync import worker
from tests.sync.conftest import write
from tests.tiny import TEXT, next_logits, tiny_config

OPTIONS = {"effort": "fast", "part_tokens": 200}


def paragraphs(count, seed=0):
    rng, words = random.Random(seed), TEXT.replace(".", "").split()
    return [f"Rule {seed}-{number}: {' '.join(rng.sample(words, rng.randint(4, 18)))}." for number in range(count)]


@pytest.fixture
def fitted(monkeypatch):
    """The text of each part that has been fitted. Set .stop_after to interrupt the build."""

    class Texts(list):
        stop_after = None

    def fit(model, layout, *others):
        if len(texts) == texts.stop_after:
            texts.stop_after = None
            raise KeyboardInterrupt
        texts.append(layout.text)
        return own(model, layout, *others)

    texts, own = Texts(), building._build_part
    monkeypatch.setattr(building, "_build_part", fit)
    return texts


@given(st.integers(0, 69), st.sampled_from(["add", "remove", "change"]), st.integers(0, 50), st.booleans())
def test_an_edit_of_one_paragraph_changes_at_most_three_of_thirty_parts(tokenizer, place, edit, seed, has_headings):
    def parts(blocks, earlier=()):
        text = "\n\n".join(blocks)
        headings = [kvpack.Heading(text.index(each), 1, each[2:]) for each in blocks if each.startswith("#")]
        document = kvpack.Document(text, "rules.md", headings=tuple(headings))
        layouts = split_into_parts(tiny_config(), tokenizer, document, make_settings(part_tokens=260), earlier)
        spans = [(0, 0), *(each.span for each in layouts)]
        assert all(start <= done < end for (_, done), (start, end) in pairwise(spans))
        assert all(each.text.endswith(text[slice(*each.span)]) and len(each.token_ids) <= 260 for each in layouts)
        assert spans[-1][1] == len(text)
        return [(each.text, each.span) for each in layouts]

    blocks = paragraphs(72, seed)
    if has_headings:
        blocks[70] = "# Fares"
    old = parts(blocks)
    assert len(old) >= 25 and parts(blocks, old) == old
    blocks[place : place + (edit != "add")] = [] if edit == "remove" else paragraphs(1, 99)
    assert len(dict(parts(blocks, old)).keys() - dict(old).keys()) <= 3


def test_after_an_edit_only_the_changed_parts_are_fitted(run, fitted):
    blocks = paragraphs(16)
    write({"doc.txt": "\n\n".join(blocks)})
    old = kvpack.build_file("doc.txt", **OPTIONS).pack
    fitted.clear()
    write({"doc.txt": (text := "\n\n".join([blocks[0], "Dogs ride below, and never on the deck.", *blocks[1:]]))})
    planned = kvpack.build_folder("doc.txt", dry_run=True, **OPTIONS)[0]
    result = kvpack.build_file("doc.txt", **OPTIONS)
    new = result.pack
    new.verify()
    assert kvpack.read_document(result.path).text == text
    assert 1 <= len(fitted) <= 3 and result.kept_parts == planned.kept_parts == len(new.parts) - len(fitted)
    assert new.header.parts[-1].checksum == old.header.parts[-1].checksum
    write({"doc.txt": text + " The end."})
    assert kvpack.build_file("doc.txt", **OPTIONS, ratio=0.3).kept_parts == 0
    write({"doc.txt": text})
    assert kvpack.build_file("doc.txt", **OPTIONS, ratio=0.3, force=True).kept_parts == 0


@pytest.mark.parametrize("start", ["new", "not early", "over a finished pack"])
def test_a_build_that_was_cut_off_goes_on_and_gives_the_same_file(run, fitted, start):
    write({"doc.txt": "\n\n".join(paragraphs(12))})
    pack = kvpack.build_file("doc.txt", **OPTIONS).path
    expected, total = pack.read_bytes(), len(fitted)
    pack.unlink()
    before = kvpack.build_file("doc.txt", **OPTIONS, ratio=0.5).path.read_bytes() if "over" in start else None
    fitted.clear()
    fitted.stop_after = 2
    with pytest.raises(KeyboardInterrupt):
        kvpack.build_file("doc.txt", **OPTIONS, ratio=0.2, early=start != "not early")
    if start == "new":
        assert kvpack.read_header(pack).num_pending == total - 2
    else:
        assert (pack.read_bytes() if pack.exists() else None) == before
    assert kvpack.build_file("doc.txt", **OPTIONS, ratio=0.2).kept_parts == 2
    assert pack.read_bytes() == expected and len(fitted) == total
    assert sorted(map(str, Path().iterdir())) == [".kvpack-sources", "doc.txt", pack.name]


def test_a_build_goes_on_from_the_further_of_a_hidden_and_an_early_pack(loaded, fitted):
    write({"doc.txt": "\n\n".join(paragraphs(12))})
    for early, num_done in ((False, 1), (True, 3)):
        fitted.stop_after = num_done
        with pytest.raises(KeyboardInterrupt):
            kvpack.build_file("doc.txt", **OPTIONS, early=early)
    assert kvpack.build_file("doc.txt", **OPTIONS).kept_parts == 3


def test_a_folder_can_be_asked_while_it_is_built(run, model, tokenizer, monkeypatch):
    monkeypatch.setattr(worker, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(worker, "SAVING_SHARE", 1e9)
    write({"docs/a.txt": "\n\n".join(paragraphs(8)), "docs/z.txt": "Zebras graze by the river."})
    own, seen = building._build_part, []

    def fit(*arguments):
        library = kvpack.Library("docs")
        answer = kvpack.Session(library, model, tokenizer).ask("Zebras?", max_new_tokens=4, focus=False)
        assert answer == kvpack.Session(library, model, tokenizer).ask("Zebras?", max_new_tokens=4, exact=True)
        assert [(each.name, each.is_pending) for each in answer.sources] == [("z.txt", True)]
        seen.append(kvpack.read_header("docs/a.txt.safetensors").num_pending)
        return own(*arguments)

    monkeypatch.setattr(building, "_build_part", fit)
    assert [each.status for each in kvpack.build_folder("docs", **OPTIONS)] == ["built", "built"]
    assert seen == list(range(len(seen) - 1, -1, -1)) and len(seen) > 3
    assert not kvpack.Library("docs").search("Zebras")[0].is_pending


def test_every_verb_says_that_a_pack_is_unfinished(run, fitted, model, tokenizer):
    write({"docs/doc.txt": TEXT})
    fitted.stop_after = 0
    with pytest.raises(KeyboardInterrupt):
        kvpack.build_folder("docs")
    pack = "docs/doc.txt.safetensors"
    assert "read from its text" in run("ask", pack, "Who is the captain?", "--max-new-tokens", 2).err
    assert "read from its text" in run("search", "docs", "captain").out
    assert all(
        "nfinished" in run(*each).out
        for each in (["inspect", pack, "--heads", "--text"], ["inspect", "docs"], ["verify", pack])
    )
    assert "without slots" in run("eval", pack).err
    exact = kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32)
    torch.testing.assert_close(
        *(next_logits(each, model, tokenizer) for each in (kvpack.load(pack), exact)), atol=1e-4, rtol=0
    )
    pytest.importorskip("gguf")
    assert "without slots" in run("export", pack, "--to", "llama.cpp").err
    assert kvpack.load(pack).append(model, tokenizer, "Dogs ride below.").header.num_pending == 1
    assert "1 built" in run("build", "docs").out and not kvpack.read_header(pack).num_pending


@pytest.mark.parametrize("options", [{"keep_text": False}, {"early": False}])
def test_no_text_is_published_where_that_is_not_wanted(run, fitted, options):
    write({"docs/doc.txt": TEXT})
    fitted.stop_after = 0
    with pytest.raises(KeyboardInterrupt):
        kvpack.build_folder("docs", **options)
    assert not any(b"Orrin" in path.read_bytes() for path in Path("docs").iterdir() if path.name != "doc.txt")


def test_a_document_that_fails_leaves_no_pack(run):
    write({"docs/doc.txt": TEXT})
    assert kvpack.build_folder("docs", max_size=100)[0].status == "failed"
    assert not list(kvpack.find_packs("docs"))


def test_a_failed_rebuild_keeps_an_unfinished_pack_which_may_be_the_only_copy(run, fitted):
    write({"docs/doc.txt": TEXT})
    fitted.stop_after = 0
    with pytest.raises(KeyboardInterrupt):
        kvpack.build_folder("docs")
    Path("docs/doc.txt").unlink()
    with pytest.raises(kvpack.OptionError, match="smallest takes"):
        kvpack.build_file("docs/doc.txt.safetensors", max_size=100)
    assert kvpack.read_document("docs/doc.txt.safetensors").text == TEXT


def test_a_build_that_is_cut_off_leaves_the_pack_that_another_has_finished(run, monkeypatch):
    write({"doc.txt": "\n\n".join(paragraphs(8))})
    finished, own, calls = kvpack.build_file("doc.txt", "other", **OPTIONS).path.read_bytes(), building._build_part, []

    def fit(*arguments):
        if calls.append(1) or len(calls) == 2:
            Path("doc.txt.safetensors").write_bytes(finished)
            raise KeyboardInterrupt
        return own(*arguments)

    monkeypatch.setattr(building, "_build_part", fit)
    with pytest.raises(KeyboardInterrupt):
        kvpack.build_file("doc.txt", **OPTIONS)
    assert Path("doc.txt.safetensors").read_bytes() == finished


def test_a_folder_takes_an_edit_that_leaves_no_part_to_fit(loaded):
    write({"docs/a.txt": (text := "\n\n".join(paragraphs(12)))})
    (old,) = kvpack.build_folder("docs", "packs", **OPTIONS)
    write({"docs/a.txt": text[: kvpack.read_header(old.path).parts[-2].span[1]]})
    (new,) = kvpack.build_folder("docs", "packs", **OPTIONS)
    assert (new.status, new.parts, new.kept_parts) == ("built", old.parts - 1, old.parts - 1)


def test_a_build_writes_through_no_link_in_the_place_of_its_hidden_files(loaded, fitted):
    write({"docs/a.txt": "\n\n".join(paragraphs(12)), "diary": "Mine."})
    Path("packs").mkdir()
    Path("packs/.kvpack.json").symlink_to("../new")
    unfinished_path(Path("packs/a.txt.safetensors")).symlink_to("../diary")
    fitted.stop_after = 2
    with pytest.raises(KeyboardInterrupt):
        kvpack.build_folder("docs", "packs", early=False, **OPTIONS)
    assert Path("diary").read_bytes() == b"Mine." and not Path("new").exists()
    assert kvpack.build_folder("docs", "packs", **OPTIONS)[0].kept_parts == 2
