"""Read several parts at once. docs/method.md has the equations.

Each part was fitted to a question that stands right behind it. So no key moves: the queries are turned back, for each
part, to where that part expects them. Parts then take no positions from each other, and their order does not matter.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedModel

from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.query_rotation import rotations_for


def join(
    model: PreTrainedModel, parts: Sequence[Context], weights: Sequence[float], like: Context | None = None
) -> Context:
    """Each part has one run, and a weight above 0.

    Live tokens stand and turn as they would behind `like`, which by default is the longest part.
    """
    assert len(parts) == 1 or not parts[0].architecture.recurrent_layers, "Recurrent states cannot be joined."
    like = like or max(parts, key=lambda part: part.num_tokens)
    if len(parts) == 1 and (parts[0].num_tokens, parts[0].frequencies) == (like.num_tokens, like.frequencies):
        return parts[0]
    runs = tuple(
        replace(
            part.runs[0],
            log_weight=math.log(weight / sum(weights)) if len(parts) > 1 else None,
            shift=like.num_tokens - part.num_tokens,
            rotations=rotations_for(model, part),
        )
        for part, weight in zip(parts, weights, strict=True)
    )
    # No part may be seen from further away than the model allows.
    limit = like.num_tokens + min(context.room for context in (like, *parts))
    architecture = replace(like.architecture, max_positions=limit)
    return replace(
        like, architecture=architecture, runs=runs, rotations=rotations_for(model, like), state=parts[0].state
    )
