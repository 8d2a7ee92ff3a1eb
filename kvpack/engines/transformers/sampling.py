"""Choose the next token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kvpack.engines.turns import Sampling


def constrained(logits: Tensor, samplings: Sequence[Sampling], answers: Sequence[list[int]]) -> Tensor:
    """Logits [B, vocabulary] after each row's lean, penalties and grammar. Penalties count only the answer."""
    rows = [row for row, own in enumerate(samplings) if own.frequency_penalty or own.presence_penalty or own.grammar]
    leans = [
        (row, token, gain)
        for row, own in enumerate(samplings)
        for token, gain in (own.lean(answers[row]) if own.lean else {}).items()
    ]
    logits = logits.clone() if rows or leans else logits
    if leans:
        places, favoured, gains = map(list, zip(*leans, strict=True))
        logits[places, favoured] += logits.new_tensor(gains)
    for row in rows:
        own = samplings[row]
        tokens, counts = torch.tensor(answers[row], dtype=torch.long).unique(return_counts=True)
        logits[row, tokens] -= (own.presence_penalty + own.frequency_penalty * counts).to(logits.device)
        if own.grammar is not None:
            logits[row].masked_fill_(
                torch.from_numpy(~own.grammar.allowed(logits.shape[1])).to(logits.device), -math.inf
            )
    return logits


def choose_tokens(logits: Tensor, samplings: Sequence[Sampling]) -> list[int]:
    """Each row's next token, or -1 where its logits [B, vocabulary] are not finite. Only these leave the device."""
    peaks, tokens = logits.max(dim=-1)
    if rows := [row for row, sampling in enumerate(samplings) if sampling.temperature]:
        tokens[rows] = _draw(logits[rows] - peaks[rows, None], [samplings[row] for row in rows])
    return torch.where(peaks.isfinite(), tokens, -1).tolist()


def _draw(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    temperatures = logits.new_tensor([[max(each.temperature, 1e-6)] for each in samplings])
    weights = (logits / temperatures).softmax(dim=-1)
    if any(each.top_p < 1 for each in samplings):
        top_p = logits.new_tensor([[each.top_p if each.top_p < 1 else math.inf] for each in samplings])
        ranked, order = weights.sort(descending=True)
        ranked[:, 1:].masked_fill_(ranked.cumsum(dim=1)[:, :-1] >= top_p, 0)
        weights = weights.scatter(1, order, ranked)
    # The token whose weight over an exponential draw is largest has just the chance that its weight gives it. The
    # draws are made on the CPU, so that one generator serves every device.
    noise = torch.stack([torch.empty(logits.shape[1]).exponential_(generator=each.generator) for each in samplings])
    return (weights / noise.clamp(min=1e-30).to(weights.device)).argmax(dim=1)
