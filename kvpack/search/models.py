"""The small models of the search by meaning. Each is loaded when it is first needed, once in a process."""

import functools
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpack.errors import ModelError, is_out_of_memory
from kvpack.progress import Progress, silent

# The thresholds in search.py are set for these models.
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENGLISH = "intfloat/e5-small-v2"  # It knows synonyms that the other misses, such as "holiday" and "leave".
EMBEDDERS = (MULTILINGUAL, ENGLISH)
RERANKER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
READER = "deepset/tinyroberta-squad2"  # It marks the words of an English passage that answer a question.
_PROMPTS = {(ENGLISH, "query"): "query: ", (ENGLISH, "passage"): "passage: "}  # It was trained with these.
_MAX_TOKENS = 256  # A whole passage, with its headings or a question.
_READER_TOKENS, _LONGEST_SPAN = 512, 30
_QUERY_END = 250  # Of a long query, this many characters at each end are read. A question mostly stands at one.

# A fast tokenizer cannot serve two threads at once.
_lock = threading.RLock()
_loaded: dict[str, Any] = {}


class Reading(NamedTuple):
    """Where the reader finds the answer in a text, in characters."""

    span: tuple[int, int]
    share: float
    """That span's share of its belief in all spans."""
    margin: float
    """Its logit for that span, less that for the text having no answer."""
    starts: tuple[tuple[int, float], ...]
    """The places where an answer may start, each with its share."""


def load_models(progress: Progress = silent) -> None:
    """Load those that a search needs now, and not in the middle of it."""
    for name in (*EMBEDDERS, RERANKER):
        _model(name, progress)


def load_reader(progress: Progress = silent) -> None:
    _model(READER, progress)


def read(query: str, text: str) -> Reading:
    return _read(_ends_of(query), text)


def embed_passages(texts: Sequence[str]) -> NDArray[np.float32]:
    """A vector of length 1 for each text, from each embedder [texts, embedders, D]."""
    return np.stack([_embed(name, texts, "passage") for name in EMBEDDERS], axis=1)


def embed_query(embedder: str, query: str) -> NDArray[np.float32]:
    return _embed_query(embedder, _ends_of(query))


def relevance(query: str, passage: str) -> float:
    """The reranker's logit for the passage answering the query."""
    return _relevance(_ends_of(query), passage)


def is_common(word: str) -> bool:
    """Whether it is among the 20,000 or so English words that the English embedder has a token for."""
    with _lock:
        return len(_model(ENGLISH).tokenizer.tokenize(word)) == 1


def forget_queries() -> None:
    """Make the next search do all its work again, as a timing needs."""
    _embed_query.cache_clear()
    _relevance.cache_clear()
    _read.cache_clear()


def _ends_of(query: str) -> str:
    return query if len(query) <= 2 * _QUERY_END else f"{query[:_QUERY_END]} {query[-_QUERY_END:]}"


@functools.lru_cache(2048)  # A conversation's earlier questions are searched again with each new one.
def _embed_query(name: str, query: str) -> NDArray[np.float32]:
    return _embed(name, [query], "query")[0]


def _embed(name: str, texts: Sequence[str], kind: str) -> NDArray[np.float32]:
    with _lock:
        prompt = _PROMPTS.get((name, kind))
        return _model(name).encode(list(texts), prompt=prompt, normalize_embeddings=True, show_progress_bar=False)


@functools.lru_cache(4096)
def _relevance(query: str, passage: str) -> float:
    """Pairs run one at a time, so that a score never depends on the padding that other passages would bring."""
    from torch.nn import Identity

    with _lock:
        return float(_model(RERANKER).predict([(query, passage)], activation_fn=Identity(), show_progress_bar=False)[0])


@functools.lru_cache(256)
def _read(query: str, text: str) -> Reading:
    import torch

    with _lock, torch.no_grad():
        model, tokenizer = _model(READER)
        options = {"truncation": True, "max_length": _READER_TOKENS, "split_special_tokens": True}
        inputs = tokenizer(query, text, return_offsets_mapping=True, return_tensors="pt", **options)
        offsets, output = inputs.pop("offset_mapping")[0].tolist(), model(**inputs)
    starts, ends = output.start_logits[0].numpy(), output.end_logits[0].numpy()
    is_word = np.array(
        [own == 1 and bool(text[slice(*at)].strip()) for own, at in zip(inputs.sequence_ids(), offsets, strict=True)]
    )
    is_span = np.tril(np.triu(np.outer(is_word, is_word)), _LONGEST_SPAN)
    logits = np.where(is_span, np.add.outer(starts, ends), -1e4)
    first, last = divmod(int(logits.argmax()), len(logits))
    shares = np.exp(logits - logits.max())
    shares /= shares.sum()
    places = tuple((offsets[at][0], share) for at, share in enumerate(shares.sum(axis=1).tolist()) if share > 0.01)
    margin = float(logits.max() - starts[0] - ends[0])  # The first token stands for "no answer".
    return Reading((offsets[first][0], offsets[last][1]), float(shares.max()), margin, places)


def _model(name: str, progress: Progress = silent) -> Any:
    with _lock:
        if name not in _loaded:
            try:
                _loaded[name] = _fetch(name, progress)
            except (OSError, ValueError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise ModelError(
                    f"Cannot get {name}, which the search by meaning needs. Check your connection, or search by words "
                    'alone: --retriever words, or retriever="words" in Python.'
                ) from error
        return _loaded[name]


def _fetch(name: str, progress: Progress) -> Any:
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    def load(*, is_local: bool) -> Any:
        if name == READER:
            reader = AutoModelForQuestionAnswering.from_pretrained(name, local_files_only=is_local, use_kernels=False)
            return reader.float().eval(), AutoTokenizer.from_pretrained(name, local_files_only=is_local)
        # Any thread may search, which MPS does not allow, and a GPU's memory is left to the language model.
        # transformers 5.27 runs kernels from the hub unless it is told not to, and sentence-transformers 6.3 does not
        # pass its own use_kernels=False on.
        options = {"device": "cpu", "local_files_only": is_local, "model_kwargs": {"use_kernels": False}}
        model = (CrossEncoder if name == RERANKER else SentenceTransformer)(name, **options)
        model.max_seq_length = _MAX_TOKENS
        return model

    progress("Loading the search models", 0, 0)
    with suppress(OSError, ValueError):  # A model that has been downloaded is used without asking the hub.
        return load(is_local=True)
    progress(f"Downloading {name} (up to 0.5 GB) from Hugging Face, once", 0, 0)
    return load(is_local=False)
