"""kvpack's own kernels for a CPU: products with quantised weights, and attention over slots. No torch."""
