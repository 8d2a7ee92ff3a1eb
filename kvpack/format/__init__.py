"""A pack as plain data. docs/format.md is the specification.

Nothing here imports torch. `header`, `files`, `document` and `guard` do not import NumPy either, so that commands which
read only headers start quickly.
"""
