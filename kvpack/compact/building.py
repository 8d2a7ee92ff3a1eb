"""The pipeline of a build: split a document into parts, probe and fit each, and assemble the pack's contents."""

import math
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from transformers import PreTrainedConfig, PreTrainedModel

from kvpack.compact.costs import ratio_for_size, size_by_ratio
from kvpack.compact.fitting import fit_slots, round_slots
from kvpack.compact.native import native_engine
from kvpack.compact.parts import FittedPart, PartTokens, assemble, stored_parts
from kvpack.compact.predictors import find_predictor
from kvpack.compact.probing import ProbedPart, probe_part
from kvpack.compact.settings import (
    DEFAULT_PART_TOKENS,
    FEWEST_PART_TOKENS,
    BuildOptions,
    expected_questions,
    make_settings,
    room_for,
)
from kvpack.documents.splitting import DocumentSplitter, PartText, Span
from kvpack.engines.models import Architecture
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.devices import evaluating
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.placement import place
from kvpack.errors import DocumentError, ModelError, OptionError, PackError
from kvpack.format.contents import Contents, Spool
from kvpack.format.document import Document, source_of
from kvpack.format.header import MAX_PARTS, UNMEASURED, ModelIdentity, Settings, SourceInfo, stores_prefix
from kvpack.format.tensors import PartTensors, PrefixTensors, stored_floats, stored_integers, token_lengths
from kvpack.matching.score import ratio_of, slots_per_head
from kvpack.progress import PARTS_STAGE, Progress, silent

PARTS_PER_QUESTION = 3  # An expected question is put to the parts that match it best.
_CHUNK_CHARACTERS = 200_000
_SEARCH_PRECISION = 1.1  # The search for a fidelity ends when it knows the number of slots to within this factor.


def build_contents(
    model: Any, tokenizer: Any, document: Document, options: BuildOptions, progress: Progress
) -> Contents:
    """A build in memory. kvpack.sync takes the same steps, but splits the document before it loads the weights."""
    settings, model, keep_text = make_settings(**options), unwrap(model), options.get("keep_text")
    parts = split_into_parts(model.config, tokenizer, document, settings)
    source = source_of(document, keep_text=keep_text is None or bool(keep_text))
    questions = expected_questions(options.get("questions"))
    return fit_document(model, document, parts, source, settings, questions, progress=progress)[0]


# From a document to its parts


def split_into_parts(
    config: PreTrainedConfig, tokenizer: Any, document: Document, settings: Settings, earlier: Sequence[PartText] = ()
) -> list[PartTokens]:
    """earlier has the parts from before an edit. Where the document still has one of them, it stays a part."""
    architecture, prompt = architecture_of(config), Prompt(tokenizer, settings.system, settings.template_args)
    text, prefix_ids = document.text, prompt.prefix_ids()
    ends = _rough_ends(prompt, text, 0)
    room = room_for(architecture, len(prefix_ids), len(ends))
    if len(ends) <= 1.05 * room:  # The document may fit in one part, so count its tokens exactly.
        token_ids, ends = prompt.document(text)
        room = room_for(architecture, len(prefix_ids), len(ends))
    if not ends:
        raise DocumentError("The model's tokenizer finds no token in this document. Check the model and the text.")
    if len(ends) <= min(room, settings.part_tokens or room):
        parts = [PartTokens(text, token_ids, token_lengths(ends, text), prompt, prefix_ids)]
    else:
        limit = part_limit(architecture, len(prefix_ids), settings.part_tokens)
        check_num_parts(len(ends) / limit)
        parts = _tokenized(DocumentSplitter(document, prompt, ends, limit).split_around(earlier), prompt, prefix_ids)
    highest = max(max(prefix_ids + part.token_ids, default=0) for part in parts)
    if highest >= config.get_text_config(decoder=True).vocab_size:
        raise ModelError("The tokenizer gives tokens that the model does not have. Use the model's own tokenizer.")
    parts[-1] = replace(parts[-1], num_recent=min(settings.keep_recent, len(parts[-1].token_ids)))
    _check_recent(parts[-1], settings.ratio)
    return parts


def split_after(
    last: Span,
    architecture: Architecture,
    prompt: Prompt,
    prefix_ids: list[int],
    document: Document,
    settings: Settings,
) -> list[PartTokens]:
    """Parts for the text after the span of a pack's last part. As many recent tokens stay as the ratio allows."""
    ends = _rough_ends(prompt, document.text, last[0])
    limit = part_limit(architecture, len(prefix_ids), settings.part_tokens)
    *others, final = _tokenized(DocumentSplitter(document, prompt, ends, limit).split(last), prompt, prefix_ids)
    budget = slots_per_head(settings.ratio, len(final.token_ids))
    return [*others, replace(final, num_recent=min(settings.keep_recent, budget))]


def _rough_ends(prompt: Prompt, text: str, start: int) -> Sequence[int]:
    """Where each token ends, give or take one in each chunk. Tokenizing at once would take 200 bytes a character."""
    ends = array("i")
    for at in range(start, len(text), _CHUNK_CHARACTERS):
        ends.extend(at + end for end in prompt.document(text[at : at + _CHUNK_CHARACTERS])[1])
    return ends


def _tokenized(pieces: Iterable[PartText], prompt: Prompt, prefix_ids: list[int]) -> list[PartTokens]:
    parts: list[PartTokens] = []
    shared: dict[int, int] = {}  # Equal ids share one int object, which takes the lists from 40 bytes a token to 8.
    for text, span in pieces:
        check_num_parts(len(parts) + 1)
        token_ids, ends = prompt.document(text)
        token_ids = [shared.setdefault(each, each) for each in token_ids]
        parts.append(PartTokens(text, token_ids, token_lengths(ends, text), prompt, prefix_ids, span))
    return parts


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
    # By default three parts fit in the window as text, since --exact reads that many.
    return chosen or max(FEWEST_PART_TOKENS, min(DEFAULT_PART_TOKENS, room // 3))


def _check_recent(part: PartTokens, ratio: float) -> None:
    num_tokens, which = len(part.token_ids), "" if part.span is None else " in the last part"
    if part.num_recent > (budget := slots_per_head(ratio, num_tokens)):
        raise OptionError(
            f"The last {part.num_recent:,} tokens do not fit in ratio {ratio:g}, which keeps {budget:,} of "
            f"{num_tokens:,}{which}. Keep fewer recent tokens, or use a ratio of at least "
            f"{math.ceil(1000 * part.num_recent / num_tokens) / 1000:g}."
        )


# From parts to a pack


def fit_document(
    model: PreTrainedModel,
    document: Document,
    parts: list[PartTokens],
    source: SourceInfo,
    settings: Settings,
    questions: Sequence[str] = (),
    *,
    earlier: Contents | None = None,
    checkpoint: Callable[[Callable[[], Contents]], None] = lambda unfinished: None,
    spool_folder: Path | None = None,
    progress: Progress = silent,
) -> tuple[Contents, int]:
    """The pack's contents, and how many of its parts were taken from `earlier`, a pack of the same model and settings.

    With several parts, checkpoint is called before the first and after each, with a function that makes the pack as
    far as it has come.
    """
    identity = identify(model, parts[0].prompt.tokenizer)
    spool = Spool(spool_folder) if len(parts) > 1 else None
    if settings.max_size is not None:
        size_at = size_by_ratio(parts, identity, settings, source, document.fields)
        settings = msgspec.structs.replace(settings, ratio=ratio_for_size(parts, size_at, settings.max_size))
    done = dict(reusable_parts(earlier, parts, settings, spool)) if earlier and spool else {}
    prefix, num_kept = earlier.prefix if earlier and done else None, len(done)

    unfinished = partial(unfinished_pack, identity, document, parts, source, settings, done)
    if len(parts) > 1:
        checkpoint(partial(unfinished, prefix))
    for index, prefix, fitted in build_parts(model, parts, settings, spool, progress, questions, source.has_text, done):
        done[index] = fitted
        if len(done) < len(parts):
            checkpoint(partial(unfinished, prefix))

    if settings.min_fidelity is not None:  # Each part has found its own ratio, and the header holds their mean.
        mean = sum(done[index].ratio * len(part.token_ids) for index, part in enumerate(parts))
        mean /= sum(len(part.token_ids) for part in parts)
        settings = msgspec.structs.replace(settings, ratio=float(f"{mean:.3g}") if len(parts) > 1 else done[0].ratio)
    assert prefix is not None
    return assemble(identity, settings, document, source, prefix, (done[index] for index in sorted(done))), num_kept


def build_parts(
    model: PreTrainedModel,
    parts: list[PartTokens],
    settings: Settings,
    spool: Spool | None,
    progress: Progress,
    questions: Sequence[str] = (),
    keep_text: bool = True,
    done: Container[int] = (),
) -> Iterator[tuple[int, PrefixTensors, FittedPart]]:
    """Build each part that is not done, and yield it with its index and the stored prefix.

    Several parts need a spool, in which they wait on disk. They are reported to progress as one stage.
    """
    if spool is None:
        yield 0, *_build_part(model, parts[0], settings, questions, keep_text, progress)
        return
    shares, left = _share_out(questions, parts), [index for index in range(len(parts)) if index not in done]
    progress(PARTS_STAGE, 0, len(left))
    for number, index in enumerate(left, 1):
        prefix, fitted = _build_part(model, parts[index], settings, shares[index], keep_text, silent)
        yield index, prefix, replace(fitted, read=spool.add(fitted.read()))
        progress(PARTS_STAGE, number, len(left))


def unfinished_pack(
    model: ModelIdentity,
    document: Document,
    parts: list[PartTokens],
    source: SourceInfo,
    settings: Settings,
    done: Mapping[int, FittedPart],
    prefix: PrefixTensors | None = None,
) -> Contents:
    """A pack in which the parts that are not done have only their text."""
    fitted = [
        done.get(index) or FittedPart.of(part, PartTensors(), UNMEASURED, settings.ratio)
        for index, part in enumerate(parts)
    ]
    prefix = prefix or PrefixTensors(stored_integers(parts[0].prefix_ids))
    return assemble(model, settings, document, source, prefix, fitted)


def reusable_parts(
    earlier: Contents, parts: list[PartTokens], settings: Settings, spool: Spool
) -> Iterator[tuple[int, FittedPart]]:
    """The earlier parts that a fit would only make again, each with its new index."""
    if earlier.prefix.token_ids.tolist() != parts[0].prefix_ids:  # Some templates write today's date.
        return
    stored = stored_parts(earlier)
    # A part is known by its text, and by whether it keeps recent tokens exact, which only the last does.
    whole = (old for old in stored if earlier.header.is_as_built(old.info))
    known = {(old.text, settings.keep_recent > 0 and old is stored[-1]): old for old in whole}
    for index, part in enumerate(parts):
        old = known.get((part.text, part.num_recent > 0))
        if old is not None and (settings.min_fidelity is not None or old.ratio == settings.ratio):
            with suppress(PackError):  # A part that is damaged is fitted again.
                info = msgspec.structs.replace(old.info, span=part.span)
                yield index, replace(old, info=info, read=spool.add(old.read()))


def _share_out(questions: Sequence[str], parts: list[PartTokens]) -> list[list[str]]:
    """The expected questions of each part."""
    shares: list[list[str]] = [[] for _ in parts]
    if questions:
        from kvpack.search.index import index_texts
        from kvpack.search.ranking import search

        index = index_texts([part.text for part in parts])
        for question in questions:
            for found in search(index, question, PARTS_PER_QUESTION):
                shares[int(found.key)].append(question)
    return shares


# One part


def _build_part(
    model: PreTrainedModel,
    part: PartTokens,
    settings: Settings,
    questions: Sequence[str],
    keep_text: bool,
    progress: Progress,
) -> tuple[PrefixTensors, FittedPart]:
    """Probe the part once, and fit it: at the settings' ratio, or at the smallest that reaches min_fidelity."""
    predictor = find_predictor(identify(model, part.prompt.tokenizer))
    part = part if keep_text else replace(part, token_lengths=[])  # Its questions will get no focus.
    probed = probe_part(model, part, settings, questions, progress, predictor=predictor)
    prefix = _stored_prefix(probed, settings)
    if settings.min_fidelity is None:
        return prefix, fit_part(probed, settings, keep_text, progress)

    def fit_at(ratio: float) -> FittedPart:
        def report(stage: str, done: int, total: int) -> None:
            progress(f"{stage} at {ratio:g}", done, total)

        return fit_part(probed, msgspec.structs.replace(settings, ratio=ratio), keep_text, report)

    return prefix, smallest_reaching(settings.min_fidelity, settings.ratio, part, fit_at)


def fit_part(probed: ProbedPart, settings: Settings, keep_text: bool = True, progress: Progress = silent) -> FittedPart:
    """Fit the slots, round them to the settings' bits, and measure their fidelity as they will be stored and asked."""
    part = probed.part
    with evaluating(probed.model):
        tensors = round_slots(probed, fit_slots(probed, settings, progress), settings, progress)
        progress("Measuring fidelity", 0, 1)
        if engine := native_engine(probed.model, probed.identity, part.prompt.tokenizer):
            unmeasured = FittedPart.of(part, tensors, UNMEASURED, settings.ratio, keep_text=False)
            context = engine.place(_alone(probed, settings, unmeasured), 0, tensors)
        else:
            prefix = probed.full.first(len(part.prefix_ids))
            context = place(probed.model, probed.identity, prefix, tensors, len(part.token_ids), settings.bits)
        estimate = probed.estimate(context, engine)
        progress("Measuring fidelity", 1, 1)
    return FittedPart.of(part, tensors, estimate, settings.ratio, keep_text=keep_text)


def assemble_one(probed: ProbedPart, settings: Settings) -> Contents:
    """A pack of this one part, for measuring."""
    return _alone(probed, settings, fit_part(probed, settings))


def _alone(probed: ProbedPart, settings: Settings, fitted: FittedPart) -> Contents:
    document, prefix = Document(probed.part.text), _stored_prefix(probed, settings)
    whole = replace(fitted, info=msgspec.structs.replace(fitted.info, span=None))
    return assemble(probed.identity, settings, document, source_of(document), prefix, [whole])


def _stored_prefix(probed: ProbedPart, settings: Settings) -> PrefixTensors:
    token_ids = stored_integers(probed.part.prefix_ids)
    if not stores_prefix(probed.identity, settings):
        return PrefixTensors(token_ids)
    states = probed.full.first(len(token_ids))
    return PrefixTensors(token_ids, *(stored_floats(each.numpy(), settings.bits) for each in states))


def smallest_reaching(
    fidelity: float, most: float, part: PartTokens, fit_at: Callable[[float], FittedPart]
) -> FittedPart:
    """The smallest fit that reaches the fidelity, up to the ratio `most`. This bisects on the log of the slots."""
    num_tokens = len(part.token_ids)
    too_few, enough = max(part.num_recent - 1, 0), slots_per_head(most, num_tokens)
    best = None
    while enough > max(too_few + 1, too_few * _SEARCH_PRECISION):
        # Until a fit has failed, step down by thirds: the smallest packs are almost never the answer.
        middle = max(too_few + 1, int(math.sqrt(too_few * enough) if too_few else enough / 3))
        if _fidelity(fitted := fit_at(ratio_of(middle, num_tokens))) >= fidelity:
            enough, best = middle, fitted
        else:
            too_few = middle
    best = best or fit_at(most)
    if (reached := _fidelity(best)) < fidelity:
        raise OptionError(
            f"No pack reaches a fidelity of {fidelity:g}. The best was {math.floor(reached * 1e4) / 1e4:g}, at ratio "
            f"{most:g}. Ask for that, or allow a larger size or more bits."
        )
    return best


def _fidelity(part: FittedPart) -> float:
    if part.info.estimate.fidelity is None:
        raise OptionError("This document makes almost no difference to the model, so it has no fidelity. Give a ratio.")
    return part.info.estimate.fidelity
