"""Probes: short turns made from the document itself, which show what a question would look up in it."""

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from kvpack.compact.settings import SPARE_POSITIONS, Effort, effort_for
from kvpack.engines.prompt import Prompt
from kvpack.errors import OptionError
from kvpack.format.header import Settings

PASSAGE_RANGE = 8 / 3  # The longest passage has this many times the tokens of the shortest.
LONGEST_QUESTION = 48  # The most tokens in a made-up question.

_WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
# A word, or the nearest thing where a script has no spaces: two Chinese or Japanese characters, or a run of others.
_WORD = re.compile(rf"\s*(?:[{_WIDE}]{{1,2}}|[^\s{_WIDE}]{{1,16}})")
_SENTENCE_END = re.compile(r"""(?<=[.!?؟।])(?=\s)|(?<=[.!?]["'”’)])(?=\s)|(?<=[。！？；])|(?=\n\s*\n)""")
_HAN, _KANA = re.compile("[\u4e00-\u9fff]"), re.compile("[\u3040-\u30ff]")
_PUNCTUATION = " .,;:!?\"'“”，。；：！？、"

# Other languages get these English forms too. It is the document's own words in a question that draw attention.
_FORMS = (
    *("What {}?", "Who {}?", "When {}?", "Where {}?", "Why {}?", "How {}?", "How many {}?", "Which {}?"),
    *("What did {}?", "What was {}?", "What is {}?", "Who was {}?", "Why did {}?", "How did {}?", "When did {}?"),
    "What happened when {}?",
)
_CHINESE_FORMS = (
    "{}是什么？",
    "谁{}？",
    "{}是谁？",
    "什么时候{}？",
    "{}在哪里？",
    "为什么{}？",
    "{}有多少？",
    "哪个{}？",
)
# How chat models like to open an answer, before they repeat the question's words.
_OPENINGS = ("Based on the information provided, ", "According to the document, ", "")
_CHINESE_OPENINGS = ("根据文章，", "")
_BEGUN_WORDS, _ASKED_WORDS = 4, 14
_OVERVIEWS = ("Summarize this document.", "What is this document about?")
_CHINESE_OVERVIEWS = ("请总结这篇文章。", "这篇文章讲的是什么？")


@dataclass(frozen=True)
class Probes:
    """Each probe is the token ids of a turn that follows the document."""

    quoted: list[list[int]] = field(default_factory=list)
    """A question on each passage, with the passage as its answer. These show where each token is looked up."""
    answered: list[list[int]] = field(default_factory=list)
    """Questions that the model answers itself. These show where it looks while it generates."""
    sampled: list[list[int]] = field(default_factory=list)
    """More questions that the model answers itself, by sampling."""
    expected: list[list[int]] = field(default_factory=list)
    """The user's own questions."""
    checks: list[list[int]] = field(default_factory=list)
    """Questions that only decide whether refining and distilling have helped. Nothing is fitted on them."""
    held_back: list[list[int]] = field(default_factory=list)
    """Questions that measure fidelity, and that the fit never sees."""
    dictated: list[list[int]] = field(default_factory=list)
    """The answers to `answered` and then to `held_back`, where the model does not write them."""


def make_probes(text: str, prompt: Prompt, settings: Settings, effort: Effort, questions: Sequence[str] = ()) -> Probes:
    """questions are those that the user expects."""
    if prompt.thinks:  # A dictated answer would stand where the model's thought belongs.
        effort = replace(effort, dictates_answers=False)
    rng = random.Random(settings.seed)
    passages, unseen = _hold_back(text, prompt, settings, effort, rng)
    answers: dict[tuple[int, ...], str] = {}  # As much of each turn's answer as the model is given.

    def turns_of(pairs: Iterable[tuple[str, str]]) -> list[list[int]]:
        # In a very short document, two draws can give the same question.
        own = {tuple(prompt.question(asked, "" if effort.dictates_answers else given)): given for asked, given in pairs}
        answers.update(own | answers)  # A turn that is drawn again keeps its first answer.
        return [*map(list, own)]

    def ask_across(count: int) -> list[list[int]]:
        turns = turns_of(_exchange(words, prompt, effort, rng) for words in _spread(passages, count, rng))
        return [turn for turn in turns if turn not in held_back]

    general, held_back = _CHINESE_OVERVIEWS if _is_chinese(text) else _OVERVIEWS, turns_of(unseen.items())
    overviews = turns_of((question, "".join(passages[0]) if effort.dictates_answers else "") for question in general)
    asked = [(_question(words, prompt, rng), words) for words in _to_quote(passages, effort)]
    # A quoted probe must not ask a held-back question, so such a passage gets a general one.
    asked = [(general[0] if prompt.question(question) in held_back else question, words) for question, words in asked]
    end = [] if prompt.tokenizer.eos_token_id is None else [prompt.tokenizer.eos_token_id]
    quoted = [(prompt.question(question, "".join(words).strip()) + end)[:SPARE_POSITIONS] for question, words in asked]
    answered, sampled = overviews + ask_across(effort.num_answered - len(overviews)), ask_across(effort.num_sampled)
    expected = [turn for turn in (_expected_turn(question, prompt) for question in questions) if turn not in held_back]
    fitted = [*answered, *sampled, *expected, *(prompt.question(question) for question, _ in asked)]
    checks = [turn for turn in ask_across(effort.num_checks) if turn not in fitted]
    # Dictated answers fill all rows to one length, so that their batch has no padding.
    rows = answered + held_back if effort.dictates_answers else []
    width = max(map(len, rows), default=0) + effort.answer_tokens
    dictated = [(prompt.text(answers[tuple(turn)]) + end)[: width - len(turn)] for turn in rows]
    return Probes(sorted(quoted, key=len), answered, sampled, expected, checks, held_back, dictated)


def held_back_questions(text: str, prompt: Prompt, settings: Settings) -> list[str]:
    """The questions that make_probes holds back, as text."""
    effort = effort_for(settings, len(prompt.document(text)[0]))
    return list(_hold_back(text, prompt, settings, effort, random.Random(settings.seed))[1])


def split_passages(text: str, prompt: Prompt, shortest: int) -> list[list[str]]:
    """Sentences as lists of words. Short ones are joined, long ones are cut, and repeats are dropped."""
    sentences = [""]
    for sentence in _SENTENCE_END.split(text.strip()):
        if len(prompt.text(sentences[-1])) >= shortest:
            sentences.append("")
        sentences[-1] += sentence
    passages = []
    for sentence in sentences:
        words = _WORD.findall(sentence.rstrip())
        count = min(len(words), math.ceil(len(prompt.text(sentence)) / (PASSAGE_RANGE * shortest)))
        passages += [words[len(words) * i // count : len(words) * (i + 1) // count] for i in range(count)]
    return [list(words) for words in dict.fromkeys(map(tuple, passages))]


def _expected_turn(question: str, prompt: Prompt) -> list[int]:
    if len(turn := prompt.question(question)) >= SPARE_POSITIONS:
        raise OptionError(
            f"The question that starts {question[:40]!r} has {len(turn):,} tokens, and a build takes up to "
            f"{SPARE_POSITIONS - 1}. Shorten it."
        )
    return turn


def _hold_back(
    text: str, prompt: Prompt, settings: Settings, effort: Effort, rng: random.Random
) -> tuple[list[list[str]], dict[str, str]]:
    """The text's passages, and the questions on them that the fit never sees, each with the start of its answer."""
    passages = split_passages(text, prompt, effort.passage_tokens)
    # min_fidelity gets more questions, or its search for a ratio would follow the noise of a few.
    count = effort.num_held_back * (1 if settings.min_fidelity is None else 3)
    opens = not effort.dictates_answers  # An opening could fill all the few tokens that fidelity is measured on.
    return passages, dict(_exchange(words, prompt, effort, rng, opens) for words in _spread(passages, count, rng))


def _exchange(
    words: list[str], prompt: Prompt, effort: Effort, rng: random.Random, opens: bool = True
) -> tuple[str, str]:
    """A question on the passage, and as much of its answer as the model is given."""
    if not effort.begins_answers:
        return _question(words, prompt, rng), ""
    start = rng.randint(0, max(0, len(words) - _ASKED_WORDS))
    asked = words[start : start + _ASKED_WORDS]
    begun = "".join(words[start:] if effort.dictates_answers else asked[: min(_BEGUN_WORDS, len(asked) // 2)]).strip()
    opening = rng.choice(_CHINESE_OPENINGS if _is_chinese("".join(asked)) else _OPENINGS)
    return _question(asked, prompt, rng), (opening + begun if opens else begun).rstrip()


def _question(words: list[str], prompt: Prompt, rng: random.Random) -> str:
    """A stretch of the passage with a gap in it, a few words lost and perhaps reordered, as in a real question."""
    length = min(len(words), rng.randint(6, _ASKED_WORDS))
    start = rng.randint(0, len(words) - length)
    chosen = words[start : start + length]
    if length > 4:
        gap = rng.randint(1, 3)
        cut = rng.randint(0, length - gap)
        left, right = chosen[:cut], chosen[cut + gap :]
        chosen = right + left if rng.random() < 0.3 else left + right
        chosen = [word for word in chosen if rng.random() > 0.15] or chosen
    while len(chosen) > 1 and len(prompt.text("".join(chosen))) > LONGEST_QUESTION:
        chosen.pop()
    span = " ".join("".join(chosen).split()).strip(_PUNCTUATION)
    return rng.choice(_CHINESE_FORMS if _is_chinese(span) else _FORMS).format(span)


def _spread(passages: list[list[str]], count: int, rng: random.Random) -> list[list[str]]:
    """One passage from each of count equal stretches of the document."""
    return [passages[int((index + rng.random()) * len(passages) / count) % len(passages)] for index in range(count)]


def _to_quote(passages: list[list[str]], effort: Effort) -> list[list[str]]:
    """The passages to quote: from each stretch of the text, the one with the most names and numbers of its own."""
    bare = [[word.strip().strip(_PUNCTUATION) for word in words] for words in passages]
    seen = Counter(word for words in bare for word in {word.casefold() for word in words})

    def facts(words: list[str], bare: list[str]) -> int:
        # A capital that starts a sentence marks no name. In a script without capitals, any word may be one.
        starts = (True, *(_SENTENCE_END.search(f"{word} ") for word in words))
        return sum(
            seen[word.casefold()] == 1 and not word.islower() and not (is_start and word.istitle() and word.isalpha())
            for word, is_start in zip(bare, starts, strict=False)
        )

    counts, num_quoted = list(map(facts, passages, bare)), math.ceil(effort.quoted_share * len(passages))
    bounds = [len(passages) * index // num_quoted for index in range(num_quoted + 1)]
    best = {max(range(start, end), key=counts.__getitem__) for start, end in pairwise(bounds)}
    return [words for i, words in enumerate(passages) if i in best or (effort.quotes_every_fact and counts[i])]


def _is_chinese(text: str) -> bool:
    return len(_HAN.findall(text)) > len(text) / 4 and not _KANA.search(text)
