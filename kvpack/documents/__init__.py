"""Users' documents: which files count, whether a pack still matches its file, and how a text is cut up. No torch."""
