"""What kvpack needs to know of a model's design, whichever engine runs it."""

from dataclasses import dataclass

from kvpack.errors import GenerationError


@dataclass(frozen=True)
class Architecture:
    family: str
    num_heads: int
    num_query_heads: int
    head_size: int
    windows: tuple[int | None, ...]
    """For each layer with keys of its own: its sliding window, or None where it sees all and so can shrink."""
    max_positions: int
    rope_switch: int | None
    """LongRoPE rotates all keys anew once a prompt is longer than this, which a stored cache cannot follow."""
    cached_layers: tuple[int, ...]
    """The model's own number for each of those layers."""
    reads: tuple[int, ...]
    """Which of those layers each attention reads, in the order that they run. Later ones may share an earlier one's."""
    recurrent_layers: tuple[int, ...]

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def full_layers(self) -> list[int]:
        return [layer for layer, window in enumerate(self.windows) if window is None]

    def position_limit(self, num_cached: int) -> int:
        """How long a prompt and its answer may grow, once their first num_cached tokens have been cached."""
        is_below_switch = self.rope_switch is not None and num_cached <= self.rope_switch
        return min(self.rope_switch or 0, self.max_positions) if is_below_switch else self.max_positions

    def room_behind(self, num_cached: int) -> int:
        return self.position_limit(num_cached) - num_cached

    def check_room(self, num_cached: int, num_live: int) -> None:
        if num_live > (room := self.room_behind(num_cached)):
            raise GenerationError(
                f"The model allows {num_cached + room:,} positions here and the document takes {num_cached:,}, which "
                f"leaves {room:,} for question and answer. Shorten one of them."
            )
