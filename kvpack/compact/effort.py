"""How much work each effort puts into each step."""

from dataclasses import dataclass, replace

from kvpack.format.header import Settings


@dataclass(frozen=True)
class Effort:
    passage_tokens: int
    """The shortest passage. Each costs a question, so longer ones are cheaper."""
    quoted_share: float
    """The share of the passages that are quoted, those with the most names and numbers first."""
    quotes_every_fact: bool
    """Whether a passage with a name or number of its own is quoted even beyond that share."""
    num_answered: int
    num_sampled: int
    answer_tokens: int
    """The longest answer to a probe, a held-back one included."""
    num_checks: int
    num_held_back: int
    prior: float
    """The share of a head's typical energy that every token is given, for the questions that no probe foresaw."""
    references: int
    """The reference queries kept for each head, unless more tokens than that are quoted."""
    refine_steps: int
    distil_steps: int
    max_damping_factor: float = 1
    """The most that the default damping is multiplied by. With sparse probes, many slots would learn their noise."""
    key_step: float = 1
    """The share of their usual step that keys take. With few probes, larger steps learn those by heart."""
    batch_share: float = 1
    """The share of the usual number of queries that a step of refining takes."""
    begins_answers: bool = False
    """Whether a probe is given the first words of its answer. They are read in one pass, where writing takes many."""


EFFORTS = {
    "fast": Effort(
        passage_tokens=32,
        quoted_share=0.5,
        quotes_every_fact=False,
        num_answered=4,
        num_sampled=0,
        answer_tokens=6,
        num_checks=0,
        num_held_back=6,
        prior=0.2,
        references=1536,
        refine_steps=10,
        distil_steps=0,
        begins_answers=True,
    ),
    "standard": Effort(
        passage_tokens=64,
        quoted_share=1,
        quotes_every_fact=True,
        num_answered=4,
        num_sampled=0,
        answer_tokens=4,
        num_checks=0,
        num_held_back=6,
        prior=0.1,
        references=3072,
        refine_steps=48,
        distil_steps=0,
        key_step=0.5,
        batch_share=2 / 3,
        begins_answers=True,
    ),
    "best": Effort(
        passage_tokens=24,
        quoted_share=1,
        quotes_every_fact=True,
        num_answered=32,
        num_sampled=48,
        answer_tokens=32,
        num_checks=12,
        num_held_back=12,
        prior=0.01,
        references=8192,
        refine_steps=200,
        distil_steps=24,
    ),
}

# A long text compacts better, and each of its probes costs more.
LONG_TOKENS = 2048
_WHEN_LONG = {
    "fast": replace(EFFORTS["fast"], quoted_share=1 / 6, prior=0.3, max_damping_factor=4),
    "standard": replace(
        EFFORTS["standard"],
        passage_tokens=48,
        quoted_share=0.7,
        num_answered=6,
        answer_tokens=6,
        refine_steps=24,
        max_damping_factor=4,
    ),
    "best": EFFORTS["best"],
}

# The fewer the slots, the more each gains from more probes and steps.
SMALL_RATIO, TINY_RATIO = 0.08, 0.04
_STANDARD_WHEN_SMALL = replace(
    EFFORTS["standard"],
    passage_tokens=24,
    num_answered=20,
    answer_tokens=16,
    begins_answers=False,
    num_checks=4,
    num_held_back=10,
    prior=0.05,
    refine_steps=60,
    key_step=0.75,
    batch_share=1,
)
_WHEN_TINY = {
    "standard": replace(
        EFFORTS["best"], num_answered=24, num_sampled=40, num_checks=8, references=6144, refine_steps=120
    ),
    "best": replace(EFFORTS["best"], num_sampled=224, distil_steps=176),
}


def effort_for(settings: Settings, num_tokens: int) -> Effort:
    name, is_long = settings.effort, num_tokens > LONG_TOKENS
    if settings.ratio < TINY_RATIO and name in _WHEN_TINY:
        return _WHEN_TINY[name]
    # A search for the smallest pack, and a portable one, need the same care as a small ratio.
    if name == "standard" and (settings.ratio < SMALL_RATIO or settings.min_fidelity or settings.portable):
        return replace(_STANDARD_WHEN_SMALL, passage_tokens=48) if is_long else _STANDARD_WHEN_SMALL
    return (_WHEN_LONG if is_long else EFFORTS)[name]
