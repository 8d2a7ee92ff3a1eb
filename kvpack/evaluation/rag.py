"""What the packs are compared with: ordinary RAG, and the best sentence with no model. Both have the packs' search."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import torch

from kvpack.ask.choosing import Choice, PartSource
from kvpack.ask.finding import Finder
from kvpack.ask.focusing import has_list
from kvpack.ask.instruction import instructed
from kvpack.ask.messages import behind_document, checked
from kvpack.ask.options import Options
from kvpack.ask.routing import Router
from kvpack.ask.streams import answer_text
from kvpack.documents.questions import Question
from kvpack.engines.engine import Engine
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.inputs import padded
from kvpack.engines.transformers.prefill import first_pass_tokens
from kvpack.evaluation.exam import Reply
from kvpack.search.sentences import rank_sentences, split_sentences
from kvpack.search.words import words_of

_BATCH_TOKENS = 8192


def prompt_of(engine: Engine, source: PartSource) -> Prompt:
    """The template with the system prompt of the first pack."""
    part = source.open(source.parts_of(source.documents()[0].key)[0])
    return engine.prompt(part.pack.header.settings)


def find_passages(source: PartSource, options: Options, question: Question, count: int) -> list[str]:
    """The best passages, the best first. Two questions in one turn share them.

    The best of each part that the packs would read come first, or of the nearest parts if they would decline.
    """
    route = Router(source, options).route(checked(question.messages, question.question))
    wider = Router(source, replace(options, top_k=count, parts=None, all_parts=False))
    rankings = []
    for query in dict.fromkeys(chain(*(choice.queries for choice in route.choices))) or [question.question]:
        chosen = [choice for choice in route.choices if query in choice.queries and choice.passages]
        best = [each.passages[0].text for each in route.nearest if each.passages]
        best = [choice.passages[0][1].text for choice in chosen] or best
        # A router does not look for passages where there is only one part to read.
        more = _by_score([*chosen, *wider.route(checked(None, query)).choices])
        rankings.append(best + (more or _by_score(Finder(source, options).find(query, count))))
    in_turn = chain(*zip_longest(*map(dict.fromkeys, rankings)))
    return list(dict.fromkeys(filter(None, in_turn)))[:count]


def _by_score(choices: Iterable[Choice]) -> list[str]:
    scored = chain(*(choice.passages for choice in choices))
    return [passage.text for _, passage in sorted(scored, key=lambda pair: -pair[0])]


def best_sentence(passages: Sequence[str], question: str) -> str:
    """The sentence that matches the question best by its words, or else the first of the best passage."""
    text = "\n\n".join(passages)
    if ranked := rank_sentences(text, words_of(question)):
        return text[ranked[0].start : ranked[0].end].strip()
    return "".join(split_sentences(text)[:1]).strip()


def answer_from_texts(
    engine: Engine, prompt: Prompt, questions: Sequence[Question], texts: Sequence[str], max_new_tokens: int
) -> list[Reply]:
    """The stock model's replies. Each question's text stands where a pack's document does."""
    prompts = [
        prompt.prefix_ids()
        + prompt.document(text)[0]
        + prompt.turn(behind_document(checked(each.messages, instructed(each.question, has_list=has_list(text)))))
        for each, text in zip(questions, texts, strict=True)
    ]
    return [
        Reply(answer_text(engine, turn, token_ids), len(token_ids), token_ids[-1] in engine.stop_ids)
        for turn, token_ids in zip(prompts, answer_prompts(engine, prompts, max_new_tokens), strict=True)
    ]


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
