"""All that touches transformers: attention, caches, batches, templates, and loading and recognising models."""
