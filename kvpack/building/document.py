"""A document as tokens behind the template's prefix, checked against the model's window."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from transformers import PreTrainedConfig

from kvpack.errors import DocumentError, ModelError, OptionError
from kvpack.format.header import Settings
from kvpack.matching.budget import slots_per_head
from kvpack.runtime.architecture import architecture_of
from kvpack.runtime.prompt import Prompt

MAX_PART_TOKENS = 32_768
SPARE_POSITIONS = 384  # For a question and its answer.


@dataclass(frozen=True)
class Document:
    text: str
    prompt: Prompt
    prefix_ids: list[int]
    token_ids: list[int]
    token_lengths: list[int]
    """In characters. They add up to the text, and are 0 for the later bytes of a character of several tokens."""


def lay_out(config: PreTrainedConfig, tokenizer: Any, text: str, settings: Settings) -> Document:
    architecture = architecture_of(config)
    if settings.bits == 4 and architecture.head_size % 2:
        raise ModelError(f"4 bits need an even head size, and this model's is {architecture.head_size}. Use 8.")
    prompt = Prompt(tokenizer, settings.system, settings.template_args)
    prefix_ids = prompt.prefix_ids()
    token_ids, ends = prompt.document(text)
    if not token_ids:
        raise DocumentError("The model's tokenizer finds no token in this document. Check the model and the text.")
    if max(prefix_ids + token_ids) >= config.get_text_config(decoder=True).vocab_size:
        raise ModelError("The tokenizer gives tokens that the model does not have. Use the model's own tokenizer.")
    window = architecture.position_limit(len(prefix_ids) + len(token_ids))
    room = min(MAX_PART_TOKENS, window - SPARE_POSITIONS - len(prefix_ids))
    if len(token_ids) > room:
        raise DocumentError(
            f"The document has {len(token_ids):,} tokens, and a pack for this model holds {max(room, 0):,} (its window "
            f"of {window:,}, less the template and {SPARE_POSITIONS} for question and answer; never more than "
            f"{MAX_PART_TOKENS:,}). Split the document, or choose a model with a longer window."
        )
    if (recent := min(settings.keep_recent, len(token_ids))) > (
        budget := slots_per_head(settings.ratio, len(token_ids))
    ):
        raise OptionError(
            f"The last {recent:,} tokens do not fit in ratio {settings.ratio:g}, which keeps {budget:,} of "
            f"{len(token_ids):,}. Keep fewer recent tokens, or use a ratio of at least "
            f"{math.ceil(1000 * recent / len(token_ids)) / 1000:g}."
        )
    lengths = [end - start for start, end in pairwise(accumulate([0, *ends[:-1], len(text)], max))]
    return Document(text, prompt, prefix_ids, token_ids, lengths)
