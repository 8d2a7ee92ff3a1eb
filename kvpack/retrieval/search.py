"""Rank parts for a query: by words alone, or by words and meaning with a reranker. docs/asking.md has the steps."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvpack.documents.passages import Passage, Source
from kvpack.progress import Progress, silent
from kvpack.retrieval import models
from kvpack.retrieval.index import Hit, Index

PASSAGES_PER_PART = 3
SECOND_PASSAGE = 0.2  # What a part's second-best passage adds to the score of its best.

# A passage needs no reranker if it is first in both rankings, and has this share of the query's words and this cosine.
SURE_COVERAGE = 0.5
SURE_COSINE = 0.4
MAX_RERANKED = 6
# The rest are the reranker's logits. Reranking ends at a passage that plainly answers.
PLAIN_RELEVANCE = 4.0
LEAST_RELEVANCE = -4.0  # Below this, a passage does not answer the question.
_TELLING_RELEVANCE = -3.0  # Where no passage reaches this, the reranker's order is noise, and the fused one stays.
# Scores are in the ratio that BM25's would be: a passage that is this many logits worse scores 1/e as much.
_LOGITS_PER_SCORE = 6
_USUAL_COSINE = 0.35  # With a best match this close, the multilingual ranking counts as much as the English one.
_RANK_OFFSET = 2


class Found(NamedTuple):
    """A part that a search found."""

    key: str
    source: Source
    relevance: float
    """The reranker's logit for its best passage. It is inf where none was needed, and -inf where it got none."""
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
) -> list[Found]:
    """The best parts, of all or of those under these keys."""
    hits = index.by_words(query, count, keys)
    if not by_meaning:
        return _parts(hits, [math.inf] * len(hits))[:count]
    models.load_models(progress)
    index.embed_passages(progress)
    near = index.by_meaning(models.MULTILINGUAL, query, count, keys)
    if not near:
        return []
    coverage = index.coverage(query, hits[0].text) if hits else 0.0
    # Each ranking counts by how good its best match is. The words of a question in another language match by chance.
    rankings = [(hits, 2 * coverage), (near, max(near[0].score / _USUAL_COSINE, 0.1) ** 2)]
    agree = hits and _identity(hits[0]) == _identity(near[0])
    if agree and coverage >= SURE_COVERAGE and near[0].score >= SURE_COSINE:
        return _parts(_fuse(rankings), [math.inf])[:count]
    rankings.append((index.by_meaning(models.ENGLISH, query, count, keys), 1.0))
    return _parts(*_rerank(query, _fuse(rankings), [*hits[:1], near[0]]))[:count]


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
    """The hits in a new order, and the logits of those that now lead. firsts get a logit wherever they stand."""
    logits = {_identity(hit): models.relevance(query, hit.text) for hit in (*firsts, fused[0])}
    for hit in fused:
        if len(logits) >= MAX_RERANKED or max(logits.values()) >= PLAIN_RELEVANCE:
            break
        logits[_identity(hit)] = models.relevance(query, hit.text)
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
