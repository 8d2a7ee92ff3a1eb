"""A pack as plain data. docs/format.md is the specification. Only `tensors` and `file` need torch."""
