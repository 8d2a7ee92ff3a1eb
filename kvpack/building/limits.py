"""How long a part may be."""

FEWEST_PART_TOKENS = 64
DEFAULT_PART_TOKENS = 1024
MAX_PART_TOKENS = 32_768
SPARE_POSITIONS = 384  # Positions that a part leaves free for a question and its answer.
