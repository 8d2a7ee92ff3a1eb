"""The search by meaning, on stand-ins for its models that know a few words."""

import functools

import numpy as np
import pytest
import safetensors.numpy

import kvpack
from kvpack.readers.text import front_matter
from kvpack.search import models
from kvpack.search.encoder import Encoder
from kvpack.search.index import _checksum
from kvpack.search.words import language_of
from tests.tiny import tiny_model

CONCEPTS = [("holiday", "leave"), ("oven", "stove"), ("dog",)]
TEXTS = {"leave": "The staff get paid leave.", "oven": "The oven is allowed to cool."}


def concepts(text):
    return np.array([any(word in text.lower() for word in words) for words in CONCEPTS], dtype=np.float32)


class Models:
    """It stands in for each encoder too, whose tokenizer knows every word of ASCII that does not end in "en"."""

    def __init__(self):
        self.embedded, self.queries, self.reranked, self.tokenizer = [], [], [], self

    def encode(self, word, add_special_tokens):
        return [word] if word.isascii() and not word.endswith("en") else [*word]

    def embed(self, name, text, kind):
        if name == models.E5:
            (self.embedded if kind == "passage" else self.queries).append(text)
        return concepts(text)

    def logit(self, name, query, passage):
        self.reranked.append((query, passage))
        return 5.0 if concepts(query) @ concepts(passage) else -9.0


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.delenv("KVPACK_RETRIEVER")
    both = Models()
    monkeypatch.setattr(models, "_loaded", {})
    monkeypatch.setattr(models, "Encoder", lambda *_: both)
    monkeypatch.setattr(models, "_embed", both.embed)
    monkeypatch.setattr(models, "_logit", functools.cache(both.logit))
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


def test_no_model_runs_where_the_words_leave_no_doubt(folder, stand_ins):
    library, question = kvpack.Library(folder), "Is the oven allowed to cool?"
    assert names(library, question) == ["oven"] and not stand_ins.queries and not stand_ins.reranked
    assert names(library, question, top_k=2) == ["oven", "leave"]  # The words alone find only one of them.


ENGLISH = {models.E5, models.ENGLISH.reranker}
MULTILINGUAL = {*models.EMBEDDERS, models.MULTILINGUAL.reranker}


@pytest.mark.parametrize(
    ("texts", "query", "setting", "expected"),
    [
        (TEXTS, "How long is my holiday?", "", ENGLISH),
        (TEXTS, "Who is Łukasz Żółć?", "", ENGLISH),
        (TEXTS, "Wie lange dürfen wir verreisen?", "", MULTILINGUAL),
        (TEXTS, "休假有多少天", "", MULTILINGUAL),
        (TEXTS | {"zh": "员工每年有二十七天带薪假。"}, "How long is my holiday?", "", MULTILINGUAL),
        ({"fi": "Työntekijöillä on 27 päivää lomaa."}, "How long is my holiday?", "", MULTILINGUAL),
        (TEXTS, "休假有多少天", "english", ENGLISH),
        (TEXTS, "holiday", "multilingual", MULTILINGUAL),
    ],
)
def test_only_the_models_for_the_languages_at_hand_are_loaded(
    library_of, stand_ins, monkeypatch, texts, query, setting, expected
):
    monkeypatch.setenv("KVPACK_SEARCH_MODELS", setting)
    assert library_of(texts).search(query) and models._loaded.keys() == expected


def test_an_unknown_choice_of_models_is_named(folder, stand_ins, monkeypatch):
    monkeypatch.setenv("KVPACK_SEARCH_MODELS", "german")
    with pytest.raises(kvpack.OptionError, match="english or multilingual; got 'german'"):
        kvpack.Library(folder).search("oven")


def test_a_document_is_foreign_by_its_prose_and_not_by_a_name_or_a_quotation():
    assert language_of("Der Ofen ist heiß, und das Brot ist nicht fertig.") == "foreign"
    assert language_of('Ludwig von der Mühle of Los Angeles wrote "Der Ofen ist heiß" on the wall.') == "english"
    assert language_of("| KTR-10 | 4.50 |") is None


def test_an_index_and_vectors_of_an_earlier_release_are_replaced(folder, stand_ins):
    (older := folder / ".kvpack" / "index-7").mkdir(parents=True)
    digests, vectors = np.arange(2), np.ones((2, 2, 3), np.float16)  # Each row had the vectors of both embedders.
    stored = {"digests": digests, "vectors": vectors, "checksum": np.frombuffer(_checksum(digests, vectors), np.uint8)}
    safetensors.numpy.save_file(stored, path := folder / ".kvpack" / "vectors")
    assert names(kvpack.Library(folder), "stove") == ["oven"] and not older.exists()
    assert safetensors.numpy.load_file(path)["vectors"].shape == (2, 3)


def test_a_stray_word_is_declined_unless_the_user_insists(folder, stand_ins, model, tokenizer):
    library, question = kvpack.Library(folder), "Are dogs allowed?"
    assert kvpack.Session(library, model, tokenizer).ask(question).finish_reason == "no_match"
    assert library.declines(question)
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

    monkeypatch.setattr(models, "Encoder", Encoder)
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
