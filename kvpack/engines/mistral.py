"""Tokenizers from mistral-common, which give no offsets and have no template to render."""

import tempfile
import weakref
from typing import Any

from kvpack.errors import ModelError

_twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def fast_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer itself, or for one from mistral-common its twin that transformers converts it to."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    if tokenizer not in _twins:
        from transformers import PreTrainedTokenizerFast

        with tempfile.TemporaryDirectory() as folder:
            try:
                tokenizer.save_pretrained(folder, save_format="hf")
                twin = PreTrainedTokenizerFast.from_pretrained(folder)
            except (OSError, ValueError, TypeError, KeyError) as error:
                raise _unconverted() from error
        if not twin.chat_template:
            raise _unconverted()
        _twins[tokenizer] = twin
    return _twins[tokenizer]


def _unconverted() -> ModelError:
    return ModelError(
        "transformers cannot convert this tokenizer from mistral-common, with its template. Upgrade both, or pass the "
        "model's tokenizer.json: PreTrainedTokenizerFast.from_pretrained(NAME)."
    )
