"""Attention matching on plain tensors (Zweiger, Fu, Guo and Kim, arXiv 2602.16284). docs/method.md has the equations.

Shapes, here and in the rest of kvpack:

    L  layers            H  KV heads         G  query heads per KV head    D  head size
    B  batch             N  new tokens       Q  queries                    P  prefix tokens
    T  document tokens   S  slots

Queries are always multiplied by the model's attention scale before they get here. Where heads of several layers
are fitted together, H is their number.
"""
