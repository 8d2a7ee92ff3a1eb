"""Each engine turns a plan into tokens."""
