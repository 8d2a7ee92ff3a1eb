"""The index of passages. It finds them by their words, with tantivy's BM25, and by their meaning, with embeddings."""

import difflib
import hashlib
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
import tantivy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvpack.documents.passages import Passage, Source, passages_of, source_of_part, without_rules
from kvpack.errors import PackError
from kvpack.format.document import Outline
from kvpack.format.files import decode_path, read_header, stamp_of
from kvpack.format.guard import OWNER, Guard
from kvpack.format.header import Header, SourceInfo
from kvpack.progress import Progress, silent
from kvpack.search import models, names
from kvpack.search.words import ANALYZER, Language, language_of, spaced, words_of

CACHE_FOLDER = ".kvpack"
MAX_QUERY_WORDS = 4096  # Of a longer query only the rarest words are used, since they count most.
_GROUP_SCORE = 1000.0  # More than any words can score, so that a passage with more of the names comes first.
_LEAST_LIKENESS, _MAX_SPELLINGS = 0.8, 2000  # One letter in five may be wrong, but not one of the first two.
# This file has the size and time of each of the others. tantivy does not check them, and panics on a broken one.
_SEAL = "seal.json"
_SHORT_BACKLOG = 32  # Embedding this many passages is never deferred.
_SAVE_SECONDS = 60  # Embeddings are saved this often, so that little is lost if a long run is stopped.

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


class Candidate(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True):
    """A passage as the index stores it, with the score that a search has given it."""

    key: str
    """What the passage was added under, which stands for its pack."""
    name: str | None
    part: int
    num_parts: int
    pages: tuple[int, ...]
    passage: Passage
    context: str
    """The document's name and title, and the headings above the passage, in one line."""
    is_pending: bool
    terms: frozenset[str]
    """The codes, clause numbers and file name that it has, as names.py writes them."""
    place: int
    """How many passages of its part come before it."""
    score: float = 0.0

    @property
    def text(self) -> str:
        """What the search matches."""
        return f"{self.context}\n{without_rules(self.passage.text)}".lstrip()

    @property
    def identity(self) -> tuple[str, int, Passage]:
        return self.key, self.part, self.passage

    def scored(self, score: float) -> "Candidate":
        return msgspec.structs.replace(self, score=score)


class Scope(NamedTuple):
    """The passages to search: those under these keys, or all if that is None, but not those under the keys left out."""

    keys: Collection[str] | None = None
    left_out: Collection[str] = ()


@dataclass
class _Embedded:
    """All the passages of one state of the index, a row each."""

    searcher: tantivy.Searcher
    addresses: list[tantivy.DocAddress]
    key_digests: NDArray[np.int64]
    vectors: NDArray[np.float32]  # [passages, D]
    missing: dict[int, list[int]]
    """The rows that have no vector yet, by the digest of their text."""

    def put(self, digest: int, vector: NDArray[np.float16]) -> None:
        if not self.vectors.size:
            self.vectors = np.zeros((len(self.addresses), len(vector)), np.float32)
        self.vectors[self.missing.pop(digest)] = vector


class Writer:
    """Adds and removes passages."""

    def __init__(self, writer: tantivy.IndexWriter, searcher: tantivy.Searcher) -> None:
        self._writer, self._searcher, self._removed = writer, searcher, set[str]()
        self._document: tuple[Header, Outline, set[str]] | None = None  # What the parts of one pack share.

    def add(self, key: str, header: Header, index: int, text: str) -> None:
        """Add the passages of one of a pack's parts."""
        if self._document is None or self._document[0] is not header:
            self._document = header, Outline(header.source.headings), names.document_terms(header.source.name, text)
        _, outline, terms = self._document
        passages = passages_of(text, header.parts[index].span, header.source, outline)
        title, source = names.title_words(header.source), source_of_part(header, index, None)
        languages = {_language_term(language)} if (language := language_of(text)) else set()
        self.add_passages(key, source, passages, title, terms | names.kind_terms(text) | languages)

    def add_passages(
        self,
        key: str,
        source: Source,
        passages: Iterable[tuple[Passage, tuple[str, ...]]],
        title: str = "",
        terms: Iterable[str] = (),
    ) -> None:
        """Each passage comes with its headings. All are indexed with the title and these terms too."""
        labels, shared = (source.name, source.part, source.num_parts, source.pages), frozenset(terms)
        for place, (passage, headings) in enumerate(passages):
            context = " ".join(dict.fromkeys([title, *headings]))
            own = shared | names.passage_terms(passage, context, headings)
            self._add(Candidate(key, *labels, passage, context, source.is_pending, own, place))

    def _add(self, candidate: Candidate) -> None:
        entry = tantivy.Document(key=candidate.key, words=spaced(text := candidate.text))
        for term in candidate.terms:
            entry.add_text("terms", term)
        entry.add_bytes("found", msgspec.json.encode(candidate))
        entry.add_integer("digest", _digest(text))
        entry.add_integer("key_digest", _digest(candidate.key))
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
        """Erase the text of the removed passages from the disk, by writing all others again. notes has each key's note.

        tantivy only marks a passage as removed, and deletes a file once all of its passages are.
        """
        kept = notes.keys() - self._removed
        for key in sorted(kept):
            self.remove(key)
            self.note(key, notes[key])
        for address in sorted(_addresses(self._searcher), key=lambda each: (each.segment_ord, each.doc)):
            if (candidate := _stored(self._searcher, address)).key in kept:
                self._add(candidate)


class Index:
    """A search index, in a folder or in memory. Its failures are ValueError or OSError."""

    def __init__(self, folder: Path | None = None, vectors: "Vectors | None" = None, *, defers: bool = False) -> None:
        """With defers, a search does not wait for many passages to be embedded. That is left to embed_some."""
        self._folder, self._vectors, self._defers = folder, vectors or Vectors(None), defers
        self._embedded: dict[str, _Embedded] = {}  # By embedder.
        self._sealed: dict[str, tuple[int, int]] = {}
        if folder is not None and (folder / _SEAL).exists():
            self._sealed = msgspec.json.decode((folder / _SEAL).read_bytes(), type=dict[str, tuple[int, int]])
        self.check()
        self._index = tantivy.Index(_SCHEMA, None if folder is None else str(folder))
        self._index.register_tokenizer("words", ANALYZER)
        self._index.config_reader("manual")

    def check(self) -> None:
        """Raise if one of the files has been changed. tantivy maps them, so reading one that has shrunk would crash."""
        for name, sealed in self._sealed.items():
            if (stamp := stamp_of(f"{self._folder}/{name}")) and (stamp.size, stamp.mtime) != sealed:
                raise ValueError("A file of the index has been changed.")

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """All that is written takes effect at the end, or not at all. One process can write at a time."""
        writer = self._index.writer(heap_size=64_000_000, num_threads=1)
        try:
            self._embedded = {}
            self._index.reload()
            yield Writer(writer, self._index.searcher())
            writer.commit()
        finally:
            writer.wait_merging_threads()
        if self._folder is not None:
            draft = self._folder / f".{uuid.uuid4().hex}"
            self._sealed = _segment_files(self._folder)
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

    def by_words(self, query: str, num_parts: int, scope: Scope) -> list[Candidate]:
        """The best passages by BM25, from at least num_parts parts if it can. The query has no syntax."""
        words = self._words(query)
        return self._best(_within(tantivy.Query.boolean_query(words), scope), num_parts) if words else []

    def by_terms(
        self, groups: Sequence[Sequence[str]], hints: Mapping[str, float], query: str, num_parts: int, scope: Scope
    ) -> list[Candidate]:
        """The passages with a term of the most groups. Hints and the query's words order them, and then their place."""
        some = tantivy.Query.boolean_query([(tantivy.Occur.Should, _any_of("terms", g, _GROUP_SCORE)) for g in groups])
        bonuses = [(tantivy.Occur.Should, _any_of("terms", [term], score)) for term, score in hints.items()]
        wanted = tantivy.Query.boolean_query([(tantivy.Occur.Must, some), *bonuses, *self._words(query)])
        best = self._best(_within(wanted, scope), num_parts)
        best.sort(key=lambda each: (-each.score, each.part, each.place))
        return [each.scored(1 + each.score % _GROUP_SCORE) for each in best]

    def by_meaning(self, embedder: str, query: str, num_parts: int, scope: Scope) -> list[Candidate]:
        """The best passages by the cosine between this model's embeddings."""
        table = self._table(embedder)
        addresses, key_digests, vectors = table.addresses, table.key_digests, table.vectors
        if not vectors.size:
            return []
        # Unlike @, einsum starts no threads of numpy's own, which would spin beside torch's for a while after.
        cosines, rows = np.einsum("pd,d->p", vectors, models.embed_query(embedder, query)), np.arange(len(vectors))
        rows = np.delete(rows, [row for own in table.missing.values() for row in own])
        if scope.keys is not None:
            rows = rows[np.isin(key_digests[rows], list(map(_digest, scope.keys)))]
        if scope.left_out:
            rows = rows[~np.isin(key_digests[rows], list(map(_digest, scope.left_out)))]

        def best(limit: int) -> list[tuple[float, tantivy.DocAddress]]:
            own = cosines[rows]
            top = rows[own >= np.partition(own, -limit)[-limit]] if limit < len(rows) else rows
            return [(float(cosines[at]), addresses[at]) for at in top[np.argsort(-cosines[top], kind="stable")[:limit]]]

        return _enough(table.searcher, best, num_parts)

    def cosine(self, embedder: str, query: str, candidate: Candidate) -> float:
        """Between the query and a passage."""
        vector = self._vectors.add(embedder, _digest(candidate.text), candidate.text)
        return float(vector @ models.embed_query(embedder, query))

    def is_english(self) -> bool:
        """Whether some of its parts are in English, and none is in another language."""
        has_english = self.count([_language_term("english")], Scope()) > 0
        return has_english and not self.count([_language_term("foreign")], Scope())

    def has_word(self, word: str) -> bool:
        searcher = self._index.searcher()
        return all(searcher.doc_freq("words", stem) for stem in words_of(word))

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

    def _best(self, wanted: tantivy.Query, num_parts: int) -> list[Candidate]:
        searcher = self._index.searcher()
        most = searcher.num_docs + 1
        return _enough(searcher, lambda limit: searcher.search(wanted, min(limit, most), False).hits, num_parts)

    def embed_passages(self, embedder: str, progress: Progress, likely: Sequence[Candidate] | None) -> None:
        """Give every passage its vector. An index that defers embeds only the likely passages, if those are known."""
        missing = self._table(embedder).missing
        if self._defers and likely is not None and len(missing) > _SHORT_BACKLOG:
            self._embed(embedder, [_digest(each.text) for each in likely])
        else:
            self._embed(embedder, missing, progress)

    def embed_some(self, embedders: Sequence[str], count: int) -> int:
        """Embed up to so many of the passages that have no vector, and return how many are left.

        With a count of 0, this only brings the index and the file of vectors in step with each other.
        """
        if not count:
            self._vectors.save()
            self._embedded = {name: own for name, own in self._embedded.items() if not own.missing}
        for embedder in embedders:
            self._embed(embedder, islice(self._table(embedder).missing, count))
        return max(len(self._table(each).missing) for each in embedders)

    def _table(self, embedder: str) -> _Embedded:
        if embedder not in self._embedded:
            searcher = self._index.searcher()
            addresses, missing = _addresses(searcher), dict[int, list[int]]()
            digests: Any = searcher.fast_field_values("digest", addresses)
            self._vectors.keep_only(digests)
            for row, digest in enumerate(digests):
                missing.setdefault(digest, []).append(row)
            key_digests = np.array(searcher.fast_field_values("key_digest", addresses), dtype=np.int64)
            table = _Embedded(searcher, addresses, key_digests, np.zeros(0, np.float32), missing)
            for digest in list(missing):
                if (vector := self._vectors.get(embedder, digest)) is not None:
                    table.put(digest, vector)
            self._embedded[embedder] = table
        return self._embedded[embedder]

    def _embed(self, embedder: str, digests: Iterable[int], progress: Progress = silent) -> None:
        missing = (table := self._table(embedder)).missing
        wanted = [digest for digest in dict.fromkeys(digests) if digest in missing]
        for done, digest in enumerate(wanted):
            progress("Indexing by meaning", done, len(wanted))
            text = _stored(table.searcher, table.addresses[missing[digest][0]]).text
            table.put(digest, self._vectors.add(embedder, digest, text))
        if wanted:
            progress("Indexing by meaning", len(wanted), len(wanted))
        if not missing:
            self._vectors.save()

    def forget_vectors(self) -> None:
        """Remove the vectors of passages that the index no longer has. This needs no model."""
        searcher = self._index.searcher()
        digests: Any = searcher.fast_field_values("digest", _addresses(searcher))
        self._vectors.keep_only(digests)

    def respelt(self, word: str, scope: Scope) -> str:
        """If the documents lack this word: a word of theirs that is nearly the same, or that starts with it."""
        searcher, stems = self._index.searcher(), words_of(word)
        if len(stems) != 1 or searcher.doc_freq("words", stems[0]):
            return word
        known = [term for term, _ in searcher.terms_with_prefix("words", stems[0][:2], limit=_MAX_SPELLINGS)]
        longer = [term for term in known if term.startswith(stems[0])]
        for term in difflib.get_close_matches(stems[0], known, 1, _LEAST_LIKENESS) or longer[:1]:
            wanted = _within(tantivy.Query.term_query(_SCHEMA, "words", term, "freq"), scope)
            for _, address in searcher.search(wanted, 1, False).hits:
                written = re.findall(r"\w+", _stored(searcher, address).text.lower())
                return next((each for each in written if words_of(each) == [term]), word)
        return word

    def coverage(self, query: str, text: str) -> float:
        """The share of the query's words that the text has. Rare words count for more, and unknown ones most."""
        searcher, own = self._index.searcher(), set(words_of(text))
        weights = {
            word: math.log1p(searcher.num_docs / (searcher.doc_freq("words", word) + 0.5)) for word in words_of(query)
        }
        return sum(weight for word, weight in weights.items() if word in own) / (sum(weights.values()) or 1)


def index_texts(texts: Sequence[str]) -> Index:
    """An index of these texts in memory, with each text's number as its key."""
    index, unnamed = Index(), SourceInfo(name=None, sha256="", has_text=True)
    with index.writing() as writer:
        for number, text in enumerate(texts):
            writer.add_passages(str(number), Source(None, 0), passages_of(text, None, unnamed))
    return index


def _language_term(language: Language) -> str:
    return f"!{language}"


def _any_of(field: str, values: Iterable[str], score: float = 0.0) -> tantivy.Query:
    return tantivy.Query.const_score_query(tantivy.Query.term_set_query(_SCHEMA, field, list(values)), score)


def _within(wanted: tantivy.Query, scope: Scope) -> tantivy.Query:
    limits = [] if scope.keys is None else [(tantivy.Occur.Must, _any_of("key", scope.keys))]
    limits += [(tantivy.Occur.MustNot, _any_of("key", scope.left_out))] if scope.left_out else []
    return tantivy.Query.boolean_query([(tantivy.Occur.Must, wanted), *limits]) if limits else wanted


def _enough(
    searcher: tantivy.Searcher, best: Callable[[int], list[tuple[float, tantivy.DocAddress]]], num_parts: int
) -> list[Candidate]:
    """The best passages, until they come from num_parts parts. best returns up to so many scores and addresses."""
    limit = 10 * num_parts + 30
    while True:
        found = [_stored(searcher, address).scored(score) for score, address in best(limit)]
        if len({(each.key, each.part) for each in found}) >= num_parts or len(found) < limit:
            return found
        limit *= 4  # A few long parts had all the best passages.


def _stored(searcher: tantivy.Searcher, address: tantivy.DocAddress) -> Candidate:
    return msgspec.json.decode(searcher.doc(address)["found"][0], type=Candidate)


def _addresses(searcher: tantivy.Searcher) -> list[tantivy.DocAddress]:
    """The addresses of all passages, without the notes."""
    found = searcher.search(tantivy.Query.exists_query("digest"), searcher.num_docs + 1, False).hits
    return [address for _, address in found]


def _segment_files(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file that the last commit names. tantivy never changes those files."""
    meta = (folder / "meta.json").read_text().replace("-", "")
    paths = [path for path in folder.glob("[!.]*") if path.name[:32] in meta and path.suffix != ".json"]
    return {path.name: ((status := path.stat()).st_size, status.st_mtime_ns) for path in paths}


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


class Vectors:
    """The passages' embeddings, cached in a file so that each text is embedded once."""

    def __init__(self, path: Path | None, *, is_borrowed: bool = False, packs: Mapping[str, str] | None = None) -> None:
        """Without a path, or if it cannot be written, the vectors last only as long as this object.

        A borrowed file belongs to a larger index, and is only read. A file without an index on disk needs packs, so
        that it can be removed when they change: the hash of each pack's text, by its path from the file's folder.
        """
        self._path, self._is_borrowed, self._packs = path, is_borrowed, dict(packs) if packs else None
        self._known: dict[int, NDArray[np.float16]] = {}  # By the text's digest, XOR that of the embedder's name.
        self._unsaved_since = 0.0

    def keep_only(self, digests: Sequence[int]) -> None:
        stored, kept = self._read(), {digest ^ own for own in map(_digest, models.EMBEDDERS) for digest in digests}
        self._known = {key: vector for key, vector in (stored | self._known).items() if key in kept}
        if stored.keys() - kept:
            self._write()

    def get(self, embedder: str, digest: int) -> NDArray[np.float16] | None:
        return self._known.get(digest ^ _digest(embedder))

    def add(self, embedder: str, digest: int, text: str) -> NDArray[np.float16]:
        """The text's vector, which is made if it is not known."""
        key = digest ^ _digest(embedder)
        if key not in self._known:
            self._known[key] = models.embed_passages(embedder, [text])[0].astype(np.float16)
            self._unsaved_since = self._unsaved_since or time.monotonic()
            if time.monotonic() - self._unsaved_since > _SAVE_SECONDS:
                self._write()
        return self._known[key]

    def save(self) -> None:
        if self._unsaved_since:
            self._write()

    def _read(self) -> dict[int, NDArray[np.float16]]:
        if self._path is not None:
            with suppress(OSError, SafetensorError, KeyError, ValueError):
                stored = safetensors.numpy.load(self._path.read_bytes())
                if _checksum(stored["digests"], stored["vectors"]) == stored["checksum"].tobytes():
                    return dict(zip(stored["digests"].tolist(), stored["vectors"], strict=True))
        return {}

    def _write(self) -> None:
        self._unsaved_since = 0.0
        if self._path is None or self._is_borrowed:
            return
        digests, vectors = np.array(list(self._known), dtype=np.int64), np.array(list(self._known.values()))
        checksum = np.frombuffer(_checksum(digests, vectors), dtype=np.uint8)
        data = safetensors.numpy.save({"digests": digests, "vectors": vectors, "checksum": checksum}, self._packs)
        with suppress(OSError, PackError):
            make_cache_folder(self._path.parent)
            Guard.begin(self._path).without_link().write(methodcaller("write", data), OWNER, lambda: True)


def make_cache_folder(folder: Path) -> None:
    """The cache mixes text of differing permissions, so only its owner may read it. Another's raises OSError."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} is someone else's.")
    OWNER.restrict(folder)


def remove_stale_vectors(folder: Path) -> None:
    """Packs that are asked by their paths have vector files of their own. Remove those whose packs have changed."""
    for path in (folder / CACHE_FOLDER).glob("vectors-*"):
        if not _is_of_present_packs(path):
            with suppress(OSError):
                path.unlink()


def _is_of_present_packs(path: Path) -> bool:
    try:
        with safe_open(path, "np") as file:
            packs = file.metadata() or {}
        sources = [(read_header(decode_path(name, path.parent)).source, sha256) for name, sha256 in packs.items()]
    except (OSError, SafetensorError, PackError):
        return False
    return bool(sources) and all(source.has_text and source.sha256 == sha256 for source, sha256 in sources)


def _checksum(digests: NDArray[np.generic], vectors: NDArray[np.generic]) -> bytes:
    return hashlib.sha256(f"{vectors.shape}{vectors.dtype}".encode() + digests.tobytes() + vectors.tobytes()).digest()
