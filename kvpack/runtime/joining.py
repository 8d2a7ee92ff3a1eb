"""Read several parts at once. docs/method.md has the equations.

Each part was fitted to a question that stands right behind it. So no key moves: the queries are turned back, for each
part, to where that part expects them. Parts then take no positions from each other, and their order does not matter.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor
from transformers import PreTrainedModel

from kvpack.matching.attention import NEVER, Partial, blend, merge, stack
from kvpack.runtime.context import Context, Layer, Queries, SlotLayer
from kvpack.runtime.turning import Rotation, rotations_for

SHARPNESS = 4.0


@dataclass(frozen=True)
class _Member:
    layer: SlotLayer
    rotation: Rotation
    shift: int
    """How many tokens it ends before the live tokens start."""


@dataclass(frozen=True)
class JoinedLayer:
    members: list[_Member]
    rotation: Rotation
    """That of the live tokens."""
    log_weights: Tensor  # [parts, questions]

    def attend(self, queries: Queries, live: Partial) -> Partial:
        partials = stack([member.layer.partial(self._as_seen_by(member, queries)) for member in self.members])
        log_weights = self.log_weights.to(queries.q.device)[:, None, queries.rows]
        return merge(live, blend(partials, log_weights, SHARPNESS))

    def _as_seen_by(self, member: _Member, queries: Queries) -> Queries:
        if member.shift == 0 and member.rotation is self.rotation:
            return queries
        # Parts can differ in their frequencies too, where one was built in another dtype.
        positions = queries.positions.cpu()[:, None]
        angles = (positions - member.shift) * member.rotation.frequencies - positions * self.rotation.frequencies
        q = self.rotation.turn(queries.q, angles)
        return dataclasses.replace(queries, q=q, positions=queries.positions - member.shift)


def join(model: PreTrainedModel, contexts: Sequence[Context], weights: Tensor, like: Context | None = None) -> Context:
    """weights [parts, questions] say how much each part counts for each question of the batch.

    Live tokens stand and turn as they would behind `like`, which by default is the longest part.
    """
    like = like or max(contexts, key=lambda context: context.num_tokens)
    if len(contexts) == 1 and (contexts[0].num_tokens, contexts[0].frequencies) == (like.num_tokens, like.frequencies):
        return contexts[0]
    log_weights = (weights / weights.sum(dim=0)).log().clamp(min=NEVER)
    rotations = [rotations_for(model, context) for context in contexts]
    layers: list[Layer] = []
    for index, rotation in enumerate(rotations_for(model, like)):
        members = [
            _Member(cast(SlotLayer, context.layers[index]), own[index], like.num_tokens - context.num_tokens)
            for context, own in zip(contexts, rotations, strict=True)
        ]
        layers.append(JoinedLayer(members, rotation, log_weights))
    # No part may be seen from further away than the model allows.
    limit = like.num_tokens + min(context.room for context in (like, *contexts))
    architecture = dataclasses.replace(like.architecture, max_positions=limit)
    return dataclasses.replace(like, architecture=architecture, layers=layers, num_questions=weights.shape[1])
