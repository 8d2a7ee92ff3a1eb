"""Rotary frequencies from a model's settings, as transformers computes them. This needs no torch."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def rope_of(config: dict[str, Any]) -> dict[str, Any]:
    """A config.json's rotary settings, in the form that they have since transformers 5."""
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_type": own.get("type", "default"), "rope_theta": config.get("rope_theta", 1e4), **own}


def frequencies_for(rope: dict[str, Any], size: int) -> NDArray[np.float64]:
    """[size / 2], for so many rotating dimensions. YaRN's scaling is not applied."""
    frequencies = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
    if rope["rope_type"] == "linear":
        return frequencies / rope["factor"]
    if rope["rope_type"] == "longrope":
        return frequencies / rope["short_factor"]
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / math.tau
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        return frequencies * (kept + (1 - kept) / rope["factor"])
    return frequencies
