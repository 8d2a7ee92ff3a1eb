"""A rough forecast of a build's time, from a few seconds of timing on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from kvpack.compact.effort import effort_for
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.engines.transformers.decoding import decode
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.prefill import prefill
from kvpack.engines.turns import Sampling
from kvpack.format.header import Settings

_TRIAL_TOKENS, _TRIAL_STEPS, _TRIAL_BATCH = 256, 3, 16
_QUESTION_TOKENS, _BEGUN_TOKENS = 22, 10
# These costs were fitted to timed builds on a CPU. Their unit is the model's pass over one token.
_RECORDING = 2.2  # Attention costs this many times more while it is recorded.
_REFINE_STEP, _FIT = 16, 400
_SEARCH_FITS = 6


@dataclass(frozen=True)
class Pace:
    token_seconds: float
    step_seconds: float
    """The time to decode one token for a batch."""
    crossover: float
    """The context at which attention costs as much as the weights."""

    @classmethod
    def measure(cls, model: PreTrainedModel) -> "Pace":
        architecture = architecture_of(model.config)
        count = min(_TRIAL_TOKENS, architecture.position_limit(0) - _TRIAL_STEPS - 1)
        with evaluating(model):
            context = prefill(model, [0] * count).context()  # This also warms the model up.
            reading = _seconds(lambda: prefill(model, [0] * count))
            turns = [[0]] * _TRIAL_BATCH
            decoding = _seconds(lambda: decode(model, context, turns, Sampling((), _TRIAL_STEPS)))
        per_token = 2 * architecture.num_layers * architecture.num_query_heads * architecture.head_size
        return cls(reading / count, decoding / _TRIAL_STEPS, model.num_parameters(exclude_embeddings=True) / per_token)

    def build_seconds(self, num_tokens: int, settings: Settings) -> float:
        effort, attention = effort_for(settings, num_tokens), num_tokens / self.crossover
        turn = _QUESTION_TOKENS + effort.answer_tokens + _BEGUN_TOKENS * effort.begins_answers
        quoted = effort.quoted_share * num_tokens * (1 + _QUESTION_TOKENS / (1.5 * effort.passage_tokens))
        probed = quoted + turn * (effort.num_answered + effort.num_sampled + effort.num_checks + effort.num_held_back)
        fit = _FIT + _REFINE_STEP * effort.refine_steps * effort.batch_share
        fit += turn * (effort.num_held_back + 10 * effort.distil_steps)
        tokens = num_tokens * (1 + attention / 2) + probed * (1 + _RECORDING * attention)
        tokens += fit * (1 if settings.min_fidelity is None else _SEARCH_FITS)
        return tokens * self.token_seconds + effort.answer_tokens * (2 if effort.num_sampled else 1) * self.step_seconds


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start
