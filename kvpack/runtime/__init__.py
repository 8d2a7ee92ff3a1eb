"""All that touches transformers: attention, the cache, chat templates, and loading and recognising models."""
