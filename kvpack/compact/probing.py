"""Steps 1 and 2: read a part once, run probes behind it, and record how they attend to it.

What is recorded does not depend on the ratio, so one ProbedPart can be fitted at several.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.attention.arrays import Partial
from kvpack.attention.attention import attend_in_tiles, merge
from kvpack.attention.slots import Slots, concatenate
from kvpack.compact.costs import working_bytes
from kvpack.compact.fidelity import (
    ANSWER_TOKENS,
    Exchange,
    Lesson,
    answer_asked,
    as_asked,
    estimate_with_margin,
    mean_kl,
    write_answers,
)
from kvpack.compact.native import native_engine, native_kl
from kvpack.compact.parts import PartTokens
from kvpack.compact.probes import Probes, held_back, make_probes
from kvpack.compact.settings import BATCH_ANSWERED, HELD_BACK_TOKENS, SAMPLED_TOKENS, Effort, effort_for
from kvpack.engines.array_engine import ArrayEngine
from kvpack.engines.context import Context
from kvpack.engines.decoding import Sampling
from kvpack.engines.models import Architecture
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.engines.transformers.devices import evaluating, input_device, require_memory
from kvpack.engines.transformers.engine import decode
from kvpack.engines.transformers.hooks import inputs_for, stop_ids
from kvpack.engines.transformers.identity import identify, is_quantised_linear
from kvpack.engines.transformers.placement import rotations_for
from kvpack.engines.transformers.prefill import FullCache, check_family, prefill
from kvpack.engines.transformers.step import Queries, Recording
from kvpack.errors import ModelError
from kvpack.format.header import Estimate, ModelIdentity, Settings
from kvpack.matching.predictor import PRIOR, Predictor, Tokens
from kvpack.matching.references import References, Reservoir, stack_layers
from kvpack.matching.score import output_norms, slots_per_head, token_energy, with_prior
from kvpack.progress import Progress, silent

BATCH_TOKENS = 512  # The tokens in a batch of quoted probes. Larger batches hold more padding.
TEMPERATURE = 0.7
EXPECTED_WEIGHT = 4.0  # How many made-up questions one of the user's own counts for.
CHECK_QUERIES = 768  # The most queries that each head keeps for judging its fit.
# Queries are gathered until there are this many. A decoding step alone brings too few to be worth the operations.
_FLUSH_QUERIES = 1024
# How far the measured energy counts beside the predicted one: from having no probes to having very many.
_LEAST_TRUST, _MOST_TRUST = 0.25, 0.8
_SCORED_EVERY = 4  # The energy is mostly predicted, so one predicted query in so many is enough to measure it.


class Answers(NamedTuple):
    """The full cache's answers to the probes."""

    lessons: list[Lesson]
    """The answers to the probes that are fitted on. Empty unless the effort distils."""
    checks: list[Exchange]
    held_back: list[Exchange]


@dataclass(frozen=True)
class ProbedPart:
    """A part's full cache, and what the probes have shown about it. Heads of sliding layers are not recorded."""

    model: PreTrainedModel
    identity: ModelIdentity
    part: PartTokens
    effort: Effort
    full: FullCache
    prefill_seconds: float
    span: slice
    """The positions in `full` to compact: the part, less its recent tokens."""
    answers: Answers
    kl_without_document: float
    softcap: float | None
    scores: Tensor
    """[recorded layers, H, T]. Empty for a pack that loses nothing, which has no references either."""
    output_scales: Tensor
    """How much a unit of output counts, for each recorded head."""
    references: References | None
    checks: References | None
    """The queries of the probes that only judge the fit. A very short text may have none."""

    @property
    def num_compacted(self) -> int:
        return self.span.stop - self.span.start

    def context_with(self, slots: Slots) -> Context:
        """The full cache, with these slots in place of the part's tokens. Gradients flow back to them."""
        full, start, end = self.full, self.span.start, self.span.start + len(self.part.token_ids)
        before, after = (each.to(slots.keys.device) for each in (full.slots(0, start), full.slots(end)))
        return full.before.then(concatenate(before, slots.shifted(start), after), full.num_tokens, full.state)

    def estimate(self, context: Context, engine: ArrayEngine | None = None) -> Estimate:
        """The fidelity of a context that stands for the full cache, on the probes that the fit never saw.

        The context is one of the model's own, or else of this engine.
        """
        unseen = self.answers.held_back
        kl = native_kl(engine, context, unseen) if engine else mean_kl(self.model, context, unseen)
        return estimate_with_margin(kl, self.kl_without_document, len(unseen))


def probe_part(
    model: PreTrainedModel,
    part: PartTokens,
    settings: Settings,
    questions: Sequence[str] = (),
    progress: Progress = silent,
    *,
    full: FullCache | None = None,
    effort: Effort | None = None,
    predictor: Sequence[Predictor] | None = None,
) -> ProbedPart:
    """Prefill the part behind its prefix, and probe it. questions are those that the user expects.

    A part that was read behind earlier slots is not prefilled: pass as `full` a cache that starts with its tokens.
    """
    tokenizer, architecture = part.prompt.tokenizer, architecture_of(model.config)
    num_prefix, num_tokens = len(part.prefix_ids) if full is None else 0, len(part.token_ids)
    predictor = None if part.prompt.thinks else predictor  # It has learnt nothing of the queries of a thought.
    identity, effort = identify(model, tokenizer), effort or effort_for(settings, num_tokens, predictor is not None)
    predictor = predictor if effort.predicted_share else None
    _check_memory(model, architecture, num_prefix + num_tokens)
    if effort.distil_steps and any(weight.is_inference() for weight in model.parameters()):
        if settings.effort == "best":
            raise ModelError("The best effort needs gradients. Load the model outside torch.inference_mode.")
        effort = replace(effort, distil_steps=0)
    probes = make_probes(part.text, part.prompt, settings, effort, questions)
    keeps_all = slots_per_head(settings.ratio, num_tokens) == num_tokens and settings.min_fidelity is None
    if is_lossless := keeps_all and not settings.is_coded:
        probes = Probes()
    span = slice(num_prefix, num_prefix + max(1, num_tokens - part.num_recent))

    def report_layer(layer: int) -> None:
        progress("Reading the document", layer, architecture.num_layers)

    with evaluating(model):
        check_family(model, architecture)
        started = time.perf_counter()
        full = full or prefill(model, part.prefix_ids + part.token_ids, report_layer)
        prefill_seconds = time.perf_counter() - started
        report_layer(architecture.num_layers)

        generator = torch.Generator().manual_seed(settings.seed)
        capacity = max(effort.references, num_tokens)
        recorders = {
            layer: LayerRecorder(full.keys[layer][:, span], full.values[layer][:, span], capacity, generator)
            for layer in architecture.full_layers
        }
        # The recorders attend to the span themselves, so the context leaves it out.
        context = replace(full.context(without=span), recording=Recording(recorders))
        _run_quoted(model, context, probes.quoted, progress)
        stop = stop_ids(model, tokenizer)
        lessons, checked = _run_questions(model, context, probes, effort, stop, generator, progress)
        unseen = held_back(part.text, part.prompt, settings, effort)
        answers = Answers(lessons, checked, _answer_held_back(model, full, part, unseen, num_prefix, stop, progress))
        if full.earlier is None and (engine := native_engine(model, identity, tokenizer)):
            without = native_kl(engine, engine.place_prefix(part.prefix_ids), answers.held_back)
        else:
            without = mean_kl(model, full.earlier or prefill(model, part.prefix_ids).context(), answers.held_back)

        layers, references, checks = list(recorders.values()), None, None
        scores = scales = torch.empty(0)
        if not is_lossless:
            if predictor is not None:
                count = math.ceil(effort.predicted_share * num_tokens)
                tokens = tokens_by_layer(model, identity, full, span, layers[0].softcap)
                for done, (layer, own, states) in enumerate(zip(layers, predictor, tokens, strict=True), 1):
                    layer.predict(own, states, count, generator)
                    progress("Predicting more queries", done, len(layers))
            prior = effort.prior if predictor is None else 0
            scored = [layer.finish(architecture.num_query_heads, prior) for layer in layers]
            scores, scales = torch.stack([own for own, _ in scored]), torch.cat([own for _, own in scored])
            references = stack_layers([layer.fitted for layer in layers])
            checks = stack_layers([layer.checks for layer in layers]) if len(layers[0].checks) else None
    recorded = layers[0].softcap, scores, scales, references, checks
    return ProbedPart(model, identity, part, effort, full, prefill_seconds, span, answers, without, *recorded)


def tokens_by_layer(
    model: PreTrainedModel, identity: ModelIdentity, full: FullCache, span: slice, softcap: float | None
) -> Iterator[Tokens]:
    """What a predictor reads, for each layer that can shrink."""
    rotations = rotations_for(model, replace(full.before, num_tokens=full.num_tokens, frequencies=identity.frequencies))
    for layer in full.architecture.full_layers:
        keys, values = full.keys[layer][:, span], full.values[layer][:, span]
        yield Tokens(keys, values, span.start, full.num_tokens, rotations[layer].move, softcap)


def probe_for_each(
    model: PreTrainedModel,
    part: PartTokens,
    all_settings: Sequence[Settings],
    predictor: Sequence[Predictor] | None,
    progress: Progress = silent,
) -> Iterator[tuple[Settings, ProbedPart, float]]:
    """Each of the settings, the part probed for it, and the seconds that took. Equal efforts in a row share it."""
    for _, group in itertools.groupby(all_settings, lambda settings: effort_for(settings, len(part.token_ids))):
        alike, start = list(group), time.perf_counter()
        smallest = min(alike, key=lambda each: (each.ratio, each.bits))
        probed = probe_part(model, part, smallest, progress=progress, predictor=predictor)
        seconds = time.perf_counter() - start
        yield from ((settings, probed, seconds) for settings in alike)


def _check_memory(model: PreTrainedModel, architecture: Architecture, num_tokens: int) -> None:
    """The check uses a lower bound of the memory, so that it refuses nothing that would have fitted."""
    cache, references = working_bytes(architecture, num_tokens, model.dtype.itemsize)
    device, what = input_device(model), f"A document of {num_tokens:,} tokens"
    remedy = "Use --part-tokens 1024, choose a smaller model, or use --dtype bfloat16."
    if device.type == "cuda":
        devices = {parameter.device for parameter in model.parameters()}
        require_memory(device, cache // len(devices), what, remedy)
    require_memory(torch.device("cpu"), references + (0 if device.type == "cuda" else cache), what, remedy)


def _run_quoted(model: PreTrainedModel, context: Context, turns: list[list[int]], progress: Progress) -> None:
    """These probes come with their answers, so each batch takes a single pass."""
    total, done = sum(map(len, turns)), 0
    for batch in _of_like_length(turns):
        progress("Probing the passages", done, total)
        model.base_model(**inputs_for(model, _recorded_as(context, weight=1), batch), use_cache=True)
        done += sum(map(len, batch))
        progress("Probing the passages", done, total)


def _of_like_length(turns: list[list[int]]) -> list[list[list[int]]]:
    """Turns in ascending order of length -> batches with little padding."""
    batches: list[list[list[int]]] = []
    for turn in turns:
        if not batches or len(batches[-1]) * len(turn) >= BATCH_TOKENS or len(turn) > 2 * len(batches[-1][0]):
            batches.append([])
        batches[-1].append(turn)
    return batches


def _run_questions(
    model: PreTrainedModel,
    context: Context,
    probes: Probes,
    effort: Effort,
    stop: set[int],
    generator: torch.Generator,
    progress: Progress,
) -> tuple[list[Lesson], list[Exchange]]:
    """Let the model answer the probes that are questions. Returns what to distil from, and the checks' answers."""
    sampling = {"max_new_tokens": SAMPLED_TOKENS, "temperature": TEMPERATURE, "generator": generator}
    kinds: list[tuple[list[list[int]], float, dict[str, Any]]]
    kinds = [(probes.sampled, 1.0, sampling), (probes.expected, EXPECTED_WEIGHT, {"max_new_tokens": ANSWER_TOKENS})]
    batches = [
        (turns[start : start + BATCH_ANSWERED], _recorded_as(context, weight=weight), options)
        for turns, weight, options in kinds
        for start in range(0, len(turns), BATCH_ANSWERED)
    ]
    lessons: list[Lesson] = []
    for done, (turns, recorded, options) in enumerate(batches):
        progress("Answering probes", done, len(batches))
        if effort.distil_steps:
            lessons += map(Lesson.of, write_answers(model, recorded, turns, stop, **options))
        else:  # Only the recorded queries are wanted, and the answers' log-probabilities would take much memory.
            decode(model, recorded, turns, Sampling(stop, **options))
        progress("Answering probes", done + 1, len(batches))
    checking = _recorded_as(context, is_check=True)
    return lessons, write_answers(model, checking, probes.checks, stop) if probes.checks else []


def _answer_held_back(
    model: PreTrainedModel,
    full: FullCache,
    part: PartTokens,
    questions: list[str],
    start: int,
    stop: set[int],
    progress: Progress,
) -> list[Exchange]:
    """The part starts at this token of the full cache. Fidelity is about the answer, so a thought is skipped."""
    end, opening = full.before.num_tokens + start + len(part.token_ids), "Answer:" if part.prompt.thinks else ""
    asked, steps = [as_asked(question, part, end, opening) for question in questions], itertools.count()

    def report() -> None:
        progress("Answering held-back probes", next(steps), HELD_BACK_TOKENS + 1)

    report()
    exchanges = answer_asked(model, full.context(), asked, stop, max_new_tokens=HELD_BACK_TOKENS, on_step=report)
    progress("Answering held-back probes", HELD_BACK_TOKENS + 1, HELD_BACK_TOKENS + 1)
    return exchanges


def _recorded_as(context: Context, *, weight: float = 0.0, is_check: bool = False) -> Context:
    """The context for probes that have this weight in the fit, or that check it. Other probes are not recorded."""
    assert context.recording is not None
    return replace(context, recording=Recording(context.recording.recorders, weight, is_check))


class LayerRecorder:
    """Attends to the tokens that will be compacted, and keeps each one's energy and a sample of the queries."""

    def __init__(self, keys: Tensor, values: Tensor, capacity: int, generator: torch.Generator) -> None:
        """keys and values [H, T, D]."""
        self.keys, self.values = keys, values
        self.fitted = Reservoir(capacity, generator)
        self.checks = Reservoir(CHECK_QUERIES, torch.Generator().manual_seed(generator.initial_seed()))
        self.energy = torch.zeros(keys.shape[:2], device=keys.device)
        self._total_weight = torch.zeros((), device=keys.device)
        self.softcap: float | None = None
        self._module: torch.nn.Module | None = None
        # Queries that wait for a flush: q, then output and lse over the document and over the rest, each [H, Q, ...].
        self._to_fit: list[list[Tensor]] = []
        self._to_check: list[list[Tensor]] = []
        self._weights: list[Tensor] = []

    def attend(self, queries: Queries, rest: Partial) -> Partial:
        """The engine calls this, with the queries' attention over all but the recorded tokens."""
        self.softcap, self._module = queries.softcap, queries.module
        document = attend_in_tiles(queries.q, self.keys, self.values, queries.softcap)
        for waiting, index in ((self._to_fit, queries.fitted), (self._to_check, queries.checking)):
            if len(index):
                waiting.append([tensor.index_select(1, index) for tensor in (queries.q, *document, *rest)])
        self._weights.append(queries.weights[queries.fitted])
        if sum(map(len, self._weights)) >= _FLUSH_QUERIES:
            self._flush()
        return merge(rest, document)

    def predict(self, predictor: Predictor, tokens: Tokens, count: int, generator: torch.Generator) -> None:
        """Add so many made-up queries, and correct the energy by what is usual for the model."""
        predictor = Predictor(*(each.to(self.keys.device) for each in predictor))
        predicted = predictor.log_energy(tokens)
        q, document, rest = predictor.queries(tokens, predictor.typical_energy(predicted), count, generator)
        self._flush()
        trust = _LEAST_TRUST + (_MOST_TRUST - _LEAST_TRUST) * self._total_weight / (self._total_weight + 2 * count)
        self._add_energy(q, document, rest, _SCORED_EVERY * (torch.arange(count, device=q.device) % _SCORED_EVERY == 0))
        self.fitted.add(q, document, rest)
        self.energy = predictor.typical_energy(predicted.lerp(with_prior(self.energy, PRIOR).log(), trust))

    def finish(self, num_query_heads: int, prior: float) -> tuple[Tensor, Tensor]:
        """The score of each token in each head [H, T], and how much a unit of each head's output counts [H]."""
        self._flush()
        norms = output_norms(self.values, self._output_projection(num_query_heads * self.keys.shape[-1]))
        scales = norms.mean(dim=1) / self.values.float().norm(dim=2).mean(dim=1).clamp(min=1e-20)
        return (with_prior(self.energy, prior).sqrt() * norms).cpu(), scales.cpu()

    def _flush(self) -> None:
        """Add the waiting queries to the energy and the samples."""
        if self._to_fit:
            (q, document, rest), weights = _joined(self._to_fit), torch.cat(self._weights)
            self._add_energy(q, document, rest, weights)
            self.fitted.add(q, document, rest, weights)
            self._total_weight += weights.sum()
        if self._to_check:
            self.checks.add(*_joined(self._to_check))
        self._to_fit, self._to_check, self._weights = [], [], []

    def _add_energy(self, q: Tensor, document: Partial, rest: Partial, weights: Tensor) -> None:
        lse = torch.logaddexp(document.lse, rest.lse)
        self.energy += token_energy(q, self.keys, lse, (document.lse - lse).exp(), weights, self.softcap)

    def _output_projection(self, size: int) -> Tensor | None:
        """The matrix of an adapted, quantised or offloaded layer is found by running it."""
        for name in ("o_proj", "c_proj", "dense", "out_proj"):
            if (projection := getattr(self._module, name, None)) is not None:
                is_plain = type(projection) is torch.nn.Linear and not is_quantised_linear(projection)
                if is_plain and projection.weight.device == self.keys.device:
                    return projection.weight.T
                outputs = projection(torch.eye(size + 1, size, dtype=self.keys.dtype, device=self.keys.device))
                return (outputs[:-1] - outputs[-1]).to(self.keys.device)  # The last row, from zeros, is its bias.
        return None


def _joined(waiting: list[list[Tensor]]) -> tuple[Tensor, Partial, Partial]:
    q, *attention = (torch.cat(tensors, dim=1) for tensors in zip(*waiting, strict=True))
    return q, Partial(*attention[:2]), Partial(*attention[2:])
