import numpy as np
import pytest

import kvpack
from kvpack.readers.text import read_markdown
from kvpack.search import models
from tests.tiny import tiny_model


@pytest.fixture(params=["words", "hybrid"])
def retriever(request, monkeypatch):
    """The hybrid search gets models that know nothing, and a reranker that likes only passages with "decoy"."""
    monkeypatch.setenv("KVPACK_RETRIEVER", request.param)
    monkeypatch.setattr(models, "is_common", lambda *_, **__: True)
    monkeypatch.setattr(models, "load_models", lambda *_: None)
    monkeypatch.setattr(models, "embed_passages", lambda _, texts: np.full((len(texts), 4), 0.05, np.float32))
    monkeypatch.setattr(models, "embed_query", lambda *_: np.ones(4, np.float32))
    monkeypatch.setattr(models, "relevance", lambda _, query, passage: 9.0 if "decoy" in passage else -6.0)


@pytest.fixture
def library_of(tokenizer, tmp_path):
    def make(texts):
        for number, (name, text) in enumerate(texts.items()):
            pack = kvpack.build(tiny_model(), tokenizer, read_markdown(text), name=name, ratio=1)
            pack.save(tmp_path / f"{number}.safetensors")
        return kvpack.Library(tmp_path)

    return make
