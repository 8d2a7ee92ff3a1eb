"""Store a conversation's history as the contents of a pack."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec
from tokenizers.decoders import DecodeStream

from kvpack.compact.assembly import assemble, finish_part
from kvpack.compact.exchanges import Exchanges
from kvpack.compact.layout import Layout
from kvpack.engines.prompt import Prompt
from kvpack.format.document import Document
from kvpack.format.file import Contents
from kvpack.format.header import ConversationInfo, ModelIdentity, Settings
from kvpack.format.tensors import PartTensors
from kvpack.format.text import source_of


def stored(
    history: Exchanges,
    info: ConversationInfo,
    documents: Sequence[Contents],
    first: Contents,
    model: ModelIdentity,
    settings: Settings,
    tokenizer: Any,
) -> Contents:
    """The prefix, and what made it, are those of `first`. The text is what the model read, template and all."""
    own = first.header.settings
    settings = msgspec.structs.replace(
        settings, system=own.system, template_args=own.template_args, bits=32 if own.bits == 32 else 16
    )
    decoder = DecodeStream(skip_special_tokens=False)
    pieces = [decoder.step(tokenizer.backend_tokenizer, token) or "" for token in history.token_ids]
    document = Document("".join(pieces), "conversation")
    layout = Layout(document.text, None, Prompt(tokenizer), [], list(history.token_ids), list(map(len, pieces)), 0)
    slots, state = history.stored()
    tensors = PartTensors.of(slots, settings.bits, state)
    part = finish_part(tensors, layout, history.estimate, settings.ratio, kind="conversation")
    contents = assemble(model, settings, document, source_of(document), first.prefix, [part], info)
    return dataclasses.replace(contents, documents=documents)
