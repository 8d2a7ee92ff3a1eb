"""From files to files: one document, an append, or a folder of them, here or on a Ray cluster."""
