"""Run a guest's layers behind contexts. The cache of the live tokens is kvpack's, so the guest holds no state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvpack.engines.architecture import Architecture
from kvpack.engines.guests.attention import attend_causally
from kvpack.engines.guests.context import Context
from kvpack.engines.guests.layers import MAX_ROWS, MAX_TOKENS, Array, Layers, Row
from kvpack.engines.turns import Sampling, Turn
from kvpack.errors import ModelError, PackError
from kvpack.format.slots import Floats, SlotArrays


@dataclass(frozen=True)
class Live:
    """For each layer, the keys and values [H, N, D] of the tokens that have been read behind a context."""

    keys: list[Array]
    values: list[Array]

    @property
    def num_tokens(self) -> int:
        return self.keys[0].shape[1]

    def slots(self) -> SlotArrays:
        keys, values = (np.concatenate([np.asarray(each) for each in own]) for own in (self.keys, self.values))
        num_heads, count, size = keys.shape
        origins, offsets = np.tile(np.arange(count), num_heads), count * np.arange(num_heads + 1)
        return SlotArrays(
            keys.reshape(-1, size), values.reshape(-1, size), np.zeros(len(origins), np.float32), origins, offsets
        )


@dataclass(frozen=True)
class Reading:
    """Tokens that follow a context and the live tokens behind it."""

    context: Context
    live: Live
    token_ids: Sequence[int]
    wants_logits: bool = False


class Decoder:
    def __init__(self, layers: Layers, architecture: Architecture, vocabulary_size: int) -> None:
        self.layers, self.architecture, self._vocabulary_size = layers, architecture, vocabulary_size
        empty = layers.xp.asarray(np.zeros((architecture.num_heads, 0, architecture.head_size), np.float32))
        self.nothing_read = Live([empty] * architecture.num_layers, [empty] * architecture.num_layers)

    def read(self, context: Context, token_ids: Sequence[int]) -> Live:
        live = self.nothing_read
        for start in range(0, len(token_ids), MAX_TOKENS):
            ((live, _),) = self.run([Reading(context, live, token_ids[start : start + MAX_TOKENS])])
        return live

    def run(self, readings: Sequence[Reading]) -> list[tuple[Live, Floats | None]]:
        """One forward pass. Each reading's longer cache, and its last token's logits if it wants them."""
        xp, longer = self.layers.xp, [Live([], []) for _ in readings]
        if any(max(each.token_ids) >= self._vocabulary_size for each in readings):
            raise PackError("This pack holds a token that its model does not have. Rebuild it from its document.")

        def attend(layer: int, row: int, q: Array, k: Array, v: Array) -> Array:
            own, new = readings[row], longer[row]
            new.keys.append(xp.concatenate([own.live.keys[layer], k], axis=1))
            new.values.append(xp.concatenate([own.live.values[layer], v], axis=1))
            by_head = q.reshape(len(k), -1, q.shape[2])
            live = attend_causally(xp, by_head, new.keys[layer], new.values[layer], k.shape[1])
            return own.context.attend(layer, by_head, live).reshape(q.shape)

        rows = [
            Row(each.token_ids, each.context.num_tokens + each.live.num_tokens, each.wants_logits) for each in readings
        ]
        logits = self.layers.run(rows, attend)
        if any(len(each.keys) != self.architecture.num_layers for each in longer):
            raise ModelError("Not every layer of this model read the pack, so its answer cannot be trusted.")
        self.layers.settle([states for each in longer for states in (*each.keys, *each.values)])
        return list(zip(longer, logits, strict=True))


class GuestBatch:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._turns: dict[Turn, Live] = {}

    def add(self, turn: Turn) -> None:
        self._turns[turn] = turn.read or self._decoder.nothing_read

    def step(self) -> list[tuple[Turn, Floats]]:
        """Turns that are writing go first. The rest of the pass reads on in the others."""
        self.drop_done()
        readings, room = {}, MAX_TOKENS
        for turn in sorted(self._turns, key=lambda turn: not turn.answer)[:MAX_ROWS]:
            live = self._turns[turn]
            unread = turn.answer[-1:] or turn.token_ids[live.num_tokens :]
            if room:
                context = turn.context if turn.is_focused else turn.context.unfocused()
                readings[turn] = Reading(context, live, unread[:room], len(unread) <= room)
                room -= len(readings[turn].token_ids)
        advanced = []
        for turn, (live, logits) in zip(
            readings, self._decoder.run([*readings.values()]) if readings else (), strict=True
        ):
            self._turns[turn] = live
            if logits is None:
                continue
            if np.isfinite(logits).all():
                turn.write(choose_token(logits, turn.sampling, turn.answer))
            else:
                turn.is_done, turn.failure = (
                    True,
                    ModelError("The model overflowed. Rebuild the pack, or use other weights."),
                )
            advanced.append((turn, logits))
        self.drop_done()
        return advanced

    def drop_done(self) -> None:
        for turn in [turn for turn in self._turns if turn.is_done]:
            live = self._turns.pop(turn)
            if turn.on_leave and turn.answer and turn.failure is None:
                turn.on_leave(live)


def choose_token(logits: Floats, sampling: Sampling, answer: list[int]) -> int:
    """As OpenAI's do, the penalties count only the answer."""
    logits = logits.copy()
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in Counter(answer).items():
            logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
    for token, gain in (sampling.lean(answer) if sampling.lean else {}).items():
        logits[token] += gain
    if sampling.grammar is not None:
        logits[~sampling.grammar.allowed(len(logits))] = -np.inf
    if not sampling.temperature:
        return int(logits.argmax())
    weights = np.exp((logits.astype(np.float64) - logits.max()) / max(sampling.temperature, 1e-6))
    if sampling.top_p < 1:
        order = np.argsort(-weights)
        weights[order[1:][weights[order].cumsum()[:-1] >= sampling.top_p * weights.sum()]] = 0
    return int((sampling.generator or np.random.default_rng()).choice(len(weights), p=weights / weights.sum()))
