"""Guess how an answer goes on, from the text that it may be quoting. This is known as prompt lookup.

A pass over a few tokens takes little longer than a pass over one, since reading the weights takes most of the time.
"""

import numpy as np

from kvpack.engines.decoding import Turn

# How many tokens to guess after a match of so many tokens. A match in the sentences in focus counts as one token more.
_LENGTHS = (0, 2, 3, 5, 5)


class Drafter:
    def __init__(self, turn: Turn) -> None:
        self._turn, runs = turn, [run for run in turn.context.runs if run.token_ids is not None]
        texts = [*(run.token_ids for run in runs), turn.token_ids]
        self._token_ids = np.concatenate([np.append(np.asarray(text, np.int64), -1) for text in texts])
        self._gains, start = np.zeros(len(self._token_ids) + 1), 0
        for run, text in zip(runs, texts, strict=False):
            if run.gains is not None:
                self._gains[start : start + len(text)] = run.gains[-len(text) :]
            start += len(text) + 1

    def draft(self, most: int) -> list[int]:
        """What followed the answer's last tokens in the documents, the prompt or the answer itself."""
        answer = self._turn.answer
        token_ids = np.append(self._token_ids, answer)
        ends = np.flatnonzero(token_ids[:-1] == answer[-1])
        if most <= 0 or not len(ends):
            return []
        is_matching, lengths = np.ones(len(ends), bool), np.ones(len(ends))
        for back in range(1, min(len(answer), 2 * len(_LENGTHS))):
            is_matching &= token_ids[np.maximum(ends - back, 0)] == answer[-1 - back]
            lengths += is_matching
        gains = self._gains.take(ends + 1, mode="clip")
        scores = lengths + gains / max(self._gains.max(), 1)
        best = ends[scores.argmax()]
        count = min(most, _LENGTHS[min(int(scores.max()), len(_LENGTHS) - 1)])
        guesses = [*token_ids[best + 1 : best + 1 + count].tolist(), -1]
        return guesses[: guesses.index(-1)]
