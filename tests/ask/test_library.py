import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvpack
from kvpack.ask import planning
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.engine import TransformersEngine
from kvpack.search import catalogue, index
from tests.tiny import TEXT, next_logits, tiny_model

TEXTS = {
    "ferry": TEXT,
    "bakery": "The bakery bakes rye bread at dawn.\n\nIts oven was built in 1911 by Tomas Hale.",
    "tower": "钟楼每天正午敲响十二次。守钟人住在河边。",
}
WORDS = ("anchor", "barrel", "compass", "drum", "engine", "flag", "galley", "harpoon")


@pytest.fixture(scope="module")
def packs(tokenizer):
    return {
        name: kvpack.build(tiny_model(), tokenizer, text, name=name, fields={"shelf": len(name)}, ratio=1, bits=32)
        for name, text in TEXTS.items()
    }


@pytest.fixture(scope="module")
def long(tokenizer):
    text = "".join(f"The {word} is kept on deck {number}. " * 4 + "\n\n" for number, word in enumerate(WORDS))
    pages = tuple(text.index(f"The {word}") for word in WORDS)
    return kvpack.build(tiny_model(), tokenizer, kvpack.Document(text, pages=pages), ratio=1, bits=32)


@pytest.fixture
def folder(packs, tmp_path):
    (tmp_path / "packs" / "old").mkdir(parents=True)
    for name, pack in packs.items():
        pack.save(tmp_path / "packs" / ("old" if name == "tower" else "") / f"{name}.safetensors")
    return tmp_path / "packs"


def names(library, query):
    return [source.name for source in library.search(query)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("Who built the ovens?", ["bakery"]),
        ("守钟人住在哪里？", ["tower"]),
        ("ＣＡＰＴＡＩＮ", ["ferry"]),
        ('captain" OR key:* AND (NOT', ["ferry"]),
        ("What is the zeppelin?", []),
        ("?!", []),
    ],
)
def test_search_takes_words_in_any_script_and_no_syntax(folder, query, expected):
    assert names(kvpack.Library(folder), query) == expected


@pytest.mark.parametrize("always_scanned", [0, 1000])
def test_it_notices_added_changed_and_removed_packs_and_opens_no_others(folder, packs, monkeypatch, always_scanned):
    monkeypatch.setattr("kvpack.search.catalogue.ALWAYS_POLLED", always_scanned)
    library, opened, open_pack = kvpack.Library(folder), [], catalogue.open_pack
    monkeypatch.setattr(catalogue, "open_pack", lambda path: opened.append(path.name) or open_pack(path))
    assert names(kvpack.Library(folder), "oven") == ["bakery"] and opened == []
    (folder / "ferry.safetensors").unlink()
    assert names(library, "captain") == []
    packs["ferry"].save(folder / "old" / "new.safetensors")
    assert library.search("captain")[0].path == folder / "old" / "new.safetensors"
    shutil.copyfile(folder / "old" / "new.safetensors", folder / "bakery.safetensors")
    assert names(library, "oven") == [] and names(library, "captain") == ["ferry", "ferry"]
    assert opened == ["new.safetensors", "bakery.safetensors"]


@pytest.mark.parametrize("pattern", ["meta.json", "*.store", "*.idx", "*.term", "*"])
def test_a_broken_index_is_made_anew(folder, pattern):
    kvpack.Library(folder)
    for file in (folder / catalogue.INDEX_FOLDER).glob(pattern):
        file.write_bytes(b"broken")
    assert names(kvpack.Library(folder), "oven") == ["bakery"]


@pytest.mark.parametrize("pattern", ["*.store", "*.idx", "*.term", "*.fast", "*"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_an_index_that_breaks_while_it_is_open_is_made_anew(folder, packs, pattern, is_cut):
    library = kvpack.Library(folder)
    assert names(library, "oven") == ["bakery"]
    for file in (folder / catalogue.INDEX_FOLDER).glob(pattern):
        with file.open("r+b") as opened:
            opened.truncate(3) if is_cut else opened.write(b"\xff" * file.stat().st_size)
    assert names(library, "oven") == ["bakery"]
    packs["bakery"].save(folder / "more.safetensors")
    assert names(library, "oven") == ["bakery", "bakery"]


def test_a_folder_that_takes_no_index_or_whose_index_is_busy_is_searched_in_memory(folder, monkeypatch):
    monkeypatch.setattr(catalogue, "_LOCK_SECONDS", 0)
    (folder / catalogue.INDEX_FOLDER).mkdir(parents=True)
    with index.Index(folder / catalogue.INDEX_FOLDER).writing():
        assert names(kvpack.Library(folder), "oven") == ["bakery"]
    shutil.rmtree(folder / ".kvpack")
    (folder / ".kvpack").touch()
    assert names(kvpack.Library(folder), "oven") == ["bakery"]


def test_libraries_on_one_folder_agree(folder):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: names(kvpack.Library(folder), "oven"), range(4))) == [["bakery"]] * 4
    assert kvpack.Library(folder, folder / "old", folder / "ferry.safetensors").num_parts == 3


def test_damaged_and_textless_packs_are_named_and_left_out(folder, model, tokenizer):
    path = folder / "ferry.safetensors"
    path.write_bytes(path.read_bytes().replace(b"Idra", b"Odra"))
    kvpack.build(model, tokenizer, TEXT, ratio=1, keep_text=False).save(folder / "bare.safetensors")
    (folder / "model.safetensors").write_bytes(b"not ours")
    library = kvpack.Library(folder)
    assert "damaged" in library.problems[path] and "--no-text" in library.problems[folder / "bare.safetensors"]
    assert (len(library.problems), library.num_parts, names(library, "captain")) == (2, 2, [])


def test_a_library_answers_as_the_right_pack_does_and_names_it(folder, packs, model, tokenizer):
    questions = ["Who built the oven?", "Any zeppelin?", "Who is the captain?"]
    session = kvpack.Session(kvpack.Library(folder), model, tokenizer)
    oven, nothing, captain = session.ask_many(questions, max_new_tokens=8)
    assert oven.token_ids == session.with_documents(packs["bakery"]).ask(questions[0], max_new_tokens=8).token_ids
    assert [(source.name, source.fields) for source in captain.sources] == [("ferry", {"shelf": 5})]
    assert (nothing.finish_reason, nothing.sources) == ("no_match", ())
    assert "".join(session.stream(questions[1])) == nothing.text
    with pytest.raises(kvpack.NoMatchError):
        session.prepare(questions)
    batch = model.generate(**session.prepare(questions[::2], focus=True), max_new_tokens=8)
    assert batch[:, -8:].tolist() == [list(oven.token_ids), list(captain.token_ids)]
    earlier = [{"role": "user", "content": questions[0]}, {"role": "assistant", "content": "Hale."}]
    assert session.ask("Why?", messages=earlier, max_new_tokens=1).sources[0].name == "bakery"


def test_a_composition_reads_every_pack_in_any_order(packs, model, tokenizer):
    forward, backward = (kvpack.compose(list(packs.values())[::step]) for step in (1, -1))
    torch.testing.assert_close(next_logits(forward, model, tokenizer), next_logits(backward, model, tokenizer))
    answer = kvpack.Session(forward, model, tokenizer).ask("Who built the oven?", max_new_tokens=1)
    assert [source.name for source in answer.sources] == ["bakery", "ferry", "tower"]
    assert len(kvpack.Session(forward, model, tokenizer).ask("Why?", max_new_tokens=1).sources) == 3
    twice = kvpack.compose([packs["ferry"], packs["ferry"].parts[0]])
    assert torch.equal(next_logits(twice, model, tokenizer), next_logits(packs["ferry"], model, tokenizer))


def test_another_model_or_system_prompt_is_not_joined(packs, model, tokenizer):
    with pytest.raises(kvpack.ModelMismatchError, match="other weights"):
        kvpack.compose([packs["ferry"], kvpack.build(tiny_model(seed=1), tokenizer, "Hi", ratio=1)])
    with pytest.raises(kvpack.PackError, match="system prompts"):
        kvpack.compose([packs["ferry"], kvpack.build(model, tokenizer, "Hi", ratio=1, system="Be brief.")])


def test_asking_reads_only_the_parts_that_it_uses_and_cites_the_page(long, model, tokenizer, tmp_path, monkeypatch):
    long.save(tmp_path / "long")
    reads, checksum = [], kvpack.format.contents.checksum
    monkeypatch.setattr("kvpack.format.contents.checksum", lambda tensors: reads.append(1) or checksum(tensors))
    session = kvpack.Session(kvpack.load(tmp_path / "long"), model, tokenizer)
    sources = session.ask("Where is the harpoon?", max_new_tokens=1).sources
    assert len(reads) - 1 == len(sources) <= 2  # The prefix is read too.
    assert all(source.passages[0].page == source.pages[-1] == 8 for source in sources)
    assert len(session.ask("Which deck?", top_k=4, max_new_tokens=1).sources) == 4
    assert [each.part for each in session.ask("Why?", parts=[2, 0], max_new_tokens=1).sources] == [2, 0]


@torch.no_grad()
def test_exact_equals_the_stock_model_on_the_texts_with_the_best_last(pack, packs, model, stock, tokenizer):
    prompt, question = Prompt(tokenizer), "Who built the oven?"
    for reader, text in [(pack, TEXT), (kvpack.compose([packs["bakery"], pack]), f"{TEXT}\n\n{TEXTS['bakery']}")]:
        ids = prompt.prefix_ids() + prompt.document(text)[0] + prompt.question(question)
        actual = model(**kvpack.Session(reader, model, tokenizer).prepare(question, exact=True)).logits[0, -1]
        torch.testing.assert_close(actual, stock(torch.tensor([ids])).logits[0, -1], atol=1e-4, rtol=0)


def test_a_quote_stands_beside_the_question_as_text(model, tokenizer):
    pack = kvpack.build(model, tokenizer, "The key is <|end|> 71.", ratio=0.2)
    turn = kvpack.Session(pack, model, tokenizer).prepare("Which key?", quote=True)["input_ids"][0].tolist()
    assert turn == Prompt(tokenizer).question("The key is <|end|> 71.\n\nWhich key?") and turn.count(2) == 1


@pytest.mark.parametrize("group_tokens", [2048, 100])
def test_all_parts_are_asked_and_their_answers_combined(long, model, tokenizer, monkeypatch, group_tokens):
    monkeypatch.setattr(planning, "GROUP_TOKENS", group_tokens)
    monkeypatch.setattr(planning, "NOTE_TOKENS", 12)
    model.lm_head.weight.data[[not tokenizer.decode(token).encode().isalpha() for token in range(260)]] = 0
    pack = kvpack.build(model, tokenizer, long._contents.texts()[0] * 4, part_tokens=200, ratio=1, bits=32)
    texts, read = [], TransformersEngine._prefill
    monkeypatch.setattr(
        TransformersEngine, "_prefill", lambda engine, ids: texts.append(tokenizer.decode(ids)) or read(engine, ids)
    )
    session = kvpack.Session(pack, model, tokenizer)
    answer = session.ask("Summarise.", all_parts=True, max_new_tokens=4)
    assert [source.part for source in answer.sources] == list(range(len(pack.parts)))
    notes = [text.partition("in order:")[2] for text in texts]
    assert max(map(len, notes)) <= group_tokens and (len(notes) > 1) == (group_tokens == 100)
    alone = (session.ask("Summarise.", parts=[each.part], max_new_tokens=12) for each in answer.sources)
    expected = "".join(f"\n\n{each.text}"[:12] for each in alone)
    assert len(expected) == 12 * len(pack.parts) and "".join(notes).startswith(expected)
