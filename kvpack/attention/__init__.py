"""Attention over flat slots, on plain tensors: a reference, and a fast path for each device."""
