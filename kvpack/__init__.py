"""Read a document once, shrink its KV cache by attention matching, and answer questions from the saved pack."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Most of them bring in torch, which takes seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
