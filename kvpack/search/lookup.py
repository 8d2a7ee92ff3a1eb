"""Look up what a query names: a code, a clause, a file, or a rare name. Passages that have it come first."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvpack.search import names
from kvpack.search.index import Hit, Index, Scope
from kvpack.search.words import words_of

RARE = 8  # A code in more passages than this is a subject, such as a manual's product. It does not make one answer.
RARE_NAME = 3
# A name counts where the best passage by words has it, and this share of the query's words. A row or a file's name
# stands for one thing, and so needs less than a sentence that mentions it.
NAME_COVERAGE = 0.6
ENTRY_COVERAGE = 0.25
_MAX_QUERY = 1000  # Names are looked for in this many characters at each end of a query.
_MAX_NAMED = 16
_OWN_BOOST = 3.0
_ASKING = re.compile(r"(?i)\b(?:says?|said|states?|covers?|means?|provides?|explain|summari[sz]e|read|show|quote)\b")
_WORD = re.compile(r"[^\W_]+")


class Named(NamedTuple):
    hits: list[Hit]
    """The passages that have what is named, the best first."""
    has: Callable[[Hit], bool] = lambda _: False
    is_rare: bool = False
    """Whether so few have it that the best of them is taken to answer."""
    num_settled: int = 0
    """So many hits are the answer by their words alone, one for each thing that is named."""
    lacks: Callable[[Hit], bool] = lambda _: False
    """Whether a passage is about a look-alike of something that the query names and no passage has."""


def look_up(index: Index, query: str, count: int, scope: Scope, by_words: Sequence[Hit]) -> Named:
    query = names.normalised(query if len(query) <= 2 * _MAX_QUERY else f"{query[:_MAX_QUERY]} {query[-_MAX_QUERY:]}")
    groups, hints, rest, unknown_numbers = list[list[str]](), dict[str, float](), query, list[str]()
    for label in names.labels_asked(query):
        if index.count(label.terms, scope):
            groups.append(label.terms)
            hints |= label.hints
            rest = _without(rest, label.start, label.end)
        elif label.kind in ("clause", "section", "chapter", "article"):
            unknown_numbers.append(label.number)
    has_label = bool(groups)
    files = [[term] for term in names.file_terms(rest) if index.count([term], scope)]
    known, unknown = ({}, []) if files else codes_of(index, rest, scope)
    for code, term in known.items():
        groups.append([term])
        hints[names.OWN + term] = _OWN_BOOST
        rest = _without(rest, code.start, code.end)

    has_siblings = any(index.count(code.family, scope) for code in unknown)

    def lacks(hit: Hit) -> bool:
        is_numbered = any(term.startswith(f"{names.OWN}§") for term in hit.terms)
        return (
            has_siblings
            or any(names.looks_alike(code, hit.text) for code in unknown)
            or (is_numbered and any(number not in words_of(hit.text) for number in unknown_numbers))
        )

    if not (groups := (groups + files)[:_MAX_NAMED]):
        return _by_name(index, query, by_words)._replace(lacks=lacks)
    rest = _ASKING.sub("", rest)
    hits = index.by_terms(groups, hints, rest, count, scope)

    def held(hit: Hit) -> frozenset[int]:
        return frozenset(at for at, group in enumerate(groups) if not hit.terms.isdisjoint(group))

    leaders, covered = list[Hit](), set[int]()
    for hit in hits:
        if not held(hit) <= covered:
            leaders.append(hit)
            covered |= held(hit)
    most = len(held(hits[0]))
    best = [hit for hit in hits if len(held(hit)) == most]
    is_rare = has_label or len(best) <= RARE
    is_whole = not words_of(rest) or index.coverage(rest, hits[0].text) == 1
    is_settled = len(leaders) > 1 or len(best) == 1 or (is_rare and is_whole)
    ordered = leaders + [hit for hit in best if hit not in leaders]
    return Named(ordered, lambda hit: len(held(hit)) == most, is_rare, len(leaders) if is_settled else 0)


def codes_of(index: Index, query: str, scope: Scope) -> tuple[dict[names.Code, str], list[names.Code]]:
    """The query's codes that some passage has, with their terms, and those that none has."""
    query = names.normalised(query[: 2 * _MAX_QUERY + 1])
    known, unknown, done = dict[names.Code, str](), list[names.Code](), 0
    for code in names.codes_asked(query):
        typed, is_lettered = query[code.start : code.end], code.runs[0].isalpha()
        # In "Is KTR-10 a gasket?", the article is no suffix.
        if code.start < done or (typed.endswith(" a") and index.count(["-".join(code.runs[:-1])], scope)):
            continue
        term = next((term for term in code.terms if index.count([term], scope)), None)
        if term is None and index.count([partial := f"~{code.terms[0]}"], scope):
            term = partial
        if term is None and " " not in typed and len(code.runs) == 2 and len(code.runs[1]) > 3:
            # A table of invoices may have INV-486050 as a bare number, but KTR 1791 is not XY-1791.
            is_bare = index.count(code.runs[1:], scope) and not index.count([f"~{code.runs[1]}"], scope)
            term = code.runs[1] if is_bare else None
        if term is not None:
            done = code.end
            if code.is_plain or (" " in typed and len("".join(code.runs)) > 4 and not term.startswith("~")):
                known[code] = term
        elif code.is_plain or (is_lettered and typed.count(" ") < 2 and code.runs[-1].isdigit()):
            unknown.append(code)
            done = code.end if code.is_plain else done
    return known, [code for code in unknown if not any(code.start < own.end and own.start < code.end for own in known)]


def _without(text: str, start: int, end: int) -> str:
    return text[:start] + " " * (end - start) + text[end:]


def _by_name(index: Index, query: str, hits: Sequence[Hit]) -> Named:
    """The passages with the rare names and numbers that the best one by words shares with the query."""
    if not hits:
        return Named([])
    best, patterns, least = hits[0], list[re.Pattern[str]](), math.inf
    own, texts = set(_WORD.findall(best.text.lower())), [hit.text.lower() for hit in hits]
    for word in [word for word in dict.fromkeys(_WORD.findall(query.lower())) if word in own and words_of(word)][:32]:
        pattern = re.compile(rf"(?i)(?<![^\W_]){re.escape(word)}(?![^\W_])")
        holders = [hit for hit, text in zip(hits, texts, strict=True) if word in text and pattern.search(hit.text)]
        if (needed := _coverage_needed(word, query, holders)) < math.inf:
            patterns.append(pattern)
            least = min(least, needed)
    if not patterns or index.coverage(query, best.text) < least:
        return Named([])

    def has(hit: Hit) -> bool:
        return all(pattern.search(hit.text) for pattern in patterns)

    holders = list(filter(has, hits))
    return Named(holders, has, len(holders) <= RARE_NAME)


def _coverage_needed(word: str, query: str, holders: Sequence[Hit]) -> float:
    """It is inf unless the word is a rare name or number. The first of the passages that hold it is the best."""
    if not holders or re.fullmatch(r"\d\d?|\d+00|(?:19|20)\d\d|.", word):
        return math.inf
    best, escaped = holders[0], re.escape(word)
    has_digit = not word.isalpha()
    texts = (hit.passage.text for hit in holders if word in hit.passage.text)
    if not has_digit and any(re.search(rf"(?<!\S){escaped}(?![.@_/]?\w)", text) for text in texts):  # It is no name.
        return math.inf
    capitalised = rf"[\w,] (?=[^\Wa-z])(?i:{escaped})\b"
    is_in_path = word in _WORD.findall((best.source.name or "").lower())
    is_ones_own = all(word in (hit.source.name or "").lower() for hit in holders) and len(holders) <= RARE_NAME
    if is_in_path and (is_ones_own or re.search(capitalised, query)):
        return ENTRY_COVERAGE
    if len(holders) > RARE_NAME:
        return math.inf
    rows = "\n".join(re.findall(r"(?m)^\|.*", best.passage.text)[2:])
    if re.search(rf"(?i)\| (?:\w+ )?{escaped}(?: \w+)? \|", rows):
        return ENTRY_COVERAGE
    is_name = has_digit or re.search(capitalised, best.passage.text) or re.search(capitalised, query)
    return NAME_COVERAGE if is_name else math.inf
