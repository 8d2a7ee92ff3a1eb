"""What a build will cost in disk, memory and time. A dry run shows these, and max_size chooses its ratio by them."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from transformers import PreTrainedModel

from kvpack.compact.parts import PartTokens
from kvpack.compact.settings import BATCH_ANSWERED, HELD_BACK_TOKENS, SAMPLED_TOKENS, effort_for
from kvpack.engines.decoding import Sampling
from kvpack.engines.models import Architecture
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.engines.transformers.devices import evaluating
from kvpack.engines.transformers.engine import decode
from kvpack.engines.transformers.prefill import prefill
from kvpack.errors import OptionError
from kvpack.format.header import ModelIdentity, Settings, SourceInfo, stores_prefix
from kvpack.format.slots import coded_bytes
from kvpack.format.tensors import stored_integers
from kvpack.matching.score import ratio_of, slots_per_head

# More than the safetensors table and the header's counts, checksums and estimates can take.
_PACK_BYTES, _PART_BYTES = 700, 1500

_TRIAL_TOKENS, _TRIAL_STEPS, _TRIAL_BATCH = 256, 3, 16
_QUESTION_TOKENS, _ANSWER_TOKENS, _DICTATED = 26, 20, 8
# These costs were fitted to timed builds on a CPU. Their unit is the model's pass over one token.
_RECORDING = 2.2  # Attention costs this many times more while it is recorded.
_REFINE_STEP, _FIT, _PREDICTING = 12, 400, 0.3
_SEARCH_FITS = 6


def size_by_ratio(
    parts: Sequence[PartTokens], model: ModelIdentity, settings: Settings, source: SourceInfo, fields: Mapping[str, Any]
) -> Callable[[float], int]:
    """A close upper bound on the file's bytes at each ratio."""
    num_heads, num_prefix = len(model.windows) * model.heads, len(parts[0].prefix_ids)
    pooled, size = model.windows.count(None) * model.heads, model.head_size

    # The header is JSON inside a JSON string.
    header = msgspec.json.encode([model, msgspec.structs.replace(settings, max_size=None), [source, fields]]).decode()
    fixed = _PACK_BYTES + len(msgspec.json.encode(header)) + 4 * num_prefix
    if stores_prefix(model, settings):
        fixed += model.cache_bytes(num_prefix, 0) * (2 if settings.bits == 32 else 1)
    shrinking = []  # For each part, its tokens and the bytes of one more slot in every head.
    for part in parts:
        count = len(part.token_ids)
        slot = 2 * size * settings.bits // 8 + 4 + stored_integers([count - 1]).nbytes
        fixed += _PART_BYTES + 4 * (num_heads + 1) + model.state_bytes
        if settings.is_coded:
            fixed += coded_bytes(0, num_heads, size, settings.bits)
            slot = coded_bytes(1, 0, size, settings.bits) - coded_bytes(0, 0, size, settings.bits)
        elif settings.bits == 8:  # The scales of values and keys.
            slot += 2
            fixed += 4 * num_heads * size
        fixed += slot * (model.full_slots(count) - pooled * count)  # Sliding layers do not shrink with the ratio.
        if source.has_text:
            fixed += len(part.text.encode())
            fixed += stored_integers(part.token_ids).nbytes + stored_integers(part.token_lengths).nbytes
        shrinking.append((count, pooled * slot))
    return lambda ratio: fixed + sum(slots_per_head(ratio, count) * size for count, size in shrinking)


def ratio_for_size(parts: Sequence[PartTokens], size_at: Callable[[float], int], max_size: int) -> float:
    """The largest ratio whose file fits."""
    longest, last = max(len(part.token_ids) for part in parts), parts[-1]
    fewest = max(1, math.ceil(last.num_recent * longest / len(last.token_ids)))
    per_head = bisect_right(range(1, longest + 1), max_size, key=lambda count: size_at(ratio_of(count, longest)))
    if per_head < fewest:
        raise OptionError(
            f"No pack of this document fits in {max_size:,} bytes. The smallest takes "
            f"{size_at(ratio_of(fewest, longest)):,}, and keeps next to nothing"
            f"{' but the recent tokens' if last.num_recent else ''}. Allow more."
        )
    return ratio_of(per_head, longest)


def working_bytes(architecture: Architecture, num_tokens: int, itemsize: int) -> tuple[int, int]:
    """Lower bounds on the memory that a part's full cache and its reference queries take during its build."""
    numbers = architecture.num_heads * architecture.head_size * num_tokens
    return architecture.num_layers * numbers * 2 * itemsize, len(architecture.full_layers) * numbers * 3 * 2


@dataclass(frozen=True)
class Pace:
    """A model's speed on this machine, from a few seconds of timing. It gives a rough forecast of a build's time."""

    token_seconds: float
    step_seconds: float
    """The time to decode one token for a batch."""
    crossover: float
    """The length of context at which attention costs as much as the weights."""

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

    def build_seconds(self, num_tokens: int, settings: Settings, has_predictor: bool) -> float:
        effort, attention = effort_for(settings, num_tokens, has_predictor), num_tokens / self.crossover
        turn = _QUESTION_TOKENS + _ANSWER_TOKENS
        quoted = effort.quoted_share * num_tokens * (1 + _QUESTION_TOKENS / (1.5 * effort.passage_tokens))
        probed = quoted + turn * ((effort.num_sampled or _DICTATED) + effort.num_checks + effort.num_held_back)
        fit = _FIT + _REFINE_STEP * effort.refine_steps_at(settings.ratio)
        fit += turn * (effort.num_held_back + 10 * effort.distil_steps)
        tokens = num_tokens * (1 + attention / 2) + probed * (1 + _RECORDING * attention)
        tokens += effort.predicted_share * num_tokens * (_PREDICTING + attention / 2)
        tokens += fit * (1 if settings.min_fidelity is None else _SEARCH_FITS)
        num_steps = HELD_BACK_TOKENS + SAMPLED_TOKENS * (
            math.ceil(effort.num_sampled / BATCH_ANSWERED) + bool(effort.num_checks)
        )
        return tokens * self.token_seconds + num_steps * self.step_seconds


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start
