"""Learn a model's predictor, once: probe some text with the best effort, and keep what all documents have in common."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from kvpack.compact.building import fit_part, split_into_parts
from kvpack.compact.parts import PartTokens
from kvpack.compact.predictors import predictor_folder, save_predictor
from kvpack.compact.probing import ProbedPart, probe_part, tokens_by_layer
from kvpack.compact.settings import EFFORTS, as_document, effort_for, make_settings, room_for
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.devices import evaluating
from kvpack.errors import DocumentError, ModelError
from kvpack.format.document import Document
from kvpack.matching.predictor import Learner, Predictor
from kvpack.progress import Progress, silent

# The documents are run together and cut to these lengths, so that the predictor sees short and long ones whatever the
# user has. The first is kept out of the learning, to try the predictor on.
TEXT_TOKENS = (1536, 1024, 2560, 512, 1536, 768, 1024, 768)
FEWEST_TOKENS = sum(TEXT_TOKENS[:3])
_MOST_CHARACTERS = 12_000  # A long document gives only its start, as long as there are others.
_CHARACTERS_PER_TOKEN = 8  # More than any ordinary text has.
_EFFORT = replace(EFFORTS["best"], num_sampled=48, num_checks=0, num_held_back=1, distil_steps=0)
_TRIAL_PROBES = 24
_TRIAL_NOISE = 0.005


@dataclass(frozen=True)
class Calibration:
    path: Path
    """The predictor's file. Builds do without it once it is deleted."""
    tokens: int
    """How many it learnt from."""
    fidelity_before: float | None
    fidelity: float | None
    """The estimates of a fast build at ratio 0.1, without and with the predictor, on text that it never saw."""
    seconds: float


def calibrate(
    model: Any, tokenizer: Any, texts: Iterable[str | Document], *, progress: Progress = silent
) -> Calibration:
    """Learn and store the predictor that this model's later builds use. Only as many texts are read as it needs."""
    model = unwrap(model)
    return calibrate_on(model, calibration_parts(model.config, tokenizer, texts), progress)


def calibrate_on(model: PreTrainedModel, texts: Sequence[PartTokens], progress: Progress) -> Calibration:
    started, (trial, *parts) = time.perf_counter(), texts
    predictor_folder()  # This fails now if it has to, and not after the work.
    generator = torch.Generator().manual_seed(0)
    learners = [Learner(generator) for _ in architecture_of(model.config).full_layers]
    for number, part in enumerate(parts):
        progress("Learning from the text", number, len(parts))
        _learn(learners, probe_part(model, part, make_settings(seed=number), effort=_EFFORT))
    layers = [learner.predictor() for learner in learners]
    progress("Learning from the text", len(parts), len(parts))

    progress("Trying the predictor", 0, 1)
    (probed, before), (_, after) = (_trial(model, trial, each) for each in (None, layers))
    progress("Trying the predictor", 1, 1)
    if before is not None and after is not None and not after >= before - _TRIAL_NOISE:
        raise ModelError(
            f"The predictor took a trial's fidelity from {before:.1%} to {after:.1%}, so it was not stored. Builds "
            "work without one. To try again, give more varied text."
        )
    path, num_tokens = save_predictor(probed.identity, layers), sum(len(part.token_ids) for part in parts)
    return Calibration(path, num_tokens, before, after, time.perf_counter() - started)


def calibration_parts(config: Any, tokenizer: Any, texts: Iterable[str | Document]) -> list[PartTokens]:
    prompt, wanted = Prompt(tokenizer), _CHARACTERS_PER_TOKEN * sum(TEXT_TOKENS)
    starts, rests = list[str](), list[str]()
    for text in (as_document(each).text.strip() for each in ([texts] if isinstance(texts, str | Document) else texts)):
        if text[:_MOST_CHARACTERS] not in starts:
            starts.append(text[:_MOST_CHARACTERS])
            rests.append(text[_MOST_CHARACTERS:wanted])
        if sum(map(len, starts)) >= wanted:
            break
    text = "\n\n".join(filter(None, starts + rests))[:wanted]
    ends, first, parts = [0, *prompt.document(text)[1]], 0, []
    if len(ends) <= FEWEST_TOKENS:
        raise DocumentError(
            f"Calibrating needs {FEWEST_TOKENS:,} tokens of text, and uses up to {sum(TEXT_TOKENS):,}; got "
            f"{len(ends) - 1:,}. Give more documents."
        )
    longest = int(0.9 * room_for(architecture_of(config), len(prompt.prefix_ids()), 0))
    for count in (min(each, longest) for each in TEXT_TOKENS):
        if first + count < len(ends):
            document, first = Document(text[ends[first] : ends[first + count]]), first + count
            parts += split_into_parts(config, tokenizer, document, make_settings())[:1]
    return parts


def _learn(learners: Sequence[Learner], probed: ProbedPart) -> None:
    assert probed.references is not None
    with evaluating(probed.model):
        layers = tokens_by_layer(probed.model, probed.identity, probed.full, probed.span, probed.softcap)
        rows = torch.arange(len(probed.references.q)).chunk(len(learners))
        for learner, tokens, own in zip(learners, layers, rows, strict=True):
            learner.add(tokens, probed.references.of_heads(own, tokens.keys.device))


def _trial(
    model: PreTrainedModel, part: PartTokens, predictor: Sequence[Predictor] | None
) -> tuple[ProbedPart, float | None]:
    settings = make_settings(ratio=0.1, effort="fast")
    effort = replace(effort_for(settings, len(part.token_ids), predictor is not None), num_held_back=_TRIAL_PROBES)
    probed = probe_part(model, part, settings, effort=effort, predictor=predictor)
    return probed, fit_part(probed, settings).info.estimate.fidelity
