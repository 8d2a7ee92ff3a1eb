"""Ordinary RAG, to compare with: the same search, and its best passages given to the model as text."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

import torch

from kvpack.asking import intent
from kvpack.asking.choosing import PartSource
from kvpack.asking.finding import Finder
from kvpack.engines.engine import Engine
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.inputs import padded
from kvpack.engines.transformers.prefill import first_pass_tokens

_BATCH_TOKENS = 8192


def prompt_of(engine: Engine, source: PartSource) -> Prompt:
    """The template with the system prompt of the first pack."""
    part = source.open(source.parts_of(source.documents()[0].key)[0])
    return engine.prompt(part.pack.header.settings)


def rag_prompt(prompt: Prompt, finder: Finder, question: str, num_passages: int) -> list[int]:
    """The passages stand where a pack's document does, with the best last. Two questions in one turn share them."""
    rankings = []
    for query in intent.questions_in(question):
        found = finder.find(query, num_passages)
        scored = sorted(chain(*(choice.passages for choice in found)), key=lambda pair: -pair[0])
        rankings.append([passage.text for _, passage in scored])
    passages = list(dict.fromkeys(filter(None, chain(*zip_longest(*rankings)))))[:num_passages]
    return prompt.prefix_ids() + prompt.document("\n\n".join(reversed(passages)))[0] + prompt.question(question)


@torch.no_grad()
def answer_prompts(engine: Engine, prompts: Sequence[list[int]], max_new_tokens: int) -> list[list[int]]:
    """Greedy answers from the model's own generate, attention and cache. Prompts of like length share a batch."""
    waiting, answers = sorted(range(len(prompts)), key=lambda row: -len(prompts[row])), {}
    stops = sorted(engine.stop_ids)
    greedy: dict[str, Any] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "eos_token_id": stops}
    while waiting:
        size = max(1, _BATCH_TOKENS // len(prompts[waiting[0]]))
        rows, waiting = waiting[:size], waiting[size:]
        inputs = padded(engine.model, [prompts[row] for row in rows])
        longest = len(prompts[rows[0]])
        chunk = first_pass_tokens(engine.model, longest)
        # generate cannot be trusted to carry a recurrent state from one pass over a prompt to the next.
        if chunk < longest and not engine.architecture.recurrent_layers:
            inputs["prefill_chunk_size"] = chunk
        with evaluating(engine.model):
            output = engine.model.generate(**inputs, **greedy, pad_token_id=stops[0], max_new_tokens=max_new_tokens)
        for row, token_ids in zip(rows, output[:, longest:].tolist(), strict=True):
            end = next((at + 1 for at, token in enumerate(token_ids) if token in stops), len(token_ids))
            answers[row] = token_ids[:end]
    return [answers[row] for row in range(len(prompts))]
