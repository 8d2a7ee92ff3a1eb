"""Give the exam to a session's packs, to ordinary RAG, and to the best sentence with no model. All share the search."""

import functools
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from statistics import median
from typing import Any

import msgspec

from kvpack.ask.answers import Answer
from kvpack.ask.focusing import has_list
from kvpack.ask.hits import Hit
from kvpack.ask.options import Options, behind_document, checked
from kvpack.ask.reasoning import answer_text
from kvpack.ask.routing import Documents, Router
from kvpack.ask.session import Session
from kvpack.checks import check_count
from kvpack.documents.questions import Question, check_gold
from kvpack.engines.decoding import Sampling, answers_of, turns_behind
from kvpack.engines.engine import Engine
from kvpack.engines.prompt import Prompt
from kvpack.engines.starting import TRANSFORMERS
from kvpack.evaluation.exam import Accuracy, Answerer, Reply, equal_groups, examine, summarise
from kvpack.progress import Progress, silent
from kvpack.search import models
from kvpack.search.wording import form_of, instructed
from kvpack.search.words import rank_sentences, split_sentences, words_of

RAG_PASSAGES = (1, 3, 5)
SENTENCE_PASSAGES = 3  # With no model, the sentence is chosen from this many passages.
TIMED_QUESTIONS = 9
_BATCH_TOKENS = 8192


def compare_with_rag(
    session: Session,
    questions: Sequence[Question],
    *,
    passages: Sequence[int] = RAG_PASSAGES,
    max_new_tokens: int | None = None,
    timed: bool = True,
    progress: Progress = silent,
    **options: Any,
) -> tuple[Accuracy, ...]:
    """First the packs, asked with these options, then ordinary RAG with each number of passages, and last no model.

    max_new_tokens replaces the exam's limits on an answer's length. Without timed, the first token is not timed.
    """
    earlier = options.pop("messages", None) or ()
    questions = [msgspec.structs.replace(each, messages=(*earlier, *each.messages)) for each in check_gold(questions)]
    for each in questions:
        checked(each.messages, each.question)
    for count in passages:
        check_count(count, "passages", "passages")
    if max_new_tokens is not None:
        check_count(max_new_tokens, "max_new_tokens", "tokens")
    engine, documents, reading = session.engine, session.documents, Options(**options)
    prompt, found = prompt_of(engine, documents), dict[int, list[str]]()

    def search(question: Question) -> list[str]:
        if id(question) not in found:
            found[id(question)] = find_passages(documents, reading, question, max([*passages, SENTENCE_PASSAGES]))
        return found[id(question)]

    def from_packs(asked: Sequence[Question], longest: int) -> list[Reply]:
        replies: dict[int, Reply] = {}
        for rows in equal_groups(repr(each.messages) for each in asked):
            texts, messages = [asked[row].question for row in rows], asked[rows[0]].messages
            answers = session.ask_many(texts, messages=messages, max_new_tokens=longest, **options)
            replies.update(zip(rows, map(_reply, answers), strict=True))
        return [replies[row] for row in range(len(asked))]

    def from_passages(count: int, asked: Sequence[Question], longest: int) -> list[Reply]:
        texts = ["\n\n".join(reversed(search(each)[:count])) for each in asked]  # The best is next to the question.
        return answer_from_texts(engine, prompt, asked, texts, longest)

    def from_sentences(asked: Sequence[Question], longest: int) -> list[Reply]:
        texts = [best_sentence(search(each)[:SENTENCE_PASSAGES], each.question) for each in asked]
        return [Reply(text, length := len(prompt.text(text)), length <= longest, not text) for text in texts]

    def first_token_seconds(answer: Answerer) -> float:
        seconds = []
        for question in questions[:: max(1, len(questions) // TIMED_QUESTIONS)][:TIMED_QUESTIONS]:
            models.forget_queries()
            found.clear()
            start = time.perf_counter()
            answer([question], 1)
            seconds.append(time.perf_counter() - start)
        return median(seconds)

    ways: dict[int | None, Answerer] = {None: from_packs}
    ways |= {count: functools.partial(from_passages, count) for count in passages}
    ways[0] = from_sentences
    marks = {
        count: examine(_label(count), way, questions, max_new_tokens, progress, asks_open=count is None)
        for count, way in ways.items()
    }
    return tuple(
        summarise(_label(count), count, marks[count], first_token_seconds(way) if timed else None)
        for count, way in ways.items()
    )


def _label(passages: int | None) -> str:
    return {None: "The packs", 0: "No model", 1: "RAG, 1 passage"}.get(passages, f"RAG, {passages} passages")


def _reply(answer: Answer) -> Reply:
    is_declined = answer.finish_reason == "no_match"
    return Reply(
        "" if is_declined else answer.text,
        len(answer.token_ids),
        has_ended=answer.finish_reason == "stop",
        is_declined=is_declined,
        is_marked=answer.is_open or bool(answer.unsupported),
        cited=answer.citations[0].passage.text if answer.citations else "",
        read=() if is_declined else tuple(source.name or "" for source in answer.sources),
    )


def prompt_of(engine: Engine, documents: Documents) -> Prompt:
    """The template with the system prompt of the first pack."""
    part = documents._open(documents._parts_of(documents._listing()[0].key)[0])
    return engine.prompt(part._header.settings)


def find_passages(documents: Documents, options: Options, question: Question, count: int) -> list[str]:
    """The passages for RAG, the best first. Several questions in one turn share the count.

    The list starts with the best passage of each part that the packs would read, or of the nearest if they decline.
    """
    route = Router(documents, options).route(checked(question.messages, question.question))
    wider = Router(documents, replace(options, top_k=count, parts=None, all_parts=False))
    rankings = []
    for query in dict.fromkeys(chain(*(hit.queries for hit in route.hits))) or [question.question]:
        chosen = [hit for hit in route.hits if query in hit.queries and hit.passages]
        best = [each.passages[0].text for each in route.nearest if each.passages]
        best = [hit.best_passage.text for hit in chosen] or best
        # A router does not look for passages where there is only one part to read.
        more = _by_score([*chosen, *wider.route(checked(None, query)).hits])
        rankings.append(best + (more or _by_score(Router(documents, options).find(query, count))))
    in_turn = chain(*zip_longest(*map(dict.fromkeys, rankings)))
    return list(dict.fromkeys(filter(None, in_turn)))[:count]


def _by_score(hits: Iterable[Hit]) -> list[str]:
    scored = chain(*(hit.passages for hit in hits))
    return [passage.text for _, passage in sorted(scored, key=lambda pair: -pair[0])]


def best_sentence(passages: Sequence[str], question: str) -> str:
    """The sentence that matches the question best by its words, or else the first of the best passage."""
    text = "\n\n".join(passages)
    if ranked := rank_sentences(text, words_of(question)):
        return text[ranked[0].start : ranked[0].end].strip()
    return "".join(split_sentences(text)[:1]).strip()


def rag_prompt(prompt: Prompt, question: Question, text: str) -> list[int]:
    """The text stands where a pack's document does."""
    asked = instructed(question.question, form_of(question.question), has_list=has_list(text))
    turn = prompt.turn(behind_document(checked(question.messages, asked)))
    return prompt.prefix_ids() + prompt.document(text)[0] + turn


def answer_from_texts(
    engine: Engine, prompt: Prompt, questions: Sequence[Question], texts: Sequence[str], max_new_tokens: int
) -> list[Reply]:
    """The stock model's replies, each from its question's text."""
    prompts = [rag_prompt(prompt, each, text) for each, text in zip(questions, texts, strict=True)]
    return [
        Reply(answer_text(engine, turn, token_ids), len(token_ids), token_ids[-1] in engine.stop_ids)
        for turn, token_ids in zip(prompts, answer_prompts(engine, prompts, max_new_tokens), strict=True)
    ]


def answer_prompts(engine: Engine, prompts: Sequence[list[int]], max_new_tokens: int) -> list[list[int]]:
    """Greedy answers from the engine that the packs have. Prompts of like length share a batch."""
    waiting, answers = sorted(range(len(prompts)), key=lambda row: -len(prompts[row])), dict[int, list[int]]()
    answer = _generate if engine.name == TRANSFORMERS else _decode
    while waiting:
        size = max(1, _BATCH_TOKENS // len(prompts[waiting[0]]))
        rows, waiting = waiting[:size], waiting[size:]
        answers.update(zip(rows, answer(engine, [prompts[row] for row in rows], max_new_tokens), strict=True))
    return [answers[row] for row in range(len(prompts))]


def _decode(engine: Engine, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
    start = engine.place_at(0, engine.identity.frequencies)
    return answers_of(engine.batch(), turns_behind(start, prompts, Sampling(engine.stop_ids, max_new_tokens)))


def _generate(engine: Engine, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
    """With the stock model's own generate, attention and cache. The longest prompt comes first."""
    from kvpack.engines.transformers.devices import evaluating
    from kvpack.engines.transformers.hooks import padded
    from kvpack.engines.transformers.prefill import first_pass_tokens

    inputs, longest, stops = padded(engine.model, prompts), len(prompts[0]), sorted(engine.stop_ids)
    greedy: dict[str, Any] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "eos_token_id": stops}
    chunk = first_pass_tokens(engine.model, longest)
    # generate cannot be trusted to carry a recurrent state from one pass over a prompt to the next.
    if chunk < longest and not engine.architecture.recurrent_layers:
        inputs["prefill_chunk_size"] = chunk
    with evaluating(engine.model):
        output = engine.model.generate(
            **inputs, **greedy, pad_token_id=min(stops, default=0), max_new_tokens=max_new_tokens
        )
    answers = output[:, longest:].tolist()
    return [own[: next((at + 1 for at, token in enumerate(own) if token in stops), len(own))] for own in answers]
