"""Users' files: documents and questions. Nothing here imports torch."""
