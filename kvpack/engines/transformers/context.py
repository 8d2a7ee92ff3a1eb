"""What stands before the live tokens, ready to be attended to. It is read-only, and shared by all questions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvpack.attention.attention import Partial
from kvpack.attention.pages import Pages, in_8_bits, page_size, paginate
from kvpack.attention.rotation import Rotation
from kvpack.attention.slots import Slots
from kvpack.engines.architecture import Architecture
from kvpack.engines.plan import Focus, gains_of
from kvpack.format.slots import Integers


class Queries(NamedTuple):
    """One layer's scaled queries, with batch, group and token folded into one axis."""

    q: Tensor  # [H, Q, D]
    weights: Tensor  # [Q], how much each counts in the fit
    fitted: Tensor  # The indices of those with a weight above 0.
    checking: Tensor  # The indices of the queries that judge the fit.
    softcap: float | None
    module: torch.nn.Module


class Recorder(Protocol):
    def attend(self, queries: Queries, rest: Partial) -> Partial:
        """Finish the attention [H, Q, ...] that has covered all else, and take note of the queries."""


class Recording(NamedTuple):
    """During a build: the recorder of each layer that can shrink, and what a probe behind this context is for."""

    recorders: Mapping[int, Recorder]
    weight: float = 0.0
    is_check: bool = False


@dataclass(frozen=True, eq=False)
class Run:
    """The slots that stand for one run of tokens, such as a part or a conversation. Origins are positions."""

    layers: list[Pages]
    log_weight: float | None = None
    """The log of its share, where it is one of several joined parts."""
    shift: int = 0
    """How many positions it ends before the place where it is seen to end."""
    rotations: list[Rotation] | None = None
    """The rotations of its keys, by layer, where queries have to be turned to meet them."""
    token_ends: Integers | None = None
    """Where each of its last tokens ends in their text, in characters, if it stands for a part with a text."""
    gains: Tensor | None = None
    """What a question in focus adds to the logits of the slots that came from each position."""

    @classmethod
    def of(
        cls, layers: Iterable[Slots], slots_per_head: float, dtype: torch.dtype, device: torch.device, bits: int = 16
    ) -> "Run":
        """Slots that were stored in 8 bits or fewer are held in 8."""
        size = page_size(slots_per_head, device)
        if bits <= 8:
            return cls([in_8_bits(paginate(slots, size, torch.float32), dtype) for slots in layers])
        return cls([paginate(slots, size, dtype) for slots in layers])


@dataclass(frozen=True, eq=False)
class Context:
    architecture: Architecture
    runs: tuple[Run, ...]
    num_tokens: int
    """The logical length, prefix included: the position of the first live token."""
    dtype: torch.dtype
    frequencies: dict[str, list[float]] = field(default_factory=dict)
    """The rotary frequencies that the live tokens turn at, by buffer name."""
    rotations: list[Rotation] | None = None
    """The live tokens' rotations by layer, where a run has rotations of its own."""
    recording: Recording | None = None
    state: Tensor | None = None
    """What a hybrid model's recurrent layers hold after its last token, on the CPU."""

    @property
    def room(self) -> int:
        """The positions that are left for live tokens."""
        return self.architecture.room_behind(self.num_tokens)

    @property
    def rotation_key(self) -> tuple[bool, str]:
        """Equal for contexts behind which the model turns live tokens alike."""
        switch = self.architecture.rope_switch
        return switch is not None and self.num_tokens > switch, repr(self.frequencies)

    def then(self, slots: Slots, num_tokens: int, state: Tensor | None) -> "Context":
        """This context, followed by slots that stand for num_tokens more, and the state after those."""
        layers = slots.shifted(self.num_tokens).split(self.architecture.num_heads)
        run = Run.of(layers, len(slots) / len(slots.counts), self.dtype, slots.keys.device)
        return self.followed_by(run, num_tokens, state)

    def followed_by(self, run: Run, num_tokens: int, state: Tensor | None) -> "Context":
        if not num_tokens:
            return self
        return replace(self, runs=(*self.runs, run), num_tokens=self.num_tokens + num_tokens, state=state)

    def focused(self, spans: Sequence[Focus]) -> "Context":
        """This context of one part, with more attention on some of its text. It shares the slots."""
        (run,) = self.runs
        if not spans or run.token_ends is None:
            return self
        gains = torch.from_numpy(gains_of(spans, run.token_ends, self.num_tokens))
        return replace(self, runs=(replace(run, gains=gains),))

    def unfocused(self) -> "Context":
        if all(run.gains is None for run in self.runs):
            return self
        return replace(self, runs=tuple(replace(run, gains=None) for run in self.runs))

    def without_slots(self) -> "Context":
        return replace(self, runs=(), recording=None, state=None)

    def check_room(self, num_live: int) -> None:
        self.architecture.check_room(self.num_tokens, num_live)
