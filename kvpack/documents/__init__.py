"""Users' files and folders as documents and passages. This package needs no torch."""
