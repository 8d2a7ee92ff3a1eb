import pytest

import kvpack


@pytest.fixture
def session(pack, model, tokenizer):
    return kvpack.Session(pack, model, tokenizer)
