"""The search index over packs. Searching by words needs no torch."""
