"""Match a query to a text by words: stem the words, rank the text's sentences, and find a table's cell."""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import tantivy

from kvpack.documents.passages import Tables

WORD = re.compile(r"[^\W_]+")
LETTERS = re.compile(r"[^\W\d_]+")
YEAR = r"(?:19|20)\d\d"
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905

# Scripts without spaces are searched by pairs of characters. Han is also searched by single ones.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff]+")
_FILLERS = """a about all also am an and any are as at be been being but by can could did do does for from had has have
he her him his how i if in into is it its many me much my of on or our s she should so some t tell than that the their
them then there these they this those to us was we were what when where which who whom whose why will with would you
your 的 了 是 在 有 和 什 么 什么 哪 哪个 哪些 谁 多少 吗 呢 是什"""
ANALYZER = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(r"[\p{L}\p{M}\p{N}]+"))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.custom_stopword(_FILLERS.split()))
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)
# Short words that are common in other languages of the Latin script, and are not English.
_FOREIGN = """der das und ist sind wurde wie wer wen wann warum welche nicht ein eine den dem von mit für le les des est
une du qui que quel quelle combien el los las del cuál cómo qué quién cuántos una por che di il della het een van wat
hoe não qual uma och är się jest"""
_FOREIGN_WORDS, _ENGLISH_WORDS = frozenset(_FOREIGN.split()), frozenset(filter(str.isascii, _FILLERS.split()))
# English words such as "a", "in", "do" and "was" are common in other languages too.
_TELLING_WORDS = frozenset(word for word in _ENGLISH_WORDS if len(word) > 2 or word in ("of", "it")) - {"was", "has"}
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u024f]")
# Four or more words in a row without a capital. Names, tables and code have few of these.
_PROSE = re.compile(r"(?<!\S)(?:[^\W\d_A-Z]+ ){3,}[^\W\d_A-Z]+")
_LEAST_PROSE_WORDS = 30
_LEAST_TELLING_SHARE, _LEAST_FILLER_SHARE = 0.08, 0.2  # English prose has about 0.25 and 0.45.
Language = Literal["english", "foreign"]

# A full stop ends no sentence after an initial, or before a word in lower case. Nor does the end of a long line that
# is followed by a letter, as in a PDF or other wrapped text.
_SENTENCE = re.compile(
    r"""(?s).{1,500}?(?:(?<!\b[A-Z])[.!?؟।]["'”’)]?\s+(?![a-z])|[。！？]\s*"""
    r"|(?=\n)(?:(?<![^\n]{50})|(?!\n[^\W\d_]))\s+|\Z)|.{1,300}\s+|.{1,300}"
)
# A word of the query counts this much if it stands only in a neighbouring sentence, which may name the subject.
_NEIGHBOUR_SHARE = 0.3
_LABEL_SHARE = 0.6  # The share of a row's label that the question must have.
_ROW, _CELL = re.compile(r"[^\n]*\|[^\n]*"), re.compile(r"(?<=\|)[^|\n]*(?=\|)")
_ASIDE = re.compile(r"\([^()]*\)")

NUM_SENTENCES = 3  # This many sentences of a text can get a focus.
# What a focus adds to the logits of the best sentence's slots. A gain of 4, or one on the whole passage too, is no
# better. A gain on only the answer's own words makes a small model repeat them.
GAIN = 2.0
# The next sentences get GAIN times their share of the best score, to this power.
_SHARPNESS = 3
# The gain shrinks if the best sentence has less than this share of the question's words, as a stray match does.
_SURE_COVERAGE = 0.3
# The gain also shrinks in a tie among many: if the best sentence leads those without a gain by less than this share.
_SURE_LEAD = 0.25
# These verbs say nothing of a subject, yet can be rare in a short text. In "How much holiday do I get?", "get" would
# draw the focus away from a sentence about leave.
_LIGHT_VERBS = frozenset(ANALYZER.analyze("get gets got go know may might must need please shall want"))


def words_of(text: str) -> list[str]:
    """The words that a search matches: in lower case, stemmed, and without the commonest."""
    return ANALYZER.analyze(spaced(text))


def subject_words(query: str) -> set[str]:
    """The words of a query that can draw a focus."""
    return set(words_of(query)) - _LIGHT_VERBS


def spaced(text: str) -> str:
    """The text with spaces between the pieces of scripts that have none, ready for the analyzer."""

    def pieces(match: re.Match[str]) -> str:
        run = match[0]
        singles = [character for character in run if len(run) == 1 or "\u3400" <= character <= "\u9fff"]
        return f" {' '.join([*singles, *map(str.__add__, run, run[1:])])} "

    return _UNSPACED.sub(pieces, unicodedata.normalize("NFKC", text))


def is_english(text: str) -> bool:
    """A rough test, which takes a few bare words of the Latin script for English."""
    words = LETTERS.findall(text[:2000].lower())
    weight = sum(1 if word in _FOREIGN_WORDS else len(word) if max(word) > "\u024f" else 0 for word in words)
    return weight <= 0.05 * len(words) or weight <= sum(word in _ENGLISH_WORDS for word in words) / 2


def language_of(text: str) -> Language | None:
    """A document is foreign if much of it is plainly not in English. A quotation or a name does not count.

    None if it has no sign of either, as a table or a sentence or two may not.
    """
    words = LETTERS.findall(text)
    if not text.isascii() and 2 * len("".join(_OTHER_SCRIPT.findall(text)).encode()) > len("".join(words).encode()):
        return "foreign"
    num_telling = sum(word.lower() in _TELLING_WORDS for word in words)
    if num_telling < _LEAST_TELLING_SHARE * len(words):
        if sum(word in _FOREIGN_WORDS for word in words) > max(1, num_telling, 0.05 * len(words)):
            return "foreign"
        prose = " ".join(_PROSE.findall(text)).split()
        num_fillers = sum(word in _ENGLISH_WORDS for word in prose)
        if len(set(prose)) >= _LEAST_PROSE_WORDS and num_fillers < _LEAST_FILLER_SHARE * len(prose):
            return "foreign"
    return "english" if num_telling else None


def is_foreign_query(query: str, is_common: Callable[[str], bool], is_indexed: Callable[[str], bool]) -> bool:
    """Whether more of its words speak for another language than for English. Two unknown words may be names or jargon.

    is_common tells English words, and is_indexed those of the documents, which are taken to be in English.
    """
    foreign = english = 0.0
    for at, word in enumerate(LETTERS.findall(query[:2000])):
        lower, may_be_name = word.lower(), at > 0 and word[0].isupper()
        if lower in _FOREIGN_WORDS:
            foreign += 0 if may_be_name else 2
        elif lower in _ENGLISH_WORDS:
            english += 2 if lower in _TELLING_WORDS else 0.5
        elif _OTHER_SCRIPT.search(word):
            foreign += 0 if is_indexed(word) else max(0, 2 * len(word.encode()) - 4)  # One Greek letter is a symbol.
        elif word.isascii() and is_common(word):
            english += 0 if may_be_name or len(word) < 4 else 1
        elif not is_indexed(word):
            foreign += (0.5 if may_be_name or len(word) < 4 else 1) + (0 if word.isascii() else 0.5)
    return foreign > max(2, english) or "¿" in query


class Sentence(NamedTuple):
    start: int
    end: int
    score: float


class _Analysis(NamedTuple):
    spans: list[tuple[int, int]]
    words: list[frozenset[str]]
    rarity: dict[str, float]
    """BM25's inverse document frequency, with sentences as the documents."""


def rank_sentences(text: str, wanted: Iterable[str]) -> list[Sentence]:
    """The sentences that have any of these words, the best first. A word counts for more the rarer it is."""
    (spans, words, rarity), asked = _analyse(text), set(wanted)
    shared = [own & asked for own in words]
    ranked = []
    for index, (span, own) in enumerate(zip(spans, shared, strict=True)):
        if own:
            near = set().union(*shared[max(0, index - 2) : index + 2]) - own
            score = math.fsum(rarity[word] for word in own)
            score += _NEIGHBOUR_SHARE * math.fsum(rarity[word] for word in near)
            ranked.append(Sentence(*span, score))
    return sorted(ranked, key=lambda sentence: -sentence.score)


def highest_score(text: str, wanted: Iterable[str]) -> float:
    """What a sentence with all of these words would score. A word that the text lacks counts as a rare one."""
    spans, _, rarity = _analyse(text)
    return math.fsum(rarity.get(word, _rarity(1, len(spans))) for word in set(wanted))


def sentence_gains(text: str, query: str) -> tuple[list[Sentence], float]:
    """The sentences that share most words with the query, with a focus's gains as their scores.

    Also how fully the best one has the query's words, from 0 to 1.
    """
    if not (ranked := rank_sentences(text, words := subject_words(query))):
        return [], 0.0
    best = ranked[0].score
    sureness = min(1, best / highest_score(text, words) / _SURE_COVERAGE)
    lead = 1 - max((each.score for each in ranked[NUM_SENTENCES:]), default=0) / best
    gain = GAIN * sureness * min(1, lead / _SURE_LEAD)
    return [each._replace(score=gain * (each.score / best) ** _SHARPNESS) for each in ranked[:NUM_SENTENCES]], sureness


def _rarity(count: int, num_sentences: int) -> float:
    return math.log1p((num_sentences - count + 0.5) / (count + 0.5))


def sentence_spans(text: str) -> list[tuple[int, int]]:
    return _analyse(text).spans


def sentence_at(text: str, place: int) -> tuple[int, int]:
    return next(span for span in sentence_spans(text) if place < span[1])


def split_sentences(text: str) -> list[str]:
    return _SENTENCE.findall(text)


@functools.lru_cache(32)
def _analyse(text: str) -> _Analysis:
    spans = [match.span() for match in _SENTENCE.finditer(text)]
    words = [frozenset(words_of(text[start:end])) for start, end in spans]
    counts = Counter(word for own in words for word in own)
    rarity = {word: _rarity(count, len(spans)) for word, count in counts.items()}
    return _Analysis(spans, words, rarity)


class Cell(NamedTuple):
    span: tuple[int, int]
    row: tuple[int, int]


def find_cell(text: str, question: str) -> Cell | None:
    """The cell that the question names by its row and its column. None unless one matches better than all others."""
    ranked = sorted(_scored_cells(text, set(words_of(question))), key=lambda each: -each[0]) if "|" in text else []
    return ranked[0][1] if ranked and (len(ranked) == 1 or ranked[0][0] > ranked[1][0]) else None


def _scored_cells(text: str, asked: set[str]) -> Iterator[tuple[float, Cell]]:
    for table in Tables(text).all:
        columns: dict[int, set[str]] = {}
        is_header = True
        for row in _ROW.finditer(text, table.start, table.end):
            cells = list(_CELL.finditer(text, *row.span()))
            # A header can go on below its rule, in rows that have no label or only a remark such as "(in millions)".
            is_header &= row.start() < table.first_row or not (cells and _ASIDE.sub("", cells[0][0]).strip())
            if is_header:
                for at, cell in enumerate(cells):
                    columns.setdefault(at, set()).update(words_of(cell[0]))
                continue
            labels = [set(words_of(_ASIDE.sub("", cell[0]))) for cell in cells]
            named = [at for at, own in enumerate(labels) if own and len(own & asked) >= _LABEL_SHARE * len(own)]
            found = set().union(*(labels[at] for at in named))
            # The header of the column that names the row is no clue to the column that is wanted.
            rest = asked - found - set().union(*(columns.get(at, set()) for at in named))
            for at, cell in enumerate(cells if named else ()):
                if at not in named and (own := cell[0].strip()) and (shared := columns.get(at, set()) & rest):
                    score = len(found & asked) - 0.5 * len(found - asked) + len(shared) - 0.01 * len(columns[at])
                    start = cell.start() + cell[0].index(own)
                    yield score, Cell((start, start + len(own)), row.span())
