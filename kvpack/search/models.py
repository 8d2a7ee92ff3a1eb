"""The small models of the search by meaning. Each is loaded when it is first needed, once in a process."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpack.errors import ModelError, OptionError
from kvpack.machine import hub_snapshots
from kvpack.progress import Progress, silent
from kvpack.search.encoder import Encoder


class Suite(NamedTuple):
    """The models that one search runs, and what their numbers mean."""

    embedders: tuple[str, ...]
    """The later ones run only if the first and the search by words leave a doubt."""
    usual_cosine: float
    """The first embedder's ranking has a weight of 1 if its best match has this cosine."""
    sure_cosine: float
    """From this cosine on, that embedder confirms the best passage by words."""
    reranker: str
    scale: float
    """The reranker's logits are multiplied by this, so that the same thresholds hold for both suites."""


E5 = "intfloat/e5-small-v2"  # It knows English synonyms that the other embedder misses, such as "holiday" and "leave".
PARAPHRASE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
EMBEDDERS = (E5, PARAPHRASE)
ENGLISH = Suite((E5,), 0.6, 0.84, "cross-encoder/ms-marco-MiniLM-L6-v2", 0.82)
MULTILINGUAL = Suite((PARAPHRASE, E5), 0.35, 0.4, "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1", 1.0)
READER = "deepset/tinyroberta-squad2"  # It marks the words of an English passage that answer a question.
_PROMPTS = {(E5, "query"): "query: ", (E5, "passage"): "passage: "}  # It was trained with these.
_MAX_TOKENS = 256  # A whole passage, with its headings or a question.
_READER_TOKENS, _LONGEST_SPAN = 512, 30
_QUERY_END = 250  # Of a long query, this many characters at each end are read. A question mostly stands at one.

_loading = threading.Lock()
_loaded: dict[str, Encoder] = {}


class Reading(NamedTuple):
    """Where the reader finds the answer in a text, in characters."""

    span: tuple[int, int]
    share: float
    """That span's share of its belief in all spans."""
    margin: float
    """Its logit for that span, less that for the text having no answer."""
    starts: tuple[tuple[int, float], ...]
    """The places where an answer may start, each with its share."""


def chosen_suite() -> Suite | None:
    """The suite that the environment names, or None if the languages of each search are to decide."""
    suites = {"auto": None, "english": ENGLISH, "multilingual": MULTILINGUAL}
    if (name := os.environ.get("KVPACK_SEARCH_MODELS") or "auto") not in suites:
        raise OptionError(f"KVPACK_SEARCH_MODELS must be auto, english or multilingual; got {name!r}.")
    return suites[name]


def load_models(suite: Suite, progress: Progress = silent) -> None:
    """Load the models of a search now, so that the first question does not wait for them."""
    for name in (*suite.embedders, suite.reranker):
        _model(name, progress)


def load_reader(progress: Progress = silent) -> None:
    _model(READER, progress)


def read(query: str, text: str) -> Reading:
    return _read(ends_of(query), text)


def embed_passages(embedder: str, texts: Sequence[str]) -> NDArray[np.float32]:
    """A vector of length 1 for each text [texts, D]."""
    return np.array([_embed(embedder, text, "passage") for text in texts])


def embed_query(embedder: str, query: str) -> NDArray[np.float32]:
    return _embed_query(embedder, ends_of(query))


def relevance(suite: Suite, query: str, passage: str) -> float:
    """The reranker's scaled logit for how well the passage answers the query."""
    return suite.scale * _logit(suite.reranker, ends_of(query), passage)


def is_common(word: str, progress: Progress = silent) -> bool:
    """Whether it is among the 20,000 or so English words that the English embedder has a token for."""
    return len(_model(E5, progress).tokenizer.encode(word, add_special_tokens=False)) == 1


def forget_queries() -> None:
    """Make the next search do all its work again, as a timing needs."""
    _embed_query.cache_clear()
    _logit.cache_clear()
    _read.cache_clear()


def ends_of(query: str, length: int = _QUERY_END) -> str:
    """A long query without its middle."""
    return query if len(query) <= 2 * length else f"{query[:length]} {query[-length:]}"


@functools.lru_cache(2048)  # A conversation's earlier questions are searched again with each new one.
def _embed_query(name: str, query: str) -> NDArray[np.float32]:
    return _embed(name, query, "query")


def _embed(name: str, text: str, kind: str) -> NDArray[np.float32]:
    states, _ = _model(name)(_PROMPTS.get((name, kind), "") + text.strip())
    return (mean := states.mean(axis=0)) / np.linalg.norm(mean)


@functools.lru_cache(4096)
def _logit(name: str, query: str, passage: str) -> float:
    model = _model(name)
    states, _ = model(query, passage)
    hidden, last = ("pooler.dense", "classifier") if model.is_bert else ("classifier.dense", "classifier.out_proj")
    return model.head(last, np.tanh(model.head(hidden, states[0]))).item()


@functools.lru_cache(256)
def _read(query: str, text: str) -> Reading:
    model = _model(READER)
    states, tokens = model(query, text)
    (starts, ends), offsets = model.head("qa_outputs", states).T, tokens.offsets
    is_word = np.array(
        [own == 1 and bool(text[slice(*at)].strip()) for own, at in zip(tokens.sequence_ids, offsets, strict=True)]
    )
    is_span = np.tril(np.triu(np.outer(is_word, is_word)), _LONGEST_SPAN)
    logits = np.where(is_span, np.add.outer(starts, ends), -1e4)
    first, last = divmod(int(logits.argmax()), len(logits))
    shares = np.exp(logits - logits.max())
    shares /= shares.sum()
    places = tuple((offsets[at][0], share) for at, share in enumerate(shares.sum(axis=1).tolist()) if share > 0.01)
    margin = float(logits.max() - starts[0] - ends[0])  # The first token stands for "no answer".
    return Reading((offsets[first][0], offsets[last][1]), float(shares.max()), margin, places)


def _model(name: str, progress: Progress = silent) -> Encoder:
    with _loading:
        if name not in _loaded:
            progress("Loading the search models", 0, 0)
            try:
                max_tokens = _READER_TOKENS if name == READER else _MAX_TOKENS
                _loaded[name] = Encoder(functools.partial(_fetch, name, progress), max_tokens)
            except OSError as error:
                raise ModelError(
                    f"Cannot get {name}, which the search by meaning needs{_purpose(name)}. Check your connection, or "
                    'search by words alone: --retriever words, or retriever="words" in Python.'
                ) from error
        return _loaded[name]


def _purpose(name: str) -> str:
    return " for other languages than English" if name in (PARAPHRASE, MULTILINGUAL.reranker) else ""


def _fetch(name: str, progress: Progress, file: str) -> str:
    for folder in hub_snapshots(name, "main"):  # A file that has been downloaded is used without asking the hub.
        if os.path.isfile(folder / file):
            return str(folder / file)
    from huggingface_hub import hf_hub_download

    progress(f"Downloading {name} (up to 0.5 GB){_purpose(name)} from Hugging Face, once", 0, 0)
    return hf_hub_download(name, file)
