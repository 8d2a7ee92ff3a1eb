"""What users hold: a pack, a composition of packs, and a library."""
