"""A document as the tokens of its parts, behind the template's prefix and checked against the model's window."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig

from kvpack.compact.limits import DEFAULT_PART_TOKENS, FEWEST_PART_TOKENS, room_for
from kvpack.documents.splitting import Piece, Span, split, split_around
from kvpack.engines.architecture import Architecture
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.errors import DocumentError, ModelError, OptionError
from kvpack.format.document import Document
from kvpack.format.header import Settings
from kvpack.format.limits import MAX_PARTS
from kvpack.format.tensors import token_lengths
from kvpack.matching.budget import slots_per_head

_CHUNK_CHARACTERS = 200_000


@dataclass(frozen=True)
class Layout:
    """One part of a document, as the tokens that the model will read."""

    text: str
    span: tuple[int, int] | None
    """The characters of the document that the text ends with. None where it is the whole document."""
    prompt: Prompt
    prefix_ids: list[int]
    token_ids: list[int]
    token_lengths: list[int]
    """Each token's length in characters. They add up to the text, and are 0 for a character's later bytes."""
    num_recent: int
    """The tokens at its end that stay exact."""


def lay_out(
    config: PreTrainedConfig, tokenizer: Any, document: Document, settings: Settings, earlier: Sequence[Piece] = ()
) -> list[Layout]:
    """earlier has the parts from before an edit. Where the document still has one of them, it stays a part."""
    architecture = architecture_of(config)
    prompt = Prompt(tokenizer, settings.system, settings.template_args)
    prefix_ids = prompt.prefix_ids()
    text = document.text
    ends = _rough_ends(prompt, text, 0)
    room = room_for(architecture, len(prefix_ids), len(ends))
    if len(ends) <= 1.05 * room:
        token_ids, ends = prompt.document(text)
        room = room_for(architecture, len(prefix_ids), len(ends))
    if not ends:
        raise DocumentError("The model's tokenizer finds no token in this document. Check the model and the text.")
    if len(ends) <= min(room, settings.part_tokens or room):
        num_recent = min(settings.keep_recent, len(ends))
        layouts = [Layout(text, None, prompt, prefix_ids, token_ids, token_lengths(ends, text), num_recent)]
    else:
        limit = part_limit(architecture, len(prefix_ids), settings.part_tokens)
        check_num_parts(len(ends) / limit)
        layouts = _parts(split_around(earlier, document, prompt, ends, limit), prompt, prefix_ids, settings.keep_recent)
    if (
        max(max(prefix_ids + each.token_ids, default=0) for each in layouts)
        >= config.get_text_config(decoder=True).vocab_size
    ):
        raise ModelError("The tokenizer gives tokens that the model does not have. Use the model's own tokenizer.")
    _check_recent(layouts[-1], settings.ratio)
    return layouts


def lay_out_more(
    architecture: Architecture,
    prompt: Prompt,
    prefix_ids: list[int],
    document: Document,
    last: Span,
    settings: Settings,
) -> list[Layout]:
    """Parts for the text after the span of the last one. The recent tokens are as many as the budget allows."""
    ends = _rough_ends(prompt, document.text, last[0])
    limit = part_limit(architecture, len(prefix_ids), settings.part_tokens)
    *others, final = _parts(split(document, prompt, ends, limit, last), prompt, prefix_ids, settings.keep_recent)
    return [
        *others,
        replace(final, num_recent=min(final.num_recent, slots_per_head(settings.ratio, len(final.token_ids)))),
    ]


def _rough_ends(prompt: Prompt, text: str, start: int) -> Sequence[int]:
    """Where each token ends, give or take one in each chunk. A tokenizer takes 200 bytes for each character."""
    ends = array("i")
    for at in range(start, len(text), _CHUNK_CHARACTERS):
        ends.extend(at + end for end in prompt.document(text[at : at + _CHUNK_CHARACTERS])[1])
    return ends


def _parts(pieces: Iterable[Piece], prompt: Prompt, prefix_ids: list[int], keep_recent: int) -> list[Layout]:
    layouts: list[Layout] = []
    shared: dict[int, int] = {}  # Each id is one object, which takes the list from 40 bytes a token to 8.
    for text, span in pieces:
        check_num_parts(len(layouts) + 1)
        token_ids, ends = prompt.document(text)
        token_ids = [shared.setdefault(each, each) for each in token_ids]
        layouts.append(Layout(text, span, prompt, prefix_ids, token_ids, token_lengths(ends, text), 0))
    return [*layouts[:-1], replace(layouts[-1], num_recent=min(keep_recent, len(layouts[-1].token_ids)))]


def check_num_parts(count: float) -> None:
    if count > MAX_PARTS:
        raise DocumentError(f"A pack holds up to {MAX_PARTS:,} parts. Raise --part-tokens, or split the document.")


def part_limit(architecture: Architecture, num_prefix: int, chosen: int | None) -> int:
    room = room_for(architecture, num_prefix, 0)
    if room < FEWEST_PART_TOKENS:
        raise DocumentError(
            f"The template, with its system prompt, takes {num_prefix:,} of the model's positions and leaves too few "
            "for the document. Shorten the system prompt, or choose a model with a longer window."
        )
    if chosen is not None and chosen > room:
        raise OptionError(f"A part for this model holds up to {room:,} tokens; got {chosen:,}. Choose fewer.")
    # Three parts fit in the window as text too, which --exact needs.
    return chosen or max(FEWEST_PART_TOKENS, min(DEFAULT_PART_TOKENS, room // 3))


def _check_recent(layout: Layout, ratio: float) -> None:
    num_tokens, which = len(layout.token_ids), "" if layout.span is None else " in the last part"
    if layout.num_recent > (budget := slots_per_head(ratio, num_tokens)):
        raise OptionError(
            f"The last {layout.num_recent:,} tokens do not fit in ratio {ratio:g}, which keeps {budget:,} of "
            f"{num_tokens:,}{which}. Keep fewer recent tokens, or use a ratio of at least "
            f"{math.ceil(1000 * layout.num_recent / num_tokens) / 1000:g}."
        )
