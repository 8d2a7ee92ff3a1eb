"""kvpack doctor: check the kernels and a small pack on the user's own device and model."""
