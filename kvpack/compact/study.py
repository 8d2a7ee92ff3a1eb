"""Read a part once, and learn from probes how the model uses it. One study serves many ratios."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.attention.device import tile_elements
from kvpack.attention.slots import Slots, concatenate
from kvpack.compact.effort import Effort, effort_for
from kvpack.compact.fidelity import mean_kl
from kvpack.compact.layout import Layout
from kvpack.compact.limits import SPARE_POSITIONS
from kvpack.compact.probe_answers import Answers, answer, quote
from kvpack.compact.probe_texts import Probes, make_probes
from kvpack.compact.recording import recording
from kvpack.engines.architecture import Architecture
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.devices import require_memory
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.inputs import input_device, stop_ids
from kvpack.engines.transformers.prefill import FullCache, prefill
from kvpack.engines.transformers.selfcheck import check_family
from kvpack.errors import ModelError
from kvpack.format.header import ModelIdentity, Settings
from kvpack.matching.budget import slots_per_head
from kvpack.matching.heads import Group, group_by_size
from kvpack.matching.references import References, stack_layers
from kvpack.progress import Progress, silent


class HeadGroup(NamedTuple):
    """Heads that are fitted together."""

    rows: Tensor
    """Their places among the heads that can shrink [H]."""
    slots: Group
    device: torch.device


@dataclass(frozen=True)
class Study:
    model: PreTrainedModel
    identity: ModelIdentity
    layout: Layout
    effort: Effort
    full: FullCache
    prefill_seconds: float
    span: slice
    """The positions to compact: the document, less its recent tokens."""
    scores: Tensor
    """[layers that can shrink, H, T]. Empty if the study was made for a ratio that keeps every token."""
    output_scales: Tensor
    """How much a unit of output counts, for each head that can shrink."""
    references: References | None
    checks: References | None
    """The queries of the probes that only judge the fit. A very short text may have none."""
    softcap: float | None
    answers: Answers
    kl_without_document: float

    @cached_property
    def heads(self) -> dict[int, int]:
        """The number of each head that can shrink, with its place among those."""
        size, layers = self.full.architecture.num_heads, self.full.architecture.full_layers
        return {layer * size + head: place * size + head for place, layer in enumerate(layers) for head in range(size)}

    def references_of(self, group: HeadGroup) -> References:
        assert self.references is not None
        return self.references.of_heads(group.rows, group.device)

    def groups(self, slots: Slots, sizes: dict[int, int]) -> list[HeadGroup]:
        """Heads of like size on one device. sizes has how many of each head's slots are to be fitted."""
        by_device: dict[torch.device, dict[int, int]] = {}
        for head, size in sizes.items():
            by_device.setdefault(self._device_of(head), {})[head] = size
        num_queries = 0 if self.references is None else self.references.q.shape[1]
        grouped = (heads for device, own in by_device.items() for heads in group_by_size(own, num_queries, device))
        return [self.group(slots, {head: sizes[head] for head in heads}) for heads in grouped]

    def group(self, slots: Slots, sizes: dict[int, int]) -> HeadGroup:
        heads, counts, rows = torch.tensor([(head, size, self.heads[head]) for head, size in sizes.items()]).T
        return HeadGroup(rows, Group.of(slots.offsets[heads], counts), self._device_of(next(iter(sizes))))

    def in_tiles(self, heads: list[int], elements_per_head: int) -> list[list[int]]:
        size = max(1, tile_elements(self._device_of(heads[0])) // elements_per_head)
        return [heads[start : start + size] for start in range(0, len(heads), size)]

    def context_with(self, slots: Slots) -> Context:
        """The full cache, with these slots in place of the layout's tokens. Gradients flow back to them."""
        start, end = self.span.start, self.span.start + len(self.layout.token_ids)
        before, after = (each.to(slots.keys.device) for each in (self.full.slots(0, start), self.full.slots(end)))
        return self.full.before.then(
            concatenate(before, slots.shifted(start), after), self.full.num_tokens, self.full.state
        )

    def _device_of(self, head: int) -> torch.device:
        return self.full.keys[head // self.full.architecture.num_heads].device


def followed_by(old: Slots, num_old: int, new: Slots, num_new: int, architecture: Architecture) -> Slots:
    """The slots of two runs of tokens in one, without those that the sliding layers no longer see."""
    slots, total = concatenate(old, new.shifted(num_old)), num_old + num_new
    first_seen = torch.tensor([0 if window is None else total - window + 1 for window in architecture.windows])
    return slots.where(slots.origins >= first_seen[slots.heads // architecture.num_heads])


def study_part(
    model: PreTrainedModel,
    layout: Layout,
    settings: Settings,
    questions: Sequence[str] = (),
    progress: Progress = silent,
    *,
    full: FullCache | None = None,
    effort: Effort | None = None,
) -> Study:
    """questions are those that the user expects.

    The layout's tokens are read behind the prefix, unless they are given as the first of `full`, behind earlier slots.
    """
    tokenizer = layout.prompt.tokenizer
    architecture, effort = architecture_of(model.config), effort or effort_for(settings, len(layout.token_ids))
    identity = identify(model, tokenizer)
    num_prefix, num_tokens = len(layout.prefix_ids) if full is None else 0, len(layout.token_ids)
    _check_memory(model, architecture, num_prefix + num_tokens)
    if effort.distil_steps and any(weight.is_inference() for weight in model.parameters()):
        if settings.effort == "best":
            raise ModelError("The best effort needs gradients. Load the model outside torch.inference_mode.")
        effort = replace(effort, distil_steps=0)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    probes = make_probes(
        layout.text, layout.prompt, questions, end=end, room=SPARE_POSITIONS, settings=settings, effort=effort
    )
    keeps_all = slots_per_head(settings.ratio, num_tokens) == num_tokens and settings.min_fidelity is None
    is_lossless = keeps_all and not settings.is_coded
    if is_lossless:
        probes = Probes(held_back=probes.held_back)
    span = slice(num_prefix, num_prefix + max(1, num_tokens - layout.num_recent))

    with evaluating(model):
        check_family(model, architecture)

        def report_layer(layer: int) -> None:
            progress("Reading the document", layer, architecture.num_layers)

        started = time.perf_counter()
        full = full or prefill(model, layout.prefix_ids + layout.token_ids, report_layer)
        prefill_seconds = time.perf_counter() - started
        report_layer(architecture.num_layers)

        generator = torch.Generator().manual_seed(settings.seed)
        capacity = max(effort.references, int(effort.quoted_share * num_tokens))
        context, recorders = recording(full, span, capacity, generator)
        quote(model, context, probes.quoted, progress)
        stop = stop_ids(model, tokenizer)
        answers = answer(model, context, probes, effort, stop, generator, progress)
        no_document = full.earlier or prefill(model, layout.prefix_ids).context()
        kl_without_document = mean_kl(model, no_document, answers.held_back)
        layers, references, checks = list(recorders.values()), None, None
        scores = scales = torch.empty(0)
        if not is_lossless:
            for layer in layers:
                layer.take_note()
            scored = [layer.scores(architecture.num_query_heads, effort.prior) for layer in layers]
            scores, scales = torch.stack([each[0] for each in scored]), torch.cat([each[1] for each in scored])
            references = stack_layers([layer.fitted for layer in layers])
            checks = None if layers[0].checks.is_empty else stack_layers([layer.checks for layer in layers])
    learnt = scores, scales, references, checks, layers[0].softcap, answers
    return Study(model, identity, layout, effort, full, prefill_seconds, span, *learnt, kl_without_document)


def study_for_each(
    model: PreTrainedModel, layout: Layout, all_settings: Sequence[Settings], progress: Progress = silent
) -> Iterator[tuple[Settings, Study, float]]:
    """Each of the settings with its study, and that one's seconds. Neighbours that take the same effort share one."""
    for _, group in groupby(all_settings, lambda settings: effort_for(settings, len(layout.token_ids))):
        alike, start = list(group), time.perf_counter()
        study = study_part(model, layout, min(alike, key=lambda each: (each.ratio, each.bits)), progress=progress)
        seconds = time.perf_counter() - start
        yield from ((settings, study, seconds) for settings in alike)


def working_bytes(architecture: Architecture, num_tokens: int, itemsize: int) -> tuple[int, int]:
    """At least what a part's cache takes during its build, and what its references take."""
    numbers = architecture.num_heads * architecture.head_size * num_tokens
    return architecture.num_layers * numbers * 2 * itemsize, len(architecture.full_layers) * numbers * 3 * 2


def _check_memory(model: PreTrainedModel, architecture: Architecture, num_tokens: int) -> None:
    """A lower bound, so that nothing that would have fitted is refused."""
    cache, references = working_bytes(architecture, num_tokens, model.dtype.itemsize)
    device, what = input_device(model), f"A document of {num_tokens:,} tokens"
    remedy = "Use --part-tokens 1024, choose a smaller model, or use --dtype bfloat16."
    if device.type == "cuda":
        devices = {parameter.device for parameter in model.parameters()}
        require_memory(device, cache // len(devices), what, remedy)
    require_memory(torch.device("cpu"), references + (0 if device.type == "cuda" else cache), what, remedy)
