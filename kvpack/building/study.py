"""Read a part once, and learn from probes how the model uses it. One study serves any number of ratios."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.building.effort import Effort, effort_for
from kvpack.building.fidelity import mean_kl
from kvpack.building.layout import Layout
from kvpack.building.limits import SPARE_POSITIONS
from kvpack.building.probes import Probes, make_probes
from kvpack.building.probing import Answers, answer, quote
from kvpack.errors import ModelError
from kvpack.format.header import ModelIdentity, Settings
from kvpack.matching.budget import slots_per_head
from kvpack.matching.fit import Slots
from kvpack.matching.references import References
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import Architecture, architecture_of
from kvpack.runtime.devices import require_memory
from kvpack.runtime.identity import identify
from kvpack.runtime.inputs import input_device, stop_ids
from kvpack.runtime.prefill import FullCache, prefill
from kvpack.runtime.recording import recording
from kvpack.runtime.selfcheck import check_family

Head = tuple[int, int]  # A layer, and a KV head in it.


@dataclass(frozen=True)
class LayerStudy:
    scores: Tensor  # [H, T]
    references: References  # [H, Q, ...]
    softcap: float | None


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
    layers: dict[int, LayerStudy]
    """The layers that can shrink. Empty if the study was made for a ratio that keeps every token."""
    answers: Answers
    kl_without_document: float

    def slots_at(self, head: Head, positions: Tensor | slice) -> Slots:
        """The full cache's own keys and values, in float32."""
        k, v = (states[head[0]][head[1], positions].float() for states in (self.full.keys, self.full.values))
        return Slots(k, v, k.new_zeros(len(k)))


@contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[None]:
    """No dropout and no gradients. The model is then left in the mode that it was in."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():  # Distilling turns gradients on again.
            yield
    finally:
        for module in training:
            module.training = True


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
    architecture, effort = architecture_of(model.config), effort or effort_for(settings.effort, len(layout.token_ids))
    identity = identify(model, tokenizer)
    num_prefix, num_tokens = len(layout.prefix_ids) if full is None else 0, len(layout.token_ids)
    _check_memory(model, architecture, num_prefix + num_tokens)
    if effort.distil_steps and any(weight.is_inference() for weight in model.parameters()):
        raise ModelError("The best effort needs gradients. Load the model outside torch.inference_mode.")
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    probes = make_probes(
        layout.text, layout.prompt, questions, end=end, room=SPARE_POSITIONS, settings=settings, effort=effort
    )
    keeps_all = slots_per_head(settings.ratio, num_tokens) == num_tokens and settings.min_fidelity is None
    is_lossless = keeps_all and not settings.fits_rounding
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
        answers = answer(model, context, recorders.values(), probes, effort, stop, generator, progress)
        no_document = full.earlier or prefill(model, layout.prefix_ids).context()
        kl_without_document = mean_kl(model, no_document, answers.held_back)
        layers = {
            index: LayerStudy(
                layer.scores(architecture.num_query_heads, effort.prior), layer.reservoir.references(), layer.softcap
            )
            for index, layer in recorders.items()
            if not is_lossless
        }
    return Study(model, identity, layout, effort, full, prefill_seconds, span, layers, answers, kl_without_document)


def _check_memory(model: PreTrainedModel, architecture: Architecture, num_tokens: int) -> None:
    """A lower bound, so that nothing that would have fitted is refused."""
    numbers_per_token = architecture.num_heads * architecture.head_size
    cache = architecture.num_layers * numbers_per_token * 2 * num_tokens * model.dtype.itemsize
    references = len(architecture.full_layers) * numbers_per_token * 3 * num_tokens * 2
    device, what = input_device(model), f"A document of {num_tokens:,} tokens"
    remedy = "Use --part-tokens 1024, choose a smaller model, or use --dtype bfloat16."
    if device.type == "cuda":
        devices = {parameter.device for parameter in model.parameters()}
        require_memory(device, cache // len(devices), what, remedy)
    require_memory(torch.device("cpu"), references + (0 if device.type == "cuda" else cache), what, remedy)
