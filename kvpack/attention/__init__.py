"""Attention over slots: a plain reference, fast paths in torch for each device, and one for NumPy and MLX."""
