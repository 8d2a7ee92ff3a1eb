"""The models that can be exported, and what llama.cpp calls them."""

from typing import NamedTuple


class Family(NamedTuple):
    architecture: str
    is_interleaved: bool
    """Whether its GGUF puts side by side the two halves of a key that transformers rotates against each other."""


# Each of these is held to the real engine by the tests.
FAMILIES = {
    "llama": Family("llama", True),
    "mistral": Family("llama", True),
    "qwen2": Family("qwen2", False),
    "qwen3": Family("qwen3", False),
}
