"""What users hold. `kvpack` exports the public names."""
