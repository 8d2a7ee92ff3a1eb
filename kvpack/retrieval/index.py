"""Rank parts by BM25 over their passages, with tantivy."""

import re
import unicodedata
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import tantivy

from kvpack.documents.passages import Passage, Source, passages_of, source_of_part
from kvpack.format.header import Header, SourceInfo

MAX_QUERY_WORDS = 4096  # Of those that the index has. Beyond that the commonest, which count least, are left out.
PASSAGES_PER_PART = 3
# What a part's second-best passage adds to the score of its best.
SECOND_PASSAGE = 0.2
_SEAL = "seal.json"  # tantivy does not check its files as it opens them, and panics on a broken one.

# Scripts without spaces are searched by pairs of characters. Han is also searched by single ones.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff]+")
_FILLERS = """a about all also am an and any are as at be been being but by can could did do does for from had has have
he her him his how i if in into is it its many me much my of on or our s she should so some t tell than that the their
them then there these they this those to us was we were what when where which who whom whose why will with would you
your 的 了 是 在 有 和 什 么 什么 哪 哪个 哪些 谁 多少 吗 呢 是什"""
_ANALYZER = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(r"[\p{L}\p{M}\p{N}]+"))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.custom_stopword(_FILLERS.split()))
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)
_SCHEMA = (
    tantivy.SchemaBuilder()
    .add_text_field("key", tokenizer_name="raw", index_option="basic")
    .add_text_field("words", tokenizer_name="words", index_option="freq")
    .add_bytes_field("found", stored=True)
    .add_boolean_field("is_note", indexed=True)
    .add_bytes_field("note", stored=True)
    .build()
)


class _Found(msgspec.Struct, array_like=True):
    key: str
    name: str | None
    part: int
    num_parts: int
    pages: tuple[int, ...]
    fields: dict[str, Any]
    passage: Passage


class Writer:
    """Adds and removes passages. Each belongs to a key, which stands for one pack."""

    def __init__(self, writer: tantivy.IndexWriter) -> None:
        self._writer = writer

    def add(self, key: str, header: Header, index: int, text: str) -> None:
        passages = passages_of(text, header.parts[index].span, header.source)
        self.add_passages(key, source_of_part(header, index, None), passages)

    def add_passages(self, key: str, source: Source, passages: Iterable[tuple[Passage, str]]) -> None:
        labels = source.name, source.part, source.num_parts, source.pages, source.fields
        for passage, context in passages:
            entry = tantivy.Document(key=key, words=_spaced(f"{context}\n{passage.text}"))
            entry.add_bytes("found", msgspec.json.encode(_Found(key, *labels, passage)))
            self._writer.add_document(entry)

    def note(self, key: str, note: bytes) -> None:
        """Store something beside a key's passages, in the same commit."""
        entry = tantivy.Document(key=key)
        entry.add_boolean("is_note", True)
        entry.add_bytes("note", note)
        self._writer.add_document(entry)

    def remove(self, key: str) -> None:
        self._writer.delete_documents_by_term("key", key)


class Index:
    """A search index, in a folder or in memory. Its failures are ValueError or OSError."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        if folder is not None and (folder / _SEAL).exists():
            sealed = msgspec.json.decode((folder / _SEAL).read_bytes(), type=dict[str, tuple[int, int]])
            if any(sealed.get(name, stamp) != stamp for name, stamp in _segments(folder).items()):
                raise ValueError("A file of the index has been changed.")
        self._index = tantivy.Index(_SCHEMA, None if folder is None else str(folder))
        self._index.register_tokenizer("words", _ANALYZER)
        self._index.config_reader("manual")

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """All that is written takes effect at the end, or not at all. One process can write at a time."""
        writer = self._index.writer(heap_size=64_000_000, num_threads=1)
        try:
            self._index.reload()
            yield Writer(writer)
            writer.commit()
        finally:
            writer.wait_merging_threads()
        if self._folder is not None:
            draft = self._folder / f".{uuid.uuid4().hex}"
            draft.write_bytes(msgspec.json.encode(_segments(self._folder)))
            draft.replace(self._folder / _SEAL)
        self._index.reload()

    def notes(self) -> Iterable[bytes]:
        searcher = self._index.searcher()
        query = tantivy.Query.term_query(_SCHEMA, "is_note", True, "basic")
        hits = searcher.search(query, limit=searcher.num_docs + 1).hits
        return (searcher.doc(address)["note"][0] for _, address in hits)

    def search(self, query: str, count: int) -> Sequence[tuple[str, Source]]:
        """The best parts, each with its pack's key. The query is only ever words: it has no syntax."""
        searcher, limit = self._index.searcher(), 10 * count + 30
        counts = {word: searcher.doc_freq("words", word) for word in dict.fromkeys(_ANALYZER.analyze(_spaced(query)))}
        words = sorted(filter(counts.get, counts), key=counts.__getitem__)[:MAX_QUERY_WORDS]
        terms = [(tantivy.Occur.Should, tantivy.Query.term_query(_SCHEMA, "words", word, "freq")) for word in words]
        parts: dict[tuple[str, int], list[tuple[float, _Found]]] = {}
        while terms:
            hits = searcher.search(tantivy.Query.boolean_query(terms), min(limit, searcher.num_docs + 1), False).hits
            parts.clear()
            for score, address in hits:
                found = msgspec.json.decode(searcher.doc(address)["found"][0], type=_Found)
                parts.setdefault((found.key, found.part), []).append((score, found))
            if len(parts) >= count or len(hits) < limit:
                break
            limit *= 4  # A few long parts had all the best passages.
        ranked = [(key, _scored(passages)) for (key, _), passages in sorted(parts.items())]
        return sorted(ranked, key=lambda entry: -(entry[1].score or 0))[:count]


def _segments(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file that a commit names. Those never change."""
    meta = (folder / "meta.json").read_text().replace("-", "")
    statuses = {
        path.name: path.stat() for path in folder.glob("[!.]*") if path.name[:32] in meta and path.suffix != ".json"
    }
    return {name: (status.st_size, status.st_mtime_ns) for name, status in statuses.items()}


def index_texts(texts: Sequence[str]) -> Index:
    """An index of these texts in memory, with each text's number as its key."""
    index, unnamed = Index(), SourceInfo(name=None, sha256="", has_text=True)
    with index.writing() as writer:
        for number, text in enumerate(texts):
            writer.add_passages(str(number), Source(None, 0), passages_of(text, None, unnamed))
    return index


def _scored(passages: list[tuple[float, _Found]]) -> Source:
    scores, founds = zip(*passages[:PASSAGES_PER_PART], strict=True)
    score = scores[0] + SECOND_PASSAGE * sum(scores[1:2])
    best = founds[0]
    labels = best.name, best.part, best.num_parts, best.pages, best.fields
    return Source(*labels, score=score, passages=tuple(found.passage for found in founds))


def _spaced(text: str) -> str:
    def pieces(match: re.Match[str]) -> str:
        run = match[0]
        singles = [character for character in run if len(run) == 1 or "\u3400" <= character <= "\u9fff"]
        return f" {' '.join([*singles, *map(str.__add__, run, run[1:])])} "

    return _UNSPACED.sub(pieces, unicodedata.normalize("NFKC", text))
