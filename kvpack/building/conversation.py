"""Store a conversation's history as the contents of a pack, and restore it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from tokenizers.decoders import DecodeStream

from kvpack.building.assembly import assemble, finish_part
from kvpack.building.history import History
from kvpack.building.layout import Layout
from kvpack.engines.transformers.placement import as_arrays, as_slots, state_array, state_tensor
from kvpack.engines.transformers.prompt import Prompt
from kvpack.format.document import Document
from kvpack.format.file import Contents
from kvpack.format.header import ConversationInfo, ModelIdentity, Settings
from kvpack.format.tensors import PartTensors
from kvpack.format.text import source_of


def stored(
    history: History,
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
    tensors = PartTensors.of(as_arrays(history.slots), settings.bits, state_array(history.state))
    part = finish_part(tensors, layout, history.estimate, settings.ratio, kind="conversation")
    contents = assemble(model, settings, document, source_of(document), first.prefix, [part], info)
    return dataclasses.replace(contents, documents=documents)


def restored(contents: Contents, dtype: torch.dtype) -> History:
    info, part, tensors = contents.header.conversation, contents.header.parts[0], contents.parts[0]()
    assert info is not None and tensors.token_ids is not None
    slots = as_slots(tensors.slots(contents.header.model.head_size)).to(dtype=dtype)
    return History(slots, tensors.token_ids.tolist(), info.ends, info.compacted, part.estimate, state_tensor(tensors))
