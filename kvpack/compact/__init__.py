"""From a document to the contents of its pack. building.py runs the pipeline:

    Document -> PartTokens -> ProbedPart -> Slots -> FittedPart -> Contents
          building.py    probing.py   fitting.py    parts.py

docs/method.md describes the numbered steps, and kvpack.matching has their maths.
"""
