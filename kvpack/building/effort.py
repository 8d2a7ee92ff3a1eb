"""How much work each effort puts into each step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    quoted_share: float
    """The share of the passages that are quoted."""
    num_answered: int
    num_sampled: int
    answer_tokens: int
    """The longest answer to a probe, a held-back one included."""
    num_held_back: int
    prior: float
    """The share of a head's typical energy that every token is given, for the questions that no probe foresaw."""
    references: int
    """The reference queries kept for each head, unless more tokens than that are quoted."""
    refine_steps: int
    distil_steps: int


EFFORTS = {
    "fast": Effort(
        quoted_share=1 / 3,
        num_answered=8,
        num_sampled=0,
        answer_tokens=16,
        num_held_back=8,
        prior=0.3,
        references=2048,
        refine_steps=10,
        distil_steps=0,
    ),
    "standard": Effort(
        quoted_share=1,
        num_answered=16,
        num_sampled=0,
        answer_tokens=20,
        num_held_back=12,
        prior=0.03,
        references=3072,
        refine_steps=20,
        distil_steps=0,
    ),
    "best": Effort(
        quoted_share=1,
        num_answered=32,
        num_sampled=48,
        answer_tokens=32,
        num_held_back=12,
        prior=0.01,
        references=8192,
        refine_steps=200,
        distil_steps=20,
    ),
}
