"""The hashes and samples in a model's identity, which every engine takes alike."""

import hashlib
import weakref
from typing import Any

import msgspec

SAMPLES_PER_TENSOR = 16
SAMPLE_STRIDE = 2_654_435_761  # A large prime spreads the samples over rows and columns alike.
_TOKENIZER_SAMPLE = " The café's 12,345 prices—\n\n\tUP 6% 价格 Цена ﬁx 🙂  end"

_vocabulary_hashes: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()


def tokenizer_hash(tokenizer: Any) -> str:
    size, vocabulary = _vocabulary_hashes.get(tokenizer, (None, ""))
    if size != len(tokenizer):
        size = len(tokenizer)
        vocabulary = json_hash(tokenizer.convert_ids_to_tokens(list(range(size))))
        _vocabulary_hashes[tokenizer] = size, vocabulary
    return json_hash([vocabulary, tokenizer.encode(_TOKENIZER_SAMPLE), tokenizer.chat_template])


def json_hash(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
