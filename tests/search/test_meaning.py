"""The search by meaning, on stand-ins for its models that know a few words."""

import functools

import numpy as np
import pytest

import kvpack
from kvpack.readers.text import front_matter
from kvpack.search import models
from tests.tiny import tiny_model

CONCEPTS = [("holiday", "leave"), ("oven", "stove"), ("dog",)]
TEXTS = {"leave": "Staff get paid leave.", "oven": "The oven is allowed to cool."}


def concepts(text):
    return np.array([any(word in text.lower() for word in words) for words in CONCEPTS], dtype=np.float32)


class Models:
    def __init__(self):
        self.embedded, self.reranked = [], []

    def embed(self, name, text, kind):
        self.embedded += [text] if (name, kind) == (models.ENGLISH, "passage") else []
        return concepts(text)

    def relevance(self, query, passage):
        self.reranked.append((query, passage))
        return 5.0 if concepts(query) @ concepts(passage) else -9.0


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.delenv("KVPACK_RETRIEVER")
    monkeypatch.setattr(models, "_loaded", dict.fromkeys([*models.EMBEDDERS, models.RERANKER]))
    monkeypatch.setattr(models, "_embed", (both := Models()).embed)
    monkeypatch.setattr(models, "_relevance", functools.cache(both.relevance))
    models.forget_queries()
    yield both
    models.forget_queries()


@pytest.fixture(scope="module")
def packs(tokenizer):
    return {name: kvpack.build(tiny_model(), tokenizer, text, name=name, ratio=1) for name, text in TEXTS.items()}


@pytest.fixture
def folder(packs, tmp_path):
    for name, pack in packs.items():
        pack.save(tmp_path / f"{name}.safetensors")
    return tmp_path


def names(documents, query, **options):
    return [source.name for source in documents.search(query, **{"top_k": 1} | options)]


def test_the_reranker_runs_only_where_words_and_meaning_leave_a_doubt(folder, stand_ins):
    library = kvpack.Library(folder)
    assert names(library, "paid leave") == ["leave"] and not stand_ins.reranked
    assert names(library, "Is a holiday allowed?") == ["leave"] and stand_ins.reranked
    assert names(library, "Is a holiday allowed?", retriever="words") == ["oven"]


def test_a_stray_word_is_declined_unless_the_user_insists(folder, stand_ins, model, tokenizer):
    library, question = kvpack.Library(folder), "Are dogs allowed?"
    assert kvpack.Session(library, model, tokenizer).ask(question).finish_reason == "no_match" and library.declines(
        question
    )
    assert not library.declines(question, top_k=1) and not library.declines(question, retriever="words")
    assert not kvpack.compose([library.load(path) for path in library.paths]).declines(question)


def test_each_passage_is_embedded_once_and_forgotten_with_its_pack(folder, packs, stand_ins):
    vectors = folder / ".kvpack" / "vectors"
    assert names(kvpack.Library(folder), "stove") == names(library := kvpack.Library(folder), "stove") == ["oven"]
    size = vectors.stat().st_size
    (folder / "oven.safetensors").unlink()
    packs["leave"].save(folder / "copy.safetensors")
    assert names(library, "stove", top_k=5) == ["leave", "leave"]
    assert len(stand_ins.embedded) == 2 and vectors.stat().st_size < size


@pytest.mark.parametrize(
    "damage", [lambda data: b"broken", lambda data: data[:-40] + bytes(40), lambda data: data[:-1]]
)
def test_damaged_vectors_are_made_anew(folder, stand_ins, damage):
    names(kvpack.Library(folder), "stove")
    (vectors := folder / ".kvpack" / "vectors").write_bytes(damage(vectors.read_bytes()))
    assert names(kvpack.Library(folder), "stove") == ["oven"] and len(stand_ins.embedded) == 4


@pytest.mark.parametrize(("most_tokens", "num_embedded"), [(10, 1), (1000, 2)])
def test_only_a_long_pack_keeps_its_vectors_beside_it(folder, stand_ins, monkeypatch, most_tokens, num_embedded):
    monkeypatch.setattr("kvpack.ask.pack._MAX_UNSAVED_TOKENS", most_tokens)
    for _ in range(2):
        assert names(kvpack.load(folder / "oven.safetensors"), "stove") == ["oven"]
    assert len(stand_ins.embedded) == num_embedded


@pytest.fixture
def offline(stand_ins, monkeypatch):
    def fetch(name, progress, file):
        raise OSError("No network.")

    monkeypatch.setattr(models, "_loaded", {})
    monkeypatch.setattr(models, "_fetch", fetch)


def test_without_its_models_a_search_fails_unless_words_were_asked_for(folder, packs, offline, stand_ins, monkeypatch):
    for documents in (kvpack.Library(folder), kvpack.compose([*packs.values()])):
        with pytest.raises(kvpack.ModelError, match="--retriever words"):
            documents.search("oven")
        assert names(documents, "oven", retriever="words") == ["oven"]
    monkeypatch.setattr(models, "Encoder", lambda *_: stand_ins)  # The network is back.
    assert names(kvpack.Library(folder), "stove") == ["oven"]


@pytest.mark.parametrize("command", ["ask . oven?", "search . oven", "chat .", "serve . --port 0"])
def test_no_verb_goes_by_words_unasked(folder, offline, run, model_folder, monkeypatch, command):
    monkeypatch.setattr("kvpack.serving.server._run", lambda *_: None)
    result = run(*command.split(), *([] if command.startswith("search") else ["-m", model_folder]))
    assert (result.status, result.out) == (1, "") and "--retriever words" in result.err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("---\nv: 1.10\nday: 2024-01-02\ntags:\n  - a\n---\nText", {"v": "1.10", "day": "2024-01-02", "tags": ["a"]}),
        ("---\na: &a [x]\nb: [*a, *a]\nc: {d: e}\n---\n", {"a": ["x"], "b": []}),
        ("---\nA rule, and then another.\n---\n", {}),
        ("---\na: [\n---\n", {}),
        ("a: b\n", {}),
    ],
)
def test_front_matter_is_flat_text(text, expected):
    assert front_matter(text) == expected
