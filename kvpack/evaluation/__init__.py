"""Measure packs on questions, beside the full cache and beside ordinary RAG."""
