"""How much work each effort puts into each step."""

from dataclasses import dataclass, replace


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


EFFORTS = {
    "fast": Effort(
        passage_tokens=24,
        quoted_share=0.5,
        quotes_every_fact=False,
        num_answered=4,
        num_sampled=0,
        answer_tokens=16,
        num_checks=4,
        num_held_back=8,
        prior=0.2,
        references=1536,
        refine_steps=6,
        distil_steps=0,
    ),
    "standard": Effort(
        passage_tokens=24,
        quoted_share=1,
        quotes_every_fact=True,
        num_answered=20,
        num_sampled=0,
        answer_tokens=16,
        num_checks=4,
        num_held_back=10,
        prior=0.03,
        references=3072,
        refine_steps=30,
        distil_steps=0,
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
    "fast": replace(EFFORTS["fast"], quoted_share=1 / 6, answer_tokens=12, prior=0.3, max_damping_factor=4),
    "standard": replace(
        EFFORTS["standard"],
        passage_tokens=48,
        quoted_share=0.7,
        num_answered=8,
        prior=0.1,
        refine_steps=14,
        max_damping_factor=4,
    ),
    "best": EFFORTS["best"],
}


def effort_for(name: str, num_tokens: int) -> Effort:
    return (_WHEN_LONG if num_tokens > LONG_TOKENS else EFFORTS)[name]
