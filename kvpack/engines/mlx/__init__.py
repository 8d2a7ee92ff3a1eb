"""The layers of an mlx-lm model, as a guest engine."""
