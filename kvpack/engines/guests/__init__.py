"""Guest engines lend their layers, and kvpack takes over each attention: on NumPy's arrays, or on MLX's. No torch."""
