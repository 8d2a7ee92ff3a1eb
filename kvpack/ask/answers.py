"""A finished answer, with the passages that it cites and the marks that say where it may be made up."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvpack.documents.passages import Citation, Passage, Source, locate, passages_of
from kvpack.format.header import Header
from kvpack.search.words import LETTERS, rank_sentences, split_sentences, words_of

MAX_CITATIONS = 3
_MAX_CLAIMS = 12  # This many of an answer's sentences are looked up in the documents.
_LEAST_SUPPORT = 0.5  # A sentence of a document supports one of the answer if it has this share of its words.

_UP_TO_TWENTY = """zero one two three four five six seven eight nine ten
    eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"""
_TENS = "thirty forty fifty sixty seventy eighty ninety hundred"
_NUMBER_WORDS = dict(zip(f"{_UP_TO_TWENTY} {_TENS}".split(), map(str, [*range(21), *range(30, 101, 10)]), strict=True))
_FIGURE = re.compile(r"\d+(?:,\d{3})*(?:\.\d+|:\d\d)*")
_CODE = re.compile(r"(?<![A-Za-z0-9])[A-Za-z]+[-_/]?\d[A-Za-z0-9]*(?:[-_/][A-Z0-9]+\b)*")
_LIST_MARKER = re.compile(r"(?m)^[ \t]*(?:Step )?\d{1,2}[.):] ")
# A capital says nothing at the start of a sentence, a line or a quotation.
_OPENING = re.compile(r"""(?:\A|[.!?:\n"“(*#|-])[\s"“'*]*\Z""")

FinishReason = Literal["stop", "length", "no_match", "loop"]


@dataclass(frozen=True)
class Answer:
    text: str
    sources: tuple[Source, ...]
    """The parts that the model read, the best match first."""
    finish_reason: FinishReason
    """"length" means that the answer was cut off, by max_new_tokens or at the model's last position.

    "loop" means that it kept repeating itself, and was stopped.
    """
    token_ids: tuple[int, ...]
    citations: tuple[Citation, ...] = field(default=(), compare=False)
    """The passages that have the answer's words, the closest first."""
    reasoning: str = ""
    """What a thinking model wrote before its answer."""
    num_prompt_tokens: int = field(default=0, compare=False)
    """The positions before the answer: those of the longest part that was read, and of the conversation."""
    unsupported: tuple[str, ...] = field(default=(), compare=False)
    """The answer's figures, codes and names that are not in what was read. With any, it has no citations."""
    is_open: bool = field(default=False, compare=False)
    """Whether the passages that were found seem to leave the question open."""
    nearest: tuple[Source, ...] = field(default=(), compare=False)
    """For a question that was declined, the parts that came closest, with their passages."""
    explanation: tuple[str, ...] = field(default=(), compare=False)
    """What was searched, found, read and focused on, a sentence each."""


NO_MATCH = Answer("Nothing in the documents matched the question.", (), "no_match", ())


class ReadText(NamedTuple):
    """The text of a part that the model read. Unlike the part, it holds no slots and no open file."""

    source: Source
    header: Header
    text: str


class _Sentence(NamedTuple):
    score: float
    read: ReadText
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.read.text[self.start : self.end]


def cite(texts: Sequence[ReadText], question: str, answer: str) -> tuple[Citation, ...]:
    """First the passage that fits the question and the whole answer best, then those for the answer's sentences.

    If the answer adds figures, codes or names to the question's, each cited passage has one of those.
    """
    asked, new = set(words_of(question)), missing_from([question], hard_terms(answer))
    citations: dict[Passage, Citation] = {}
    for sentence in _supporting(texts, asked, answer):
        citation = _citation(sentence)
        if citation is not None and not (new and missing_from([citation.passage.text], new) == new):
            citations.setdefault(citation.passage, citation)
        if len(citations) == MAX_CITATIONS:
            break
    return tuple(citations.values())


def _supporting(texts: Sequence[ReadText], asked: set[str], answer: str) -> Iterator[_Sentence]:
    said = set(words_of(answer))
    # An answer that only repeats the question's words, or says yes or no, cites the question's best match.
    new = said - asked - {"yes", "no", "not"}
    for sentence in _ranked(texts, asked | said)[:MAX_CITATIONS]:
        if not new or not new.isdisjoint(words_of(sentence.text)):
            yield sentence
            break
    for claim in split_sentences(answer)[:_MAX_CLAIMS]:
        own = set(words_of(claim))
        for sentence in _ranked(texts, own)[:1]:
            shared = own.intersection(words_of(sentence.text))
            if shared - asked and len(shared) > 1 and len(shared) >= _LEAST_SUPPORT * len(own):
                yield sentence


def _ranked(texts: Sequence[ReadText], words: set[str]) -> list[_Sentence]:
    sentences = [
        _Sentence(score, read, start, end)
        for read in texts
        for start, end, score in rank_sentences(read.text, words)[:MAX_CITATIONS]
    ]
    return sorted(sentences, key=lambda sentence: -sentence.score)


def _citation(sentence: _Sentence) -> Citation | None:
    """None for a sentence that is in no passage, such as the title that a later part opens with."""
    source, header, text = sentence.read
    span = header.parts[source.part].span
    end, overlaps = 0 if span is None else len(text) - (span[1] - span[0]), {}
    for passage, _ in passages_of(text, span, header.source):
        start, end = locate(passage, text, end) or (end, end)
        overlaps[passage] = min(end, sentence.end) - max(start, sentence.start)
        if end >= sentence.end:
            break
    if max(overlaps.values(), default=0) <= 0:
        return None
    passage = max(overlaps, key=overlaps.__getitem__)
    return Citation(source.name, source.part, sentence.text.strip(), passage, source.path)


def unsupported_terms(texts: Sequence[ReadText], answer: str) -> tuple[str, ...]:
    """The answer's figures, codes and names that are in neither the texts, their titles nor the system prompt."""
    known = [each for read in texts for each in (read.text, f"{read.source.name} {read.header.source.title}")]
    return tuple(missing_from([*known, texts[0].header.settings.system or ""], hard_terms(answer)))


class _Terms(NamedTuple):
    """A text in the forms that an answer's terms are looked up in."""

    figures: frozenset[str]
    words: frozenset[str]
    letters: str
    """All its letters and digits, with a space for each run of anything else."""


def hard_terms(answer: str) -> list[str]:
    """The answer's codes, figures and names, as it writes them. Numbers that are spelt out count, except "one"."""
    text = _LIST_MARKER.sub("", unicodedata.normalize("NFKC", answer))
    codes, rest = _CODE.findall(text), _CODE.sub("x", text)
    terms = [*codes, *_FIGURE.findall(rest)]
    for word in LETTERS.finditer(rest):
        is_name = (
            word[0][0].isupper()
            and len(word[0]) > 1
            and not _OPENING.search(rest[max(0, word.start() - 8) : word.start()])
        )
        if (is_name and words_of(word[0])) or _NUMBER_WORDS.get(word[0].lower(), "1") != "1":
            terms.append(word[0])
    return list(dict.fromkeys(terms))


def missing_from(texts: Iterable[str], terms: Iterable[str]) -> list[str]:
    """The terms that none of the texts has. A figure may be spelt out there, and a code may have other separators."""
    known = list(map(_terms_of, texts))
    return [term for term in terms if not any(_has(each, term) for each in known)]


def _has(known: _Terms, term: str) -> bool:
    if _FIGURE.fullmatch(term) or term.lower() in _NUMBER_WORDS:
        return _NUMBER_WORDS.get(term.lower(), _plain(term)) in known.figures
    if _CODE.fullmatch(term):
        runs = re.findall(r"[a-z]+|\d+", term.lower())
        return re.search(rf"(?<![a-z\d]){' ?'.join(runs)}(?![a-z\d])", known.letters) is not None
    return known.words.issuperset(words_of(term))


@functools.lru_cache(32)
def _terms_of(text: str) -> _Terms:
    text = unicodedata.normalize("NFKC", text).lower()
    spelt = {_NUMBER_WORDS[word] for word in LETTERS.findall(text) if word in _NUMBER_WORDS}
    figures = {*map(_plain, _FIGURE.findall(text)), *spelt}
    return _Terms(frozenset(figures), frozenset(words_of(text)), re.sub(r"[\W_]+", " ", text))


def _plain(figure: str) -> str:
    """1,200.50 and 01200.5 are one figure, and so are 7:40 and 07.40."""
    digits = figure.replace(",", "").replace(":", ".").lstrip("0")
    return (digits.rstrip("0").rstrip(".") if digits.count(".") == 1 else digits) or "0"
