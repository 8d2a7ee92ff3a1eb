"""Rank parts for a query: by words alone, or by words and meaning with a reranker. docs/asking.md has the steps."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kvpack.documents.passages import Passage, Source
from kvpack.progress import Progress, silent
from kvpack.search import models
from kvpack.search.index import Hit, Index, Scope
from kvpack.search.lookup import RARE, Named, codes_of, look_up
from kvpack.search.versions import Chosen, Member, Versions
from kvpack.search.words import is_english

PASSAGES_PER_PART = 3
SECOND_PASSAGE = 0.2  # What a part's second-best passage adds to the score of its best.

# A passage needs no reranker if it is first in both rankings, and has this share of the query's words and this cosine.
SURE_COVERAGE = 0.5
SURE_COSINE = 0.4
MAX_RERANKED = 3  # Reranking is most of a search's time, and more passages than this found no more answers.
# The rest are the reranker's logits. Reranking ends at a passage that plainly answers.
PLAIN_RELEVANCE = 4.0
_SURE_RELEVANCE = 7.0  # The first passage needs this much for no second to be judged.
LEAST_RELEVANCE = -4.0  # Below this, a passage does not answer the question.
NAMED_RELEVANCE = 0.0  # The least for a passage that has a rare name or code of the query.
_LOOK_ALIKE_RELEVANCE = LEAST_RELEVANCE - 5  # The most, where the query's code is in no passage.
_TELLING_RELEVANCE = -3.0  # Where no passage reaches this, the reranker's order is noise, and the fused one stays.
# Scores are in the ratio that BM25's would be: a passage that is this many logits worse scores 1/e as much.
_LOGITS_PER_SCORE = 6
_USUAL_COSINE = 0.35  # With a best match this close, the multilingual ranking counts as much as the English one.
_RANK_OFFSET = 2
_LONGEST_RESPELT = 300


class Found(NamedTuple):
    """A part that a search found."""

    key: str
    source: Source
    relevance: float
    """The reranker's logit for its best passage. It is inf where none was needed, and -inf where it got none.

    A passage with the code or clause that the query names has more than its logit, and a look-alike has less.
    """
    passages: tuple[tuple[float, Passage], ...]
    """All of its passages that were found, with their scores, the best first."""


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
    """The best parts, of all or of those under these keys. Versions that the query does not mean are left out."""
    choices = _with_codes(index, query, keys, versions.choose(query, keys) if versions else [])
    scope = Scope(keys, _passed_over(choices))
    if by_meaning:
        models.load_models(progress)
        query = _respelt(index, query, scope)
    hits = index.by_words(query, count, scope)
    named = look_up(index, query, count, scope, hits)
    if by_meaning:
        index.embed_passages(progress)
        hits, relevances = _hybrid(index, query, count, scope, hits, named)
    else:
        hits = _led_by(named.hits, hits, named.num_settled)
        relevances = [math.inf] * len(hits)
    if any(map(named.lacks, hits[:MAX_RERANKED])):
        relevances = [min(each, _LOOK_ALIKE_RELEVANCE) for each in relevances]
    passed = {key: tuple(each.edition.name for each in others) for meant, others in choices for key in _keys(meant)}
    return [
        found._replace(source=dataclasses.replace(found.source, other_versions=passed.get(found.key, ())))
        for found in _parts(hits, relevances)[:count]
    ]


def _respelt(index: Index, query: str, scope: Scope) -> str:
    """Mend the typing mistakes of a short English query. A word with a capital may be a name, and stays."""

    def mended(match: re.Match[str]) -> str:
        own = index.respelt(match[0], scope)
        return match[0] if own == match[0] or models.is_common(match[0]) else own

    return re.sub(r"\b[a-z]{5,20}\b", mended, query) if len(query) <= _LONGEST_RESPELT and is_english(query) else query


def _keys(members: Iterable[Member]) -> list[str]:
    return [key for member in members for key in member.keys]


def _passed_over(choices: list[Chosen]) -> list[str]:
    return _keys(member for _, others in choices for member in others)


def _with_codes(index: Index, query: str, keys: Collection[str] | None, choices: list[Chosen]) -> list[Chosen]:
    """A code that only other versions have names the newest of those."""
    if not choices or not (terms := list(codes_of(index, query, Scope(passed := _passed_over(choices)))[0].values())):
        return choices
    if codes_of(index, query, Scope(keys, passed))[0]:
        return choices
    holders = {hit.key for hit in index.by_terms([terms], {}, "", RARE, Scope(passed))}

    def corrected(meant: list[Member], others: list[Member]) -> Chosen:
        own = [each for each in others if holders.intersection(each.keys)][:1]
        return Chosen(own, [each for each in meant + others if each not in own]) if own else Chosen(meant, others)

    return [corrected(*each) for each in choices]


def _hybrid(
    index: Index, query: str, count: int, scope: Scope, hits: list[Hit], named: Named
) -> tuple[list[Hit], list[float]]:
    """The passages in their order, and the relevances of the first few."""
    near = index.by_meaning(models.MULTILINGUAL, query, count, scope)
    if not near:
        return [], []
    hits = _led_by(named.hits, hits)
    coverage = index.coverage(query, hits[0].text) if hits else 0.0
    # Each ranking counts by how good its best match is. The words of a question in another language match by chance.
    rankings = [(hits, 2 * coverage), (near, max(near[0].score / _USUAL_COSINE, 0.1) ** 2)]
    if named.num_settled:
        return _led_by(named.hits, _fuse(rankings), named.num_settled), [PLAIN_RELEVANCE] * named.num_settled
    agree = hits and _identity(hits[0]) == _identity(near[0])
    if agree and coverage >= SURE_COVERAGE and near[0].score >= SURE_COSINE:
        return _fuse(rankings), [math.inf]
    if len(named.hits) != 1:
        rankings.append((index.by_meaning(models.ENGLISH, query, count, scope), 1.0))
    fused = _fuse(rankings)
    if not named.hits:
        return _rerank(query, fused, [*hits[:1], near[0]])
    ranked, logits = _rerank(query, list(filter(named.has, fused)), hits[:1])
    return _led_by(ranked, fused), [max(logits[0], NAMED_RELEVANCE) if named.is_rare else logits[0], *logits[1:]]


def _led_by(leaders: list[Hit], hits: list[Hit], num_equal: int = 0) -> list[Hit]:
    """The leaders, of which the first few count alike, and then the other hits at up to half the last score."""
    if not leaders:
        return hits
    top, own = leaders[0].score or 1, set(map(_identity, leaders))
    scores = [1.0 if at < num_equal else min(1.0, hit.score / top) for at, hit in enumerate(leaders)]
    rest = [hit for hit in hits if _identity(hit) not in own]
    scores += [hit.score / (rest[0].score or 1) * scores[-1] / 2 for hit in rest]
    return [hit._replace(score=score) for hit, score in zip(leaders + rest, scores, strict=True)]


def _identity(hit: Hit) -> tuple[tuple[str, int], Passage]:
    return hit.part, hit.passage


def _fuse(rankings: Sequence[tuple[Sequence[Hit], float]]) -> list[Hit]:
    """Reciprocal rank fusion, with a weight for each ranking. The best hit scores 1."""
    fused: dict[object, Hit] = {}
    for hits, weight in rankings:
        for rank, hit in enumerate(hits):
            earlier = fused[_identity(hit)].score if _identity(hit) in fused else 0.0
            fused[_identity(hit)] = hit._replace(score=earlier + weight / (_RANK_OFFSET + rank))
    ranked = sorted(fused.values(), key=lambda hit: -hit.score)
    return [hit._replace(score=hit.score / ranked[0].score) for hit in ranked]


def _rerank(query: str, fused: list[Hit], firsts: list[Hit]) -> tuple[list[Hit], list[float]]:
    """The hits in a new order, and the logits of those that now lead. firsts are judged right after the best."""
    logits: dict[object, float] = {}
    for hit in (fused[0], *firsts, *fused):
        logits[_identity(hit)] = models.relevance(query, hit.text)
        if len(logits) >= MAX_RERANKED or max(logits.values()) >= (
            PLAIN_RELEVANCE if len(logits) > 1 else _SURE_RELEVANCE
        ):
            break
    if max(logits.values()) < _TELLING_RELEVANCE:
        return fused, [logits.get(_identity(hit), -math.inf) for hit in fused]
    judged = sorted((hit for hit in fused if _identity(hit) in logits), key=lambda hit: -logits[_identity(hit)])
    ordered = [logits[_identity(hit)] for hit in judged]
    scores = [math.exp((logit - ordered[0]) / _LOGITS_PER_SCORE) for logit in ordered]
    rest = [hit._replace(score=hit.score * scores[-1] / 2) for hit in fused if _identity(hit) not in logits]
    return [hit._replace(score=score) for hit, score in zip(judged, scores, strict=True)] + rest, ordered


def _parts(hits: Sequence[Hit], relevances: Sequence[float]) -> list[Found]:
    """Gather ranked passages by part. relevances are those of the first few."""
    by_part: dict[tuple[str, int], list[Hit]] = {}
    relevance: dict[tuple[str, int], float] = {}
    for rank, hit in enumerate(hits):
        by_part.setdefault(hit.part, []).append(hit)
        relevance.setdefault(hit.part, relevances[rank] if rank < len(relevances) else -math.inf)
    parts = []
    for part, own in sorted(by_part.items()):
        score = own[0].score + SECOND_PASSAGE * sum(hit.score for hit in own[1:2])
        shown = tuple(hit.passage for hit in own[:PASSAGES_PER_PART])
        source = dataclasses.replace(own[0].source, score=score, passages=shown)
        parts.append(Found(own[0].key, source, relevance[part], tuple((hit.score, hit.passage) for hit in own)))
    return sorted(parts, key=lambda found: -(found.source.score or 0))
