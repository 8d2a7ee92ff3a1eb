"""Find passages by their words, with BM25 from tantivy, and by their meaning, with embeddings."""

import difflib
import math
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tantivy
from numpy.typing import NDArray

from kvpack.documents.passages import Passage, Placed, Source, placed_passages, source_of_part
from kvpack.documents.tables import without_rules
from kvpack.format.container import stamp_of
from kvpack.format.document import Outline
from kvpack.format.header import Header, SourceInfo
from kvpack.format.readers import OWNER
from kvpack.progress import Progress, silent
from kvpack.search import models, names
from kvpack.search.vectors import Vectors, digest_of
from kvpack.search.words import ANALYZER, spaced, words_of

MAX_QUERY_WORDS = 4096  # Of those that the index has. Beyond that the commonest, which count least, are left out.
_GROUP_SCORE = 1000.0  # It is more than any words score, so that a passage with more of the names comes first.
_LEAST_LIKENESS, _MAX_SPELLINGS = 0.8, 2000  # One letter in five may be wrong, but not one of the first two.
_SEAL = "seal.json"  # tantivy does not check its files as it opens them, and panics on a broken one.

_SCHEMA = (
    tantivy.SchemaBuilder()
    .add_text_field("key", tokenizer_name="raw", index_option="basic")
    .add_text_field("words", tokenizer_name="words", index_option="freq")
    .add_text_field("terms", tokenizer_name="raw", index_option="basic")
    .add_bytes_field("found", stored=True)
    .add_integer_field("digest", fast=True)
    .add_integer_field("key_digest", fast=True)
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
    passage: Passage
    context: str
    is_pending: bool
    terms: frozenset[str]
    place: int


class Scope(NamedTuple):
    """The passages to search: those under these keys, or under any, but not under those left out."""

    keys: Collection[str] | None = None
    left_out: Collection[str] = ()


class Hit(NamedTuple):
    """A passage that a search found."""

    key: str
    source: Source
    """Its part, without a score or fields."""
    passage: Passage
    text: str
    """The passage below its title and headings, as it was indexed."""
    score: float
    terms: frozenset[str]
    """Its codes, clause numbers and file name, as names.py makes them."""
    place: int
    """How many passages of its part come before it."""

    @property
    def part(self) -> tuple[str, int]:
        return self.key, self.source.part


class _Table(NamedTuple):
    """All the passages of one state of the index, a row each."""

    searcher: tantivy.Searcher
    addresses: list[tantivy.DocAddress]
    key_digests: NDArray[np.int64]
    vectors: NDArray[np.float32]  # [passages, embedders, D]


class Writer:
    """Adds and removes passages. Each belongs to a key, which stands for one pack."""

    def __init__(self, writer: tantivy.IndexWriter, searcher: tantivy.Searcher) -> None:
        self._writer, self._searcher, self._removed = writer, searcher, set[str]()
        self._outlined: tuple[Header, Outline, set[str]] | None = None

    def add(self, key: str, header: Header, index: int, text: str) -> None:
        if self._outlined is None or self._outlined[0] is not header:
            self._outlined = header, Outline(header.source.headings), names.document_terms(header.source.name, text)
        _, outline, terms = self._outlined
        passages = placed_passages(text, header.parts[index].span, header.source, outline)
        self.add_passages(key, source_of_part(header, index, None), passages, terms | names.kind_terms(text))

    def add_passages(self, key: str, source: Source, passages: Iterable[Placed], terms: Iterable[str] = ()) -> None:
        """Every passage gets these terms beside its own."""
        labels, shared = (source.name, source.part, source.num_parts, source.pages), frozenset(terms)
        for place, (passage, context, headings) in enumerate(passages):
            own = shared | names.passage_terms(passage, context, headings)
            self._add(_Found(key, *labels, passage, context, source.is_pending, own, place))

    def _add(self, found: _Found) -> None:
        entry = tantivy.Document(key=found.key, words=spaced(text := _indexed(found.passage, found.context)))
        for term in found.terms:
            entry.add_text("terms", term)
        entry.add_bytes("found", msgspec.json.encode(found))
        entry.add_integer("digest", digest_of(text))
        entry.add_integer("key_digest", digest_of(found.key))
        self._writer.add_document(entry)

    def note(self, key: str, note: bytes) -> None:
        """Store something beside a key's passages, in the same commit."""
        entry = tantivy.Document(key=key)
        entry.add_boolean("is_note", True)
        entry.add_bytes("note", note)
        self._writer.add_document(entry)

    def remove(self, key: str) -> None:
        self._writer.delete_documents_by_term("key", key)
        self._removed.add(key)

    def rewrite(self, notes: Mapping[str, bytes]) -> None:
        """Write every key anew that has not been removed. notes has the note of each key that there is.

        tantivy only marks a passage as removed, and deletes a file once all of its passages are.
        """
        kept = notes.keys() - self._removed
        for key in sorted(kept):
            self.remove(key)
            self.note(key, notes[key])
        for address in sorted(_addresses(self._searcher), key=lambda each: (each.segment_ord, each.doc)):
            if (found := _found_at(self._searcher, address)).key in kept:
                self._add(found)


class Index:
    """A search index, in a folder or in memory. Its failures are ValueError or OSError."""

    def __init__(self, folder: Path | None = None, vectors: Vectors | None = None) -> None:
        self._folder, self._vectors = folder, vectors or Vectors(None)
        self._table: _Table | None = None
        self._sealed: dict[str, tuple[int, int]] = {}
        if folder is not None and (folder / _SEAL).exists():
            self._sealed = msgspec.json.decode((folder / _SEAL).read_bytes(), type=dict[str, tuple[int, int]])
        self.check()
        self._index = tantivy.Index(_SCHEMA, None if folder is None else str(folder))
        self._index.register_tokenizer("words", ANALYZER)
        self._index.config_reader("manual")

    def check(self) -> None:
        """Raise if one of its files has been changed. It maps them, so reading one that has shrunk would crash."""
        for name, sealed in self._sealed.items():
            if (stamp := stamp_of(f"{self._folder}/{name}")) and (stamp[2], stamp[1]) != sealed:
                raise ValueError("A file of the index has been changed.")

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """All that is written takes effect at the end, or not at all. One process can write at a time."""
        writer = self._index.writer(heap_size=64_000_000, num_threads=1)
        try:
            self._table = None
            self._index.reload()
            yield Writer(writer, self._index.searcher())
            writer.commit()
        finally:
            writer.wait_merging_threads()
        if self._folder is not None:
            draft = self._folder / f".{uuid.uuid4().hex}"
            self._sealed = _segments(self._folder)
            draft.write_bytes(msgspec.json.encode(self._sealed))
            draft.replace(self._folder / _SEAL)
            for path in self._folder.iterdir():
                with suppress(FileNotFoundError):  # Another process has merged it away.
                    OWNER.restrict(path)
        self._index.reload()

    def notes(self) -> Iterable[bytes]:
        searcher = self._index.searcher()
        query = tantivy.Query.term_query(_SCHEMA, "is_note", True, "basic")
        hits = searcher.search(query, limit=searcher.num_docs + 1).hits
        return (searcher.doc(address)["note"][0] for _, address in hits)

    def by_words(self, query: str, num_parts: int, scope: Scope) -> list[Hit]:
        """The best passages, enough to name so many parts. The query is only ever words: it has no syntax."""
        words = self._words(query)
        return self._best(_within(tantivy.Query.boolean_query(words), scope), num_parts) if words else []

    def by_terms(
        self, groups: Sequence[Sequence[str]], hints: Mapping[str, float], query: str, num_parts: int, scope: Scope
    ) -> list[Hit]:
        """The passages with a term of the most groups. Hints and the query's words order them, and then their place."""
        some = tantivy.Query.boolean_query([(tantivy.Occur.Should, _any_of("terms", g, _GROUP_SCORE)) for g in groups])
        bonuses = [(tantivy.Occur.Should, _any_of("terms", [term], score)) for term, score in hints.items()]
        wanted = tantivy.Query.boolean_query([(tantivy.Occur.Must, some), *bonuses, *self._words(query)])
        hits = self._best(_within(wanted, scope), num_parts)
        hits.sort(key=lambda hit: (-hit.score, hit.source.part, hit.place))
        return [hit._replace(score=1 + hit.score % _GROUP_SCORE) for hit in hits]

    def count(self, terms: Sequence[str], scope: Scope) -> int:
        """How many passages have one of these terms."""
        searcher = self._index.searcher()
        if not any(searcher.doc_freq("terms", term) for term in terms):
            return 0
        result: Any = searcher.search(_within(_any_of("terms", terms), scope), 1, True)
        return int(result.count)

    def _words(self, query: str) -> list[tuple[tantivy.Occur, tantivy.Query]]:
        searcher = self._index.searcher()
        counts = {word: searcher.doc_freq("words", word) for word in dict.fromkeys(words_of(query))}
        words = sorted(filter(counts.get, counts), key=counts.__getitem__)[:MAX_QUERY_WORDS]
        return [(tantivy.Occur.Should, tantivy.Query.term_query(_SCHEMA, "words", word, "freq")) for word in words]

    def _best(self, wanted: tantivy.Query, num_parts: int) -> list[Hit]:
        searcher, limit = self._index.searcher(), _pool(num_parts)
        while True:
            found = searcher.search(wanted, min(limit, searcher.num_docs + 1), False).hits
            hits = [_hit(searcher, address, score) for score, address in found]
            if len({hit.part for hit in hits}) >= num_parts or len(hits) < limit:
                return hits
            limit *= 4  # A few long parts had all the best passages.

    def by_meaning(self, embedder: str, query: str, num_parts: int, scope: Scope) -> list[Hit]:
        """The same by the cosine between this model's embeddings."""
        table, limit = self.embed_passages(), _pool(num_parts)
        if not table.addresses:
            return []
        # Unlike @, einsum starts no threads of numpy's own, which would spin beside torch's for a while after.
        own = table.vectors[:, models.EMBEDDERS.index(embedder)]
        cosines, rows = np.einsum("pd,d->p", own, models.embed_query(embedder, query)), np.arange(len(own))
        if scope.keys is not None:
            rows = rows[np.isin(table.key_digests, list(map(digest_of, scope.keys)))]
        if scope.left_out:
            rows = rows[~np.isin(table.key_digests[rows], list(map(digest_of, scope.left_out)))]
        rows = rows[np.argsort(-cosines[rows], kind="stable")]
        while True:
            hits = [_hit(table.searcher, table.addresses[row], float(cosines[row])) for row in rows[:limit]]
            if len({hit.part for hit in hits}) >= num_parts or len(hits) < limit:
                return hits
            limit *= 4

    def embed_passages(self, progress: Progress = silent) -> _Table:
        """Give every passage its vector, if that has not been done since the index last changed."""
        if self._table is None:
            searcher = self._index.searcher()
            addresses = _addresses(searcher)
            digests: Any = searcher.fast_field_values("digest", addresses)
            vectors = self._vectors.of(digests, lambda row: _hit(searcher, addresses[row], 0).text, progress)
            key_digests = np.array(searcher.fast_field_values("key_digest", addresses), dtype=np.int64)
            self._table = _Table(searcher, addresses, key_digests, vectors)
        return self._table

    def forget_vectors(self) -> None:
        """Remove the vectors of passages that it no longer has. This needs no model."""
        searcher = self._index.searcher()
        digests: Any = searcher.fast_field_values("digest", _addresses(searcher))
        self._vectors.keep_only(set(digests))

    def respelt(self, word: str, scope: Scope) -> str:
        """The documents' own word for one that they lack and that is nearly the same, or that it is the start of."""
        searcher, stems = self._index.searcher(), words_of(word)
        if len(stems) != 1 or searcher.doc_freq("words", stems[0]):
            return word
        known = [term for term, _ in searcher.terms_with_prefix("words", stems[0][:2], limit=_MAX_SPELLINGS)]
        longer = [term for term in known if term.startswith(stems[0])]
        for term in difflib.get_close_matches(stems[0], known, 1, _LEAST_LIKENESS) or longer[:1]:
            wanted = _within(tantivy.Query.term_query(_SCHEMA, "words", term, "freq"), scope)
            for _, address in searcher.search(wanted, 1, False).hits:
                written = re.findall(r"\w+", _hit(searcher, address, 0).text.lower())
                return next((each for each in written if words_of(each) == [term]), word)
        return word

    def coverage(self, query: str, text: str) -> float:
        """The share of the query's words that the text has. Rare words count for more, and unknown ones most."""
        searcher, own = self._index.searcher(), set(words_of(text))
        weights = {
            word: math.log1p(searcher.num_docs / (searcher.doc_freq("words", word) + 0.5)) for word in words_of(query)
        }
        return sum(weight for word, weight in weights.items() if word in own) / (sum(weights.values()) or 1)


def _any_of(field: str, values: Iterable[str], score: float = 0.0) -> tantivy.Query:
    return tantivy.Query.const_score_query(tantivy.Query.term_set_query(_SCHEMA, field, list(values)), score)


def _within(wanted: tantivy.Query, scope: Scope) -> tantivy.Query:
    limits = [] if scope.keys is None else [(tantivy.Occur.Must, _any_of("key", scope.keys))]
    limits += [(tantivy.Occur.MustNot, _any_of("key", scope.left_out))] if scope.left_out else []
    return tantivy.Query.boolean_query([(tantivy.Occur.Must, wanted), *limits]) if limits else wanted


def _pool(num_parts: int) -> int:
    return 10 * num_parts + 30


def _indexed(passage: Passage, context: str) -> str:
    return f"{context}\n{without_rules(passage.text)}".lstrip()


def _addresses(searcher: tantivy.Searcher) -> list[tantivy.DocAddress]:
    """Those of all the passages."""
    found = searcher.search(tantivy.Query.exists_query("digest"), searcher.num_docs + 1, False).hits
    return [address for _, address in found]


def _found_at(searcher: tantivy.Searcher, address: tantivy.DocAddress) -> _Found:
    return msgspec.json.decode(searcher.doc(address)["found"][0], type=_Found)


def _hit(searcher: tantivy.Searcher, address: tantivy.DocAddress, score: float) -> Hit:
    found = _found_at(searcher, address)
    source = Source(found.name, found.part, found.num_parts, found.pages, is_pending=found.is_pending)
    return Hit(
        found.key, source, found.passage, _indexed(found.passage, found.context), score, found.terms, found.place
    )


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
            writer.add_passages(str(number), Source(None, 0), placed_passages(text, None, unnamed))
    return index
