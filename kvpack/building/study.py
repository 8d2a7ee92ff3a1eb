"""Read a document once, and learn from probes how the model uses it. One study serves any number of ratios."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.building.document import SPARE_POSITIONS, Document, lay_out
from kvpack.building.fidelity import ANSWER_TOKENS, Exchange, answer_greedily, mean_kl
from kvpack.building.probes import make_probes
from kvpack.format.header import ModelIdentity, Settings
from kvpack.matching.budget import slots_per_head
from kvpack.matching.references import References
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import Architecture, architecture_of
from kvpack.runtime.context import Context
from kvpack.runtime.decoding import input_device, inputs_for, stop_ids
from kvpack.runtime.devices import require_memory
from kvpack.runtime.identity import identify
from kvpack.runtime.prefill import FullCache, prefill
from kvpack.runtime.recording import recording
from kvpack.runtime.selfcheck import check_family

BATCH_PROBES = 12


@dataclass(frozen=True)
class LayerStudy:
    scores: Tensor  # [H, T]
    references: References  # [H, Q, ...]
    softcap: float | None


@dataclass(frozen=True)
class Study:
    model: PreTrainedModel
    identity: ModelIdentity
    document: Document
    full: FullCache
    prefill_seconds: float
    layers: dict[int, LayerStudy]
    """The layers that can shrink. Empty if the study was made for a ratio that keeps every token."""
    no_document: Context
    held_back: list[Exchange]
    kl_without_document: float


@contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[None]:
    """No dropout and no gradients. The model is then left in the mode that it was in."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def study_document(
    model: PreTrainedModel, tokenizer: Any, text: str, settings: Settings, progress: Progress = silent
) -> Study:
    architecture = architecture_of(model.config)
    document = lay_out(model.config, tokenizer, text, settings)
    identity = identify(model, tokenizer)
    num_prefix, num_tokens = len(document.prefix_ids), len(document.token_ids)
    _check_memory(model, architecture, num_prefix + num_tokens)
    stop = stop_ids(model, tokenizer)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    probes = make_probes(text, document.prompt, end=end, room=SPARE_POSITIONS, settings=settings)
    keeps_all = slots_per_head(settings.ratio, num_tokens) == num_tokens and settings.min_fidelity is None
    is_lossless = keeps_all and settings.bits >= 16
    quoted, answered = ([], []) if is_lossless else (probes.quoted, probes.answered)

    with evaluating(model):
        check_family(model, architecture)

        def report_layer(layer: int) -> None:
            progress("Reading the document", layer, architecture.num_layers)

        started = time.perf_counter()
        full = prefill(model, document.prefix_ids + document.token_ids, report_layer)
        prefill_seconds = time.perf_counter() - started
        report_layer(architecture.num_layers)

        context, recorders = recording(
            full, num_prefix, _capacity(num_tokens), torch.Generator().manual_seed(settings.seed)
        )
        total, done = sum(map(len, quoted)), 0
        for start in range(0, len(quoted), BATCH_PROBES):
            progress("Probing each passage", done, total)
            batch = quoted[start : start + BATCH_PROBES]
            model.base_model(**inputs_for(model, context, batch), use_cache=True)
            done += sum(map(len, batch))
            progress("Probing each passage", done, total)

        def report_step(step: int) -> None:
            progress("Answering probes", step, ANSWER_TOKENS)

        # The held-back questions ride in the same batch, since a step costs little more for them.
        for recorder in recorders.values():
            recorder.first_held_back = len(answered)
        report_step(0)
        turns = answered + probes.held_back
        held_back = answer_greedily(model, context, turns, stop, first_kept=len(answered), on_step=report_step)
        no_document = prefill(model, document.prefix_ids).context()
        kl_without_document = mean_kl(model, no_document, held_back)
        report_step(ANSWER_TOKENS)

        layers = {
            index: LayerStudy(layer.scores(architecture.num_query_heads), layer.reservoir.references(), layer.softcap)
            for index, layer in recorders.items()
            if not is_lossless
        }
    return Study(model, identity, document, full, prefill_seconds, layers, no_document, held_back, kl_without_document)


def _capacity(num_tokens: int) -> int:
    """The reference queries kept for each head."""
    return max(6144, num_tokens)


def _check_memory(model: PreTrainedModel, architecture: Architecture, num_tokens: int) -> None:
    """A lower bound, so that nothing that would have fitted is refused."""
    numbers_per_token = architecture.num_heads * architecture.head_size
    cache = architecture.num_layers * numbers_per_token * 2 * num_tokens * model.dtype.itemsize
    references = len(architecture.full_layers) * numbers_per_token * 3 * num_tokens * 2
    device, what = input_device(model), f"A document of {num_tokens:,} tokens"
    remedy = "Split the document, choose a smaller model, or use --dtype bfloat16."
    if device.type == "cuda":
        devices = {parameter.device for parameter in model.parameters()}
        require_memory(device, cache // len(devices), what, remedy)
    require_memory(torch.device("cpu"), references + (0 if device.type == "cuda" else cache), what, remedy)
