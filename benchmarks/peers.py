"""Other ways to shrink a cache. Each keeps the prefix exact, and gets as many slots for the document as a pack does.

A peer's `prepare` does the work that no ratio changes, and returns a function from a budget for each head to a context.
"""

import dataclasses
import json
import math
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from kvpack.attention.arrays import Partial
from kvpack.attention.slots import Slots, concatenate, stack_heads
from kvpack.compact.parts import PartTokens
from kvpack.engines.context import Context
from kvpack.engines.transformers.hooks import inputs_for
from kvpack.engines.transformers.prefill import FullCache, prefill
from kvpack.engines.transformers.step import Queries, Recording
from kvpack.matching.score import keep_best

# Each peer has the best of these settings, tried on article 3 of xquad-en. The paper: a ridge of 0, 0.001 or 0.03.
# KVzip: chunks of 256 or the default, with or without KVzip+'s normalisation. Expected Attention: an epsilon of 0 or
# 0.01, and 64 future positions or the default. H2O: a recent share of 0, 0.5 or 0.9.
H2O_RECENT_SHARE = 0.5
PAPER_WEIGHT_RANGE = (math.exp(-3), math.exp(3))
PRESS_SETTINGS: dict[str, dict[str, Any]] = {
    "kvzip": {"chunk_size": 256},
    "expected-attention": {"epsilon": 0.01},
}

Head = tuple[Tensor, Tensor, Tensor]  # Keys and values [S, D], and a bias [S].


@dataclass(frozen=True)
class Subject:
    model: Any
    document: PartTokens
    full: FullCache
    prefill_seconds: float

    def heads(self) -> Iterable[tuple[Tensor, Tensor]]:
        """The document's keys and values [T, D], layer by layer."""
        start = len(self.document.prefix_ids)
        for keys, values in zip(self.full.keys, self.full.values, strict=True):
            yield from zip(keys[:, start:].float(), values[:, start:].float(), strict=True)

    def context(self, heads: Iterable[Head]) -> Context:
        """The prefix, and then each head's slots."""
        pieces = [dataclasses.replace(Slots.exact(k[None], v[None]), bias=bias) for k, v, bias in heads]
        prefix = self.full.slots(0, len(self.document.prefix_ids)).to(pieces[0].keys.device)
        return self.full.before.then(concatenate(prefix, stack_heads(pieces)), self.full.num_tokens, self.full.state)

    def evict(self, kept: Tensor) -> Context:
        """kept is a mask [L, H, T]."""
        pairs = zip(self.heads(), kept.flatten(0, 1), strict=True)
        return self.context((k[mask], v[mask], k.new_zeros(int(mask.sum()))) for (k, v), mask in pairs)

    def queries(self, context: Context, token_ids: list[int]) -> list[Tensor]:
        """Each head's queries [G × N, D] when these tokens follow the context."""
        listeners = {layer: _Listener() for layer in range(len(self.full.keys))}
        inputs = inputs_for(self.model, dataclasses.replace(context, recording=Recording(listeners)), [token_ids])
        self.model.base_model(**inputs, use_cache=True)
        return [q for listener in listeners.values() for q in torch.cat(listener.tiles, dim=2).flatten(1, 2).float()]


class _Listener:
    def __init__(self) -> None:
        self.tiles: list[Tensor] = []  # Each is [H, G, tokens, D].

    def attend(self, queries: Queries, rest: Partial) -> Partial:
        self.tiles.append(queries.q.unflatten(1, (queries.module.num_key_value_groups, -1)))
        return rest


def prepare_h2o(subject: Subject) -> Callable[[int], Context]:
    """Zhang et al., 2023: each head keeps the latest tokens, and those that drew the most attention in the prefill."""
    document, full = subject.document, subject.full
    num_prefix, num_tokens = len(document.prefix_ids), len(document.token_ids)
    queries = subject.queries(prefill(subject.model, document.prefix_ids).context(), document.token_ids)
    future = torch.full((num_tokens, full.num_tokens), -math.inf, device=queries[0].device).triu(num_prefix + 1)
    sums = [
        (q.unflatten(0, (-1, num_tokens)) @ k.T + future).softmax(dim=-1).sum(dim=(0, 1))[num_prefix:]
        for q, k in zip(queries, (head.float() for layer in full.keys for head in layer), strict=True)
    ]

    def shrink(budget: int) -> Context:
        scores = torch.stack(sums).unflatten(0, (len(full.keys), -1))
        scores[..., num_tokens - int(H2O_RECENT_SHARE * budget) :] = math.inf
        return subject.evict(torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(budget).indices, True))

    return shrink


def prepare_paper(subject: Subject) -> Callable[[list[int]], Context]:
    """Zweiger et al., 2026: highest-attention keys, with queries from repeating the document. Budgets by head."""
    document = subject.document
    turn = document.prompt.question("Repeat the previous context verbatim.") + document.token_ids
    queries = subject.queries(subject.full.context(), turn)
    heads = []
    for q, (k, v) in zip(queries, subject.heads(), strict=True):
        logits = q @ k.T
        peak = logits.amax(dim=1, keepdim=True)
        # Without the clamp, denormal numbers would slow it unfairly.
        weights = logits.sub_(peak).clamp_(min=-30).exp_()
        mass = weights.sum(dim=1, keepdim=True)
        output = weights.div_(mass) @ v
        heads.append((q, k, v, weights.square_().sum(dim=0).argsort(descending=True), peak, mass, output))
    return lambda budgets: subject.context(_match(*head, budget) for head, budget in zip(heads, budgets, strict=True))


def _match(
    q: Tensor, k: Tensor, v: Tensor, order: Tensor, peak: Tensor, mass: Tensor, output: Tensor, budget: int
) -> Head:
    """Weights within bounds that match the attention mass, and then values that match the output."""
    k, v = k[order[:budget]], v[order[:budget]]
    if budget in (0, len(order)):
        return k, v, k.new_zeros(budget)
    columns = (q @ k.T - peak).clamp(min=-30).exp()
    weights = _least_squares(columns, mass, torch.ones_like(k[:, :1])).clamp(*PAPER_WEIGHT_RANGE)
    direction = torch.ones_like(weights)
    for _ in range(3):  # Power iteration, for the step of projected gradient descent.
        direction = columns.T @ (columns @ (direction / direction.norm()))
    for _ in range(2):
        weights = (weights - columns.T @ (columns @ weights - mass) / direction.norm()).clamp(*PAPER_WEIGHT_RANGE)
    columns *= weights.T
    return k, _least_squares(columns / columns.sum(dim=1, keepdim=True), output, v), weights[:, 0].log()


def _least_squares(left: Tensor, right: Tensor, start: Tensor) -> Tensor:
    gram = left.T @ left
    gram.diagonal().add_(1e-6 * gram.diagonal().mean())  # Only so that it can be solved: more damping did worse.
    return start + torch.linalg.solve(gram, left.T @ (right - left @ start))


def share_out(shares: Tensor, budget: int, num_tokens: int) -> list[int]:
    """Whole budgets in proportion to shares [L × H], with a mean of `budget` and none above num_tokens."""
    quotients = shares[:, None] / (torch.arange(num_tokens) + 0.5)  # Sainte-Laguë's method.
    seats = quotients.flatten().topk(budget * len(shares)).indices // num_tokens
    return seats.bincount(minlength=len(shares)).tolist()


def prepare_press(subject: Subject, press: str, python: Path) -> tuple[Callable[[int], Context], float]:
    """kvpress's own scores, and the seconds that they took, prefill included. python is its environment's."""
    model, document = subject.model, subject.document
    with tempfile.TemporaryDirectory() as folder:
        job = {
            "model": model.name_or_path,
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": str(model.device),
            "press": press,
            "settings": PRESS_SETTINGS[press],
            "token_ids": document.prefix_ids + document.token_ids,
            "output": str(Path(folder, "scores.safetensors")),
        }
        script = Path(__file__).with_name("kvpress_scores.py")
        done = subprocess.run([python, script], input=json.dumps(job), text=True, capture_output=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        result = load_file(job["output"])
        scores = result["scores"][..., len(document.prefix_ids) :].clone()

    def shrink(budget: int) -> Context:
        if press == "kvzip":  # One threshold for all heads.
            best = scores.flatten().topk(budget * scores[..., 0].numel()).indices
            return subject.evict(torch.zeros(scores.numel(), dtype=torch.bool).scatter(0, best, True).view_as(scores))
        # kvpress's AdaKVPress: a threshold for each layer, and a fifth of an equal share for each head.
        return subject.evict(torch.cat([keep_best(layer[None], budget * len(layer)) for layer in scores]))

    return shrink, result["seconds"].item()
