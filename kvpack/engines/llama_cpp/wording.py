"""What a client sends around a question, so that it needs no tokenizer of its own."""

import hashlib
import random
from typing import Any

from kvpack.engines.prompt import Prompt
from kvpack.errors import ExportError

_SAMPLES = ("Who signed it?", "12 of them, or 价格")


def stand_ins(tokenizer: Any, count: int, checksum: str) -> list[int]:
    """Made-up tokens by which the server recognises the cells as a cached prompt.

    They differ from pack to pack, and from any real prompt. Not even the prefix keeps its own: its keys have been
    turned, and the server would hand them to any chat that starts with the same template.
    """
    plain = sorted(set(range(tokenizer.vocab_size)) - tokenizer.added_tokens_decoder.keys())
    return random.Random(hashlib.sha256(checksum.encode()).digest()).choices(plain, k=count)


def around_question(prompt: Prompt) -> tuple[str, str, list[int]]:
    """The plain text before a question and after it, and the tokens from the first control token on."""
    tokenizer, token_ids = prompt.tokenizer, prompt.question(_SAMPLES[0])
    end = next((at for at, token in enumerate(token_ids) if token in tokenizer.added_tokens_decoder), len(token_ids))
    # Behind another token, a decoder drops no leading space.
    lead = prompt.text("0")
    text = tokenizer.backend_tokenizer.decode(lead + token_ids[:end])[len(tokenizer.backend_tokenizer.decode(lead)) :]
    before, _, after = text.partition(_SAMPLES[0])
    if any(prompt.text(before + each + after) + token_ids[end:] != prompt.question(each) for each in _SAMPLES):
        raise ExportError(
            "This model's chat template changes a question, which a client could not follow. Use kvpack serve."
        )
    return before, after, token_ids[end:]
