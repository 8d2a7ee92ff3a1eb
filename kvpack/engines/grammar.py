"""Hold an answer to a JSON schema, through llguidance."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvpack.errors import OptionError

_tokenizers: weakref.WeakKeyDictionary[Any, dict[frozenset[int], Any]] = weakref.WeakKeyDictionary()
# With free white space, a small model can write it up to the token limit.
_COMPACT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """The tokens that may come next in one answer."""

    def __init__(self, schema: Mapping[str, Any], tokenizer: Any, stop: Collection[int]) -> None:
        import llguidance.hf

        known = _tokenizers.setdefault(tokenizer, {})
        if (key := frozenset(stop)) not in known:  # This takes about a second.
            known[key] = llguidance.hf.from_tokenizer(tokenizer, eos_token=sorted(stop) or None)
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), overrides=_COMPACT)
        except (ValueError, TypeError, RecursionError) as error:
            raise OptionError(f"The JSON schema is not valid: {error}") from error
        self._matcher, self._stop = llguidance.LLMatcher(known[key], grammar, log_level=0), stop
        if self._matcher.is_error():
            raise OptionError(f"The JSON schema cannot be used: {self._matcher.get_error()[:300]}")

    @property
    def is_complete(self) -> bool:
        """Whether nothing but the end may follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allowed(self, size: int) -> NDArray[np.bool_]:
        """A mask [size] over the model's tokens, which may be more than the tokenizer's."""
        own = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:size] > 0
        return np.pad(own, (0, size - len(own)))

    def take(self, token: int) -> None:
        if self._matcher.is_error() or not (token in self._stop or self._matcher.consume_token(token)):
            raise OptionError("The JSON schema is too complex to follow. Give a simpler one.")
