"""From a query to the ranked parts. `search` has the steps, and the functions below it follow in the same order."""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from kvpack.documents.passages import Passage, Source
from kvpack.progress import Progress, silent
from kvpack.search import models, names
from kvpack.search.index import Candidate, Index, Scope
from kvpack.search.versions import Version, VersionChoice, Versions
from kvpack.search.words import WORD, YEAR, is_english, is_foreign_query, words_of

# A relevance is a logit of the reranker, times its suite's scale.
PLAIN_RELEVANCE = 4.0  # A passage with this much plainly answers, and reranking stops at it.
LEAST_RELEVANCE = -4.0  # Below this, a passage does not answer the question.
LOOK_ALIKE_RELEVANCE = LEAST_RELEVANCE - 5  # Passages get at most this if the query's code is in none of them.
_SURE_RELEVANCE = 7.0  # If the first passage has this much, no second one is reranked.
_NAMED_RELEVANCE = 0.0  # A passage with a rare name or code of the query gets at least this.
_TELLING_RELEVANCE = -3.0  # If no passage reaches this, the reranker's order is noise, and the fused order stays.

_SHORT_QUERY = 300  # A longer query is mostly pasted text. It is neither respelt nor searched for a rare name.
_QUERY_END = 1000  # Names are looked for in this many characters at each end of a query.
_MAX_NAMED = 16
_ABOUT_BONUS = 3.0
_ASKING = re.compile(r"(?i)\b(?:says?|said|states?|covers?|means?|provides?|explain|summari[sz]e|read|show|quote)\b")
# A code or a name in more passages than this is a subject, such as a manual's product, and points to no one answer.
_RARE_CODE, _RARE_NAME = 8, 3
_PLAIN_WORD = re.compile(r"(?<!\S)[^\W_]++(?![.@_/]?\w)")  # It is no piece of a path or an address.
_CAPITALISED = re.compile(r"(?<=[\w,] )(?=[^\Wa-z])\w+")  # Within a sentence.
# A rare name counts if the best passage by words has it, and also this share of the query's words. A name in a table's
# cell or in a file's path stands for one thing, and so needs less than a name that a sentence mentions.
_NAME_COVERAGE = 0.6
_ENTRY_COVERAGE = 0.25

# The best passage by words needs no reranker if it has this share of the query's words, and the embedder confirms it.
_SURE_COVERAGE = 0.5
# It needs no embedder either if those are at least this many words, and it has this many times the next one's score.
_SURE_WORDS, _SURE_LEAD = 3, 1.4
_RANK_OFFSET = 2
_NUM_LIKELY = 6  # While embedding is deferred, a search embeds this many of the best passages by words.
_MAX_RERANKED = 3  # Reranking is most of a search's time, and more passages than this found no more answers.
_LOGITS_PER_SCORE = 6  # A passage that is this many logits worse scores 1/e as much, which spreads scores as BM25 does.
_PASSAGES_PER_PART = 3
_SECOND_PASSAGE = 0.2  # A part scores its best passage, and this share of its second-best.


class Found(NamedTuple):
    """A part that a search found."""

    key: str
    source: Source
    relevance: float
    """The reranker's logit for its best passage: inf if no reranker was needed, and -inf if it did not get this far.

    It is raised for a passage with the code or clause that the query names, and lowered for one with a look-alike.
    """
    passages: tuple[tuple[float, Passage], ...]
    """All of its passages that were found, with their scores, the best first."""
    cosine: float = 0.0
    """The English embedder's, between the query and its best passage. Only a best part in doubt has one."""


class _Named(NamedTuple):
    """What the index has of the codes, clauses, files and rare names that a query names."""

    passages: list[Candidate]
    """The passages that have what is named, the best first."""
    has: Callable[[Candidate], bool] = lambda _: False
    """Whether any given passage has it."""
    is_rare: bool = False
    """Whether so few passages have it that the best of them is taken to answer."""
    num_settled: int = 0
    """This many of the first passages, one for each thing that is named, are the answer without any reranking."""
    is_look_alike: Callable[[Candidate], bool] = lambda _: False
    """Whether a passage resembles something that the query names and that no passage has."""


def search(
    index: Index,
    query: str,
    count: int,
    *,
    by_meaning: bool = False,
    keys: Collection[str] | None = None,
    progress: Progress = silent,
    versions: Versions | None = None,
) -> list[Found]:
    """The count best parts, of all in the index or of those under these keys."""
    # 1. Leave out the versions of a document that the query does not mean, and mend the query's spelling.
    choices = _choose_versions(index, query, keys, versions) if versions else []
    scope = Scope(keys, _keys_left_out(choices))
    if by_meaning:
        query = _respelt(index, query, scope, progress)
    # 2. Rank the passages by their words, and look up what the query names.
    ranked = index.by_words(query, count, scope)
    named = _look_up(index, query, count, scope, ranked)
    # 3. Put the named passages first. A search by meaning also fuses in the embeddings' rankings, and reranks.
    if by_meaning:
        suite = _prepared_suite(index, query, [*named.passages[:_NUM_LIKELY], *ranked[:_NUM_LIKELY]], progress)
        ranked, relevances = _with_meaning(suite, index, query, count, scope, ranked, named)
    else:
        ranked = _led_by(named.passages, ranked, named.num_settled)
        relevances = [math.inf] * len(ranked)
    if any(map(named.is_look_alike, ranked[:_MAX_RERANKED])):
        relevances = [min(each, LOOK_ALIKE_RELEVANCE) for each in relevances]
    # 4. Gather the passages by their parts. Routing declines by the cosine if the relevance is low.
    found = _by_part(ranked, relevances, choices)[:count]
    if by_meaning and found and (best := found[0]).relevance < PLAIN_RELEVANCE:
        passage = next(each for each in ranked if (each.key, each.part) == (best.key, best.source.part))
        found[0] = best._replace(cosine=index.cosine(models.E5, query, passage))
    return found


# 1. Versions and spelling


def _choose_versions(index: Index, query: str, keys: Collection[str] | None, versions: Versions) -> list[VersionChoice]:
    """If the query has a code that only the versions left out have, it means the newest of those."""
    choices = versions.choose(query, keys)
    left_out = _keys_left_out(choices)
    codes = _codes_of(index, query, Scope(left_out))[0] if choices else {}
    if not codes or _codes_of(index, query, Scope(keys, left_out))[0]:
        return choices
    holders = {each.key for each in index.by_terms([list(codes.values())], {}, "", _RARE_CODE, Scope(left_out))}

    def corrected(meant: list[Version], others: list[Version]) -> VersionChoice:
        meant_now = [each for each in others if holders.intersection(each.keys)][:1] or meant
        return VersionChoice(meant_now, [each for each in meant + others if each not in meant_now])

    return [corrected(*each) for each in choices]


def _keys_left_out(choices: Iterable[VersionChoice]) -> list[str]:
    return [key for choice in choices for version in choice.others for key in version.keys]


def _respelt(index: Index, query: str, scope: Scope, progress: Progress) -> str:
    """Mend the typing mistakes of a short English query. A word with a capital may be a name, and stays."""

    def mended(match: re.Match[str]) -> str:
        own = index.respelt(match[0], scope)
        return match[0] if own == match[0] or models.is_common(match[0], progress) else own

    return re.sub(r"\b[a-z]{5,20}\b", mended, query) if len(query) <= _SHORT_QUERY and is_english(query) else query


# 2. What the query names


def _look_up(index: Index, query: str, count: int, scope: Scope, by_words: Sequence[Candidate]) -> _Named:
    """Look for the query's clauses, files and codes in the index. If it has none of them, look for a rare name."""
    query = names.normalised(models.ends_of(query, _QUERY_END))
    # Each thing that is found adds a group of terms, of which a passage needs one. rest is the query without them.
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
    known, unknown = ({}, []) if files else _codes_of(index, rest, scope)
    for code, term in known.items():
        groups.append([term])
        hints[names.ABOUT + term] = _ABOUT_BONUS
        rest = _without(rest, code.start, code.end)
    if groups := (groups + files)[:_MAX_NAMED]:
        return _by_terms(index, groups, hints, _ASKING.sub("", rest), count, scope, has_label=has_label)
    has_siblings = any(index.count(code.family, scope) for code in unknown)

    def is_look_alike(candidate: Candidate) -> bool:
        is_numbered = any(term.startswith(f"{names.ABOUT}§") for term in candidate.terms)
        return (
            has_siblings
            or any(names.looks_alike(code, candidate.text) for code in unknown)
            or (is_numbered and any(number not in words_of(candidate.text) for number in unknown_numbers))
        )

    return _by_rare_name(index, query, by_words)._replace(is_look_alike=is_look_alike)


def _codes_of(index: Index, query: str, scope: Scope) -> tuple[dict[names.Code, str], list[names.Code]]:
    """The query's codes that some passage has, with their terms, and those that none has."""
    query = names.normalised(query[: 2 * _QUERY_END + 1])
    known, unknown, done = dict[names.Code, str](), list[names.Code](), 0
    for code in names.codes_asked(query):
        typed, is_lettered = query[code.start : code.end], code.runs[0].isalpha()
        # In "Is KTR-10 a gasket?", the "a" is not the end of the code.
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


def _by_terms(
    index: Index,
    groups: list[list[str]],
    hints: Mapping[str, float],
    rest: str,
    count: int,
    scope: Scope,
    *,
    has_label: bool,
) -> _Named:
    """First the best passage for each thing that is named, and then all passages that have the most of them."""
    ranked = index.by_terms(groups, hints, rest, count, scope)

    def held(candidate: Candidate) -> set[int]:
        return {at for at, group in enumerate(groups) if not candidate.terms.isdisjoint(group)}

    leaders, covered = list[Candidate](), set[int]()
    for each in ranked:
        if not held(each) <= covered:
            leaders.append(each)
            covered |= held(each)
    most = len(held(ranked[0]))
    best = [each for each in ranked if len(held(each)) == most]
    is_rare = has_label or len(best) <= _RARE_CODE
    has_all_words = not words_of(rest) or index.coverage(rest, ranked[0].text) == 1
    is_settled = len(leaders) > 1 or len(best) == 1 or (is_rare and has_all_words)
    ordered = leaders + [each for each in best if each not in leaders]
    return _Named(ordered, lambda each: len(held(each)) == most, is_rare, len(leaders) if is_settled else 0)


def _by_rare_name(index: Index, query: str, ranked: Sequence[Candidate]) -> _Named:
    """The passages with the rare names and numbers that the best passage by words shares with the query."""
    if not ranked or len(query) > _SHORT_QUERY:
        return _Named([])
    texts, rare, least = [each.text.lower() for each in ranked], list[str](), math.inf
    own = set(WORD.findall(texts[0]))
    for word in [word for word in dict.fromkeys(WORD.findall(query.lower())) if word in own and words_of(word)][:32]:
        holders = [each for each, text in zip(ranked, texts, strict=True) if _has_word(text, word)]
        if (needed := _coverage_needed(word, query, holders)) < math.inf:
            rare.append(word)
            least = min(least, needed)
    if not rare or index.coverage(query, ranked[0].text) < least:
        return _Named([])

    def has(candidate: Candidate) -> bool:
        return all(_has_word(candidate.text.lower(), word) for word in rare)

    holders = list(filter(has, ranked))
    return _Named(holders, has, len(holders) <= _RARE_NAME)


def _has_word(text: str, word: str) -> bool:
    """Compiling a regular expression for each word of a query would take longer than the rest of a search by words."""
    at = text.find(word)
    while at >= 0 and (text[at - 1 : at].isalnum() or text[at + len(word) : at + len(word) + 1].isalnum()):
        at = text.find(word, at + 1)
    return at >= 0


def _coverage_needed(word: str, query: str, holders: Sequence[Candidate]) -> float:
    """The share of the query's words that the best passage needs for this word to count as a name.

    It is inf unless the word is a rare name or number. holders are the passages that have the word, the best first.
    """
    if not holders or re.fullmatch(rf"\d\d?|\d+00|{YEAR}|.", word):
        return math.inf
    best, has_digit = holders[0], not word.isalpha()
    is_in_path = word in WORD.findall((best.name or "").lower())
    if len(holders) > _RARE_NAME and not is_in_path:
        return math.inf
    texts = (each.passage.text for each in holders if word in each.passage.text)
    if not has_digit and any(word in _PLAIN_WORD.findall(text) for text in texts):
        return math.inf  # A name is never written in lower case.

    def is_capitalised(text: str) -> bool:
        return word in map(str.lower, _CAPITALISED.findall(text))

    is_only_in_paths = all(word in (each.name or "").lower() for each in holders) and len(holders) <= _RARE_NAME
    if is_in_path and (is_only_in_paths or is_capitalised(query)):
        return _ENTRY_COVERAGE
    if len(holders) > _RARE_NAME:
        return math.inf
    rows = "\n".join(re.findall(r"(?m)^\|.*", best.passage.text)[2:])
    if rows and re.search(rf"(?i)\| (?:\w+ )?{re.escape(word)}(?: \w+)? \|", rows):
        return _ENTRY_COVERAGE
    is_name = has_digit or is_capitalised(best.passage.text) or is_capitalised(query)
    return _NAME_COVERAGE if is_name else math.inf


# 3. One order from several rankings


def _led_by(leaders: list[Candidate], ranked: list[Candidate], num_equal: int = 0) -> list[Candidate]:
    """The leaders, of which the first num_equal score 1, and then the others at up to half the last leader's score."""
    if not leaders:
        return ranked
    top, own = leaders[0].score or 1, {each.identity for each in leaders}
    scores = [1.0 if at < num_equal else min(1.0, each.score / top) for at, each in enumerate(leaders)]
    rest = [each for each in ranked if each.identity not in own]
    scores += [each.score / (rest[0].score or 1) * scores[-1] / 2 for each in rest]
    return [each.scored(score) for each, score in zip(leaders + rest, scores, strict=True)]


def usual_suite(index: Index) -> models.Suite:
    """The models for a query in the documents' own language. The English ones are far smaller."""
    return models.chosen_suite() or (models.ENGLISH if index.is_english() else models.MULTILINGUAL)


def _prepared_suite(index: Index, query: str, likely: list[Candidate], progress: Progress) -> models.Suite:
    """The models for these languages, loaded and with the passages embedded."""
    suite, is_common = usual_suite(index), functools.partial(models.is_common, progress=progress)
    may_change = suite == models.ENGLISH and models.chosen_suite() is None
    if is_foreign := may_change and is_foreign_query(query, is_common, index.has_word):
        suite = models.MULTILINGUAL
    models.load_models(suite, progress)
    for embedder in suite.embedders:  # The words of another language say nothing about which passages are likely.
        index.embed_passages(embedder, progress, None if is_foreign else likely)
    return suite


def _with_meaning(
    suite: models.Suite, index: Index, query: str, count: int, scope: Scope, by_words: list[Candidate], named: _Named
) -> tuple[list[Candidate], list[float]]:
    """The passages in their final order, and the relevances of the first few. Each model runs only if it is needed."""
    named_first = _led_by(named.passages, by_words)
    coverage = index.coverage(query, named_first[0].text) if named_first else 0.0
    if coverage >= _SURE_COVERAGE and named.num_settled < 2 and _stands_out(named_first[0], query, by_words, count):
        return _fuse([(named_first, 1.0)]), [math.inf]
    near = index.by_meaning(suite.embedders[0], query, count, scope)
    if not near:
        return [], []
    # Each ranking counts by how good its best match is. The words of a question in another language match by chance.
    rankings = [(named_first, 2 * coverage), (near, max(near[0].score / suite.usual_cosine, 0.1) ** 2)]
    if named.num_settled:
        return _led_by(named.passages, _fuse(rankings), named.num_settled), [PLAIN_RELEVANCE] * named.num_settled
    do_agree = named_first and named_first[0].identity == near[0].identity
    if do_agree and coverage >= _SURE_COVERAGE and near[0].score >= suite.sure_cosine:
        return _fuse(rankings), [math.inf]
    if len(named.passages) != 1:
        rankings += [(index.by_meaning(each, query, count, scope), 1.0) for each in suite.embedders[1:]]
    fused = _fuse(rankings)
    if not named.passages:
        return _rerank(suite, query, fused, [*named_first[:1], near[0]])
    leaders, logits = _rerank(suite, query, list(filter(named.has, fused)), named_first[:1])
    return _led_by(leaders, fused), [max(logits[0], _NAMED_RELEVANCE) if named.is_rare else logits[0], *logits[1:]]


def _stands_out(best: Candidate, query: str, by_words: Sequence[Candidate], count: int) -> bool:
    """Whether this passage is far ahead by its words, and the words alone have found as many parts as are wanted."""
    return (
        len({(each.key, each.part) for each in by_words}) >= count
        and best.identity == by_words[0].identity
        and all(by_words[0].score >= _SURE_LEAD * each.score for each in by_words[1:2])
        and len(set(words_of(query)).intersection(words_of(best.text))) >= _SURE_WORDS
    )


def _fuse(rankings: Sequence[tuple[Sequence[Candidate], float]]) -> list[Candidate]:
    """Reciprocal rank fusion, with a weight for each ranking. The best passage scores 1."""
    fused: dict[object, Candidate] = {}
    for ranking, weight in rankings:
        for rank, each in enumerate(ranking):
            earlier = fused[each.identity].score if each.identity in fused else 0.0
            fused[each.identity] = each.scored(earlier + weight / (_RANK_OFFSET + rank))
    ranked = sorted(fused.values(), key=lambda each: -each.score)
    return [each.scored(each.score / ranked[0].score) for each in ranked]


def _rerank(
    suite: models.Suite, query: str, fused: list[Candidate], winners: list[Candidate]
) -> tuple[list[Candidate], list[float]]:
    """The passages in a new order, and the logits of those that now lead.

    The reranker judges the best passage, then the winners of the single rankings, and then the next best.
    """
    logits: dict[object, float] = {}
    for each in (fused[0], *winners, *fused):
        logits[each.identity] = models.relevance(suite, query, each.text)
        enough = PLAIN_RELEVANCE if len(logits) > 1 else _SURE_RELEVANCE
        if len(logits) >= _MAX_RERANKED or max(logits.values()) >= enough:
            break
    if max(logits.values()) < _TELLING_RELEVANCE:
        return fused, [logits.get(each.identity, -math.inf) for each in fused]
    judged = sorted((each for each in fused if each.identity in logits), key=lambda each: -logits[each.identity])
    ordered = [logits[each.identity] for each in judged]
    scores = [math.exp((logit - ordered[0]) / _LOGITS_PER_SCORE) for logit in ordered]
    rest = [each.scored(each.score * scores[-1] / 2) for each in fused if each.identity not in logits]
    return [each.scored(score) for each, score in zip(judged, scores, strict=True)] + rest, ordered


# 4. From passages to parts


def _by_part(ranked: Sequence[Candidate], relevances: Sequence[float], choices: Iterable[VersionChoice]) -> list[Found]:
    """The parts that the ranked passages are in, the best first. relevances are those of the first few passages."""
    other_versions = {
        key: tuple(each.edition.name for each in others)
        for meant, others in choices
        for own in meant
        for key in own.keys
    }
    ranks: dict[tuple[str, int], list[int]] = {}
    for rank, each in enumerate(ranked):
        ranks.setdefault((each.key, each.part), []).append(rank)
    found = []
    for (key, part), own in sorted(ranks.items()):
        best, passages = ranked[own[0]], tuple((ranked[rank].score, ranked[rank].passage) for rank in own)
        source = Source(
            best.name,
            part,
            best.num_parts,
            best.pages,
            score=best.score + _SECOND_PASSAGE * sum(score for score, _ in passages[1:2]),
            passages=tuple(passage for _, passage in passages[:_PASSAGES_PER_PART]),
            is_pending=best.is_pending,
            other_versions=other_versions.get(key, ()),
        )
        relevance = relevances[own[0]] if own[0] < len(relevances) else -math.inf
        found.append(Found(key, source, relevance, passages))
    return sorted(found, key=lambda each: -(each.source.score or 0))
