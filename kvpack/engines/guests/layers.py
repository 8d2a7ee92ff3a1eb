"""What a guest engine has to offer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kvpack.format.slots import Floats, Integers

Array = Any
"""An array of the guest's own library, in float32."""

Attend = Callable[[int, int, Array, Array, Array], Array]
"""A layer, a row, its scaled queries [H × G, N, D], and its new keys and values [H, N, D] -> [H × G, N, D].

Queries and keys have been rotated, and have transformers' order of dimensions.
"""


class Row(NamedTuple):
    """Tokens of one sequence, which follow each other."""

    token_ids: Sequence[int]
    position: int
    wants_logits: bool


class Weight(NamedTuple):
    shape: tuple[int, ...]
    bits: int
    """About how many bits a number has."""
    sample: Callable[[Integers], Floats]
    """The numbers at these places of the flattened weight, as transformers has it."""


class Layers(Protocol):
    xp: Any
    """The library of its arrays: numpy or mlx.core."""
    path: Path
    label: str
    max_positions: int
    stop_ids: set[int]

    def weights(self) -> dict[str, Weight]:
        """By their names in transformers."""

    def run(self, rows: Sequence[Row], attend: Attend) -> list[Floats | None]:
        """One forward pass, of up to MAX_ROWS and MAX_TOKENS. Returns the logits after each row that wants them."""

    def settle(self, arrays: Sequence[Array]) -> None:
        """Have these computed now, where the library would put that off."""


MAX_ROWS, MAX_TOKENS = 64, 256
