"""How long a part may be."""

from kvpack.engines.architecture import Architecture

FEWEST_PART_TOKENS = 64
DEFAULT_PART_TOKENS = 1024
MAX_PART_TOKENS = 32_768
SPARE_POSITIONS = 384  # Positions that a part leaves free for a question and its answer.


def room_for(architecture: Architecture, num_prefix: int, num_tokens: int) -> int:
    """The most tokens that a part may have, on the side of LongRoPE's switch where num_tokens would end."""
    return min(MAX_PART_TOKENS, architecture.position_limit(num_prefix + num_tokens) - SPARE_POSITIONS - num_prefix)
