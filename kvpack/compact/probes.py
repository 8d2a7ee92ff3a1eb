"""Probes: short turns made from the document itself, which show what a question would look up in it."""

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, repeat

from kvpack.compact.settings import SPARE_POSITIONS, Effort
from kvpack.engines.prompt import Prompt
from kvpack.errors import OptionError
from kvpack.format.header import Settings
from kvpack.search.wording import form_of, instructed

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
_ASKED_WORDS = 14
_NUM_DICTATED, _DICTATED_TOKENS = 6, 14
_HELD_BACK_PASSAGE_TOKENS = 24
_OVERVIEWS = ("Summarize this document.", "What is this document about?")
_CHINESE_OVERVIEWS = ("请总结这篇文章。", "这篇文章讲的是什么？")


@dataclass(frozen=True)
class Probes:
    """The probes that a fit learns from. Each is the token ids of a turn that follows the document."""

    quoted: list[list[int]] = field(default_factory=list)
    """Questions whose answers are taken from the text, so that one pass reads them. They show where each token is
    looked up."""
    sampled: list[list[int]] = field(default_factory=list)
    """Questions that the model answers itself. These show where it looks while it generates."""
    expected: list[list[int]] = field(default_factory=list)
    """The user's own questions."""
    checks: list[list[int]] = field(default_factory=list)
    """Questions that only decide whether refining and distilling have helped. Nothing is fitted on them."""


def make_probes(text: str, prompt: Prompt, settings: Settings, effort: Effort, questions: Sequence[str] = ()) -> Probes:
    """questions are those that the user expects."""
    rng, passages = random.Random(settings.seed), split_passages(text, prompt, effort.passage_tokens)
    general, openings = (_CHINESE_OVERVIEWS, _CHINESE_OPENINGS) if _is_chinese(text) else (_OVERVIEWS, _OPENINGS)
    taken = set(held_back(text, prompt, settings, effort))
    end = [] if prompt.tokenizer.eos_token_id is None else [prompt.tokenizer.eos_token_id]

    def ask(words: list[str]) -> str:
        question = _question(words, prompt, rng)
        return general[0] if question in taken else question

    def turns_of(asked: Sequence[str], answers: Iterable[str] = repeat("")) -> list[list[int]]:
        """Every third has the instruction that users' questions get. In a very short text, some come twice."""
        asked = [instruction(each, prompt) if at % 3 == 2 else each for at, each in enumerate(asked)]
        return [*map(list, dict.fromkeys(tuple(prompt.question(*pair)) for pair in zip(asked, answers, strict=False)))]

    asked = [(ask(words), "".join(words).strip()) for words in _to_quote(passages, effort)]
    quoted = [(prompt.question(*pair) + end)[:SPARE_POSITIONS] for pair in asked]
    if effort.num_sampled:
        own = [*general, *map(ask, _spread(passages, effort.num_sampled - len(general), rng))]
        sampled = turns_of(own)
    else:  # Sampling takes a pass for each token, so these answers are dictated. They open as the model's own do.
        stretches = [_stretch(words, rng) for words in _spread(passages, _NUM_DICTATED, rng)]
        own = [*general, *map(ask, stretches)]
        answers = [rng.choice(openings) + _begun(words, prompt) for words in [*passages[:1] * len(general), *stretches]]
        quoted += turns_of(own, answers)
        sampled = turns_of(general) if prompt.thinks else []  # A dictated answer skips the model's thought.
    expected = [_expected_turn(question, prompt) for question in questions if question not in taken]
    taken |= {*own, *questions, *(question for question, _ in asked)}
    checks = [each for each in map(ask, _spread(passages, effort.num_checks, rng)) if each not in taken]
    return Probes(sorted(quoted, key=len), sampled, expected, turns_of(checks))


def held_back(text: str, prompt: Prompt, settings: Settings, effort: Effort) -> list[str]:
    """The questions that measure fidelity, and that the fit never sees."""
    rng, passages = random.Random(f"held back {settings.seed}"), split_passages(text, prompt, _HELD_BACK_PASSAGE_TOKENS)
    return list(dict.fromkeys(_question(words, prompt, rng) for words in _spread(passages, effort.num_held_back, rng)))


def instruction(question: str, prompt: Prompt) -> str:
    """The question as `ask` words it by default."""
    return question if prompt.system is not None else instructed(question, form_of(question), has_list=False)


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


def _stretch(words: list[str], rng: random.Random) -> list[str]:
    start = rng.randint(0, max(0, len(words) - _ASKED_WORDS))
    return words[start : start + _ASKED_WORDS]


def _begun(words: list[str], prompt: Prompt) -> str:
    """As many of the first words as a dictated answer has room for, and at least one."""
    texts = ["".join(words[:count]).strip() for count in range(1, _ASKED_WORDS + 1)]
    return max((text for text in texts if len(prompt.text(text)) <= _DICTATED_TOKENS), key=len, default=texts[0])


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
    bounds = [len(passages) * index // max(num_quoted, 1) for index in range(num_quoted + 1)]
    best = {max(range(start, end), key=counts.__getitem__) for start, end in pairwise(bounds)}
    return [words for i, words in enumerate(passages) if i in best or (effort.quotes_every_fact and counts[i])]


def _is_chinese(text: str) -> bool:
    return len(_HAN.findall(text)) > len(text) / 4 and not _KANA.search(text)
