"""Read new tokens behind slots that exist, and compact only those: text added to a pack, or a conversation's turns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from kvpack.attention.slots import Slots, concatenate
from kvpack.compact.building import build_parts, check_num_parts, part_limit, split_after
from kvpack.compact.conversation import Exchanges
from kvpack.compact.fidelity import mean_estimate
from kvpack.compact.fitting import fit_slots
from kvpack.compact.parts import FittedPart, PartTokens, assemble, stored_parts
from kvpack.compact.probing import probe_part
from kvpack.compact.settings import as_document, effort_for, room_for
from kvpack.engines.context import Context
from kvpack.engines.models import Architecture
from kvpack.engines.prompt import FollowUp, Message, Prompt
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.devices import evaluating
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.placement import as_arrays, as_slots, place_part, state_array, state_tensor
from kvpack.engines.transformers.prefill import FullCache, prefill, read_on
from kvpack.errors import ModelMismatchError
from kvpack.format.contents import Contents, Spool
from kvpack.format.document import Document, check_length, document_of, joined, source_of
from kvpack.format.header import Settings, check_identity
from kvpack.format.slots import Floats, SlotArrays
from kvpack.format.tensors import PartTensors, token_lengths
from kvpack.matching.score import ratio_of, slots_per_head
from kvpack.progress import Progress


def append_document(
    contents: Contents,
    model: Any,
    tokenizer: Any,
    text: str | Document,
    *,
    spool_folder: Path | None = None,
    progress: Progress,
) -> Contents:
    """Add text to a document's pack, which must hold its own text. It extends the last part, or else makes new ones."""
    header, model, addition = contents.header, unwrap(model), as_document(text)
    parts, prefix_ids = stored_parts(contents), contents.prefix.token_ids.tolist()
    check_identity(header.model, identity := identify(model, tokenizer))
    # The ratio stays. A size or a fidelity that it was chosen for may no longer hold.
    settings = msgspec.structs.replace(header.settings, max_size=None, min_fidelity=None)
    old = document_of(header, contents.texts())
    document = joined(old, addition)
    check_length(len(document.text), "The document with this text")
    source = msgspec.structs.replace(
        source_of(document), collection=header.source.collection, file=header.source.file, is_appended=True
    )

    prompt, last = Prompt(tokenizer, settings.system, settings.template_args), parts[-1]
    # The white space at the last part's end has no token yet, so it is tokenized with the new text.
    new_text = last.text[len(last.text.rstrip()) :] + document.text[len(old.text) :]
    token_ids, ends = prompt.continuation(new_text)
    architecture = architecture_of(model.config)
    limit = room_for(architecture, len(prefix_ids), last.info.tokens)
    if len(parts) > 1 or settings.part_tokens is not None:
        limit = min(limit, settings.part_tokens or part_limit(architecture, len(prefix_ids), None))
    # A coded part is never extended, since its slots would not survive being rounded again.
    if last.info.tokens + len(token_ids) <= limit and not settings.is_coded and not last.info.is_pending:
        new = PartTokens(new_text, token_ids, token_lengths(ends, new_text), prompt, prefix_ids)
        parts[-1] = _extend_part(model, last, place_part(contents, -1, model), new, settings, progress)
    else:
        if identity.frequencies != header.model.frequencies:  # A pack stores one set of them for all its parts.
            raise ModelMismatchError(
                "This model's rotary frequencies are rounded otherwise than the pack's, since one was cast after "
                "loading. Append with the model as it was at the build, or rebuild the pack."
            )
        span = last.info.span or (0, len(old.text))
        parts[-1] = replace(last, info=msgspec.structs.replace(last.info, span=span))
        more = split_after(span, architecture, prompt, prefix_ids, document, settings)
        check_num_parts(len(parts) + len(more))
        spool = Spool(spool_folder) if len(more) > 1 else None
        parts += [fitted for _, _, fitted in build_parts(model, more, settings, spool, progress)]
    longer = assemble(header.model, settings, document, source, contents.prefix, parts)
    if settings.bits >= 16:  # Nothing was added that the pack's own format lacks, so the pack stays in that format.
        return replace(longer, header=msgspec.structs.replace(longer.header, format=header.format))
    return longer


def _extend_part(
    model: PreTrainedModel, last: FittedPart, context: Context, new: PartTokens, settings: Settings, progress: Progress
) -> FittedPart:
    """The last part, with the new tokens compacted behind its slots. context holds those slots."""
    num_old, num_new, architecture = last.info.tokens, len(new.token_ids), context.architecture
    # The new tokens get the slots by which the part's budget grows, and at least one a head.
    per_head = max(1, slots_per_head(settings.ratio, num_old + num_new) - slots_per_head(settings.ratio, num_old))
    own = msgspec.structs.replace(settings, ratio=ratio_of(per_head, num_new), bits=max(settings.bits, 16))
    new, effort = replace(new, num_recent=min(settings.keep_recent, per_head)), effort_for(settings, num_old + num_new)
    with evaluating(model):
        progress("Reading the document", 0, 1)
        full = read_on(model, prefill(model, []).behind(context), new.token_ids)
        probed = probe_part(model, new, own, progress=progress, full=full, effort=effort)
        slots = fit_slots(probed, own, progress)
        progress("Measuring fidelity", 0, 1)
        estimate = probed.estimate(context.then(slots, num_new, full.state))
        progress("Measuring fidelity", 1, 1)

    old, text = last.read(), last.text.rstrip()
    assert old.token_ids is not None and old.token_lengths is not None
    lengths, num_spaces = old.token_lengths.tolist(), len(last.text) - len(text)
    lengths[-1] -= num_spaces
    span = last.info.span and (last.info.span[0], last.info.span[1] - num_spaces + len(new.text))
    ids = old.token_ids.tolist() + new.token_ids
    whole = replace(new, text=text + new.text, span=span, token_ids=ids, token_lengths=lengths + new.token_lengths)
    slots = _followed_by(as_slots(old.slots(architecture.head_size)), num_old, slots, num_new, architecture)
    tensors = PartTensors.of(as_arrays(slots), settings.bits, state_array(full.state))
    estimate = mean_estimate((last.info.estimate, num_old), (estimate, num_new))
    return FittedPart.of(whole, tensors, estimate, settings.ratio)


def _followed_by(old: Slots, num_old: int, new: Slots, num_new: int, architecture: Architecture) -> Slots:
    """The slots of two runs of tokens in one, without those that the sliding layers no longer see."""
    slots, total = concatenate(old, new.shifted(num_old)), num_old + num_new
    first_seen = torch.tensor([0 if window is None else total - window + 1 for window in architecture.windows])
    return slots.where(slots.origins >= first_seen[slots.heads // architecture.num_heads])


@dataclass(frozen=True, kw_only=True)
class History(Exchanges):
    """A conversation's cache in the transformers engine: slots for its older exchanges, and the latest ones exact."""

    slots: Slots
    """On the CPU, with origins that count from the conversation's first token."""
    state: Tensor | None = None
    """A hybrid model's recurrent state. Unlike the slots, it is valid only after the same documents."""

    @classmethod
    def of(cls, model: PreTrainedModel, saved: PartTensors | None, **exchanges: Any) -> "History":
        if saved is None:
            return cls(slots=prefill(model, []).slots())
        slots = as_slots(saved.slots(architecture_of(model.config).head_size)).to(dtype=model.dtype)
        return cls(slots=slots, state=state_tensor(saved), **exchanges)

    @property
    def num_slots(self) -> int:
        return len(self.slots)

    def stored(self) -> tuple[SlotArrays, Floats | None]:
        return as_arrays(self.slots), state_array(self.state)

    def behind(self, documents: Context) -> Context:
        return documents.then(self.slots, len(self.token_ids), self.state)

    def read(self, model: PreTrainedModel, documents: Context, token_ids: list[int]) -> "History":
        full = read_on(model, prefill(model, []).behind(self.behind(documents)), token_ids)
        ids = [*self.token_ids, *token_ids]
        slots = _followed_by(self.slots, len(self.token_ids), full.slots(), len(token_ids), documents.architecture)
        return replace(self, slots=slots, token_ids=ids, ends=(*self.ends, len(ids)), state=full.state)

    def compacted(
        self,
        max_live_tokens: int,
        model: PreTrainedModel,
        documents: Context,
        prompt: Prompt,
        messages: Sequence[Message],
        settings: Settings,
        progress: Progress,
    ) -> "History":
        total, first, origins = len(self.token_ids), self.first_live, self.slots.origins
        count = self._num_to_compact(max_live_tokens)
        end = self.ends[count - 1]
        text = "\n\n".join(message["content"] for message in messages[2 * self.num_compacted_exchanges : 2 * count])
        part = PartTokens(text, list(self.token_ids[first:end]), [], FollowUp(prompt))
        earlier, recent = self.slots.where(origins < first), self.slots.where(origins >= end)
        with evaluating(model):
            full = self._live_cache(documents.then(earlier, first, documents.state), documents)
            probed = probe_part(model, part, settings, progress=progress, full=full)
            new = fit_slots(probed, settings, progress).shifted(first).to(dtype=recent.keys.dtype)
            slots = concatenate(earlier, new, recent)
            estimate = probed.estimate(documents.then(slots, total, self.state))
        estimate = mean_estimate((self.estimate, first), (estimate, end - first))
        return replace(self, slots=slots, num_compacted_exchanges=count, estimate=estimate)

    def _live_cache(self, earlier: Context, documents: Context) -> FullCache:
        """The exact tokens as a full cache. Tokens that have left a sliding layer's window are zeros there."""
        architecture, live = earlier.architecture, self.slots.where(self.slots.origins >= self.first_live)

        def whole(states: Tensor, device: torch.device) -> Tensor:
            by_head = states.unflatten(0, (architecture.num_heads, -1))
            return pad(by_head, (0, 0, self.num_live - by_head.shape[1], 0)).to(device)

        # The documents have been read, so each of their layers is on the device where that layer runs.
        layers = [*zip(live.split(architecture.num_heads), documents.runs[0].layers, strict=True)]
        keys = [whole(slots.keys, pages.keys.device) for slots, pages in layers]
        values = [whole(slots.values, pages.keys.device) for slots, pages in layers]
        return FullCache(architecture, keys, values, earlier.dtype, earlier, self.state)

    def _num_to_compact(self, max_live_tokens: int) -> int:
        """How many exchanges to compact: until half the limit is left, so that compacting is rare.

        The last exchange stays exact as long as it is within the whole limit.
        """
        for count, end in enumerate(self.ends, 1):
            if len(self.token_ids) - end <= max_live_tokens / (1 if count == len(self.ends) - 1 else 2):
                return count
        raise AssertionError
