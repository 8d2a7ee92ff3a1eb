"""Measure packs on questions, beside the full cache."""
