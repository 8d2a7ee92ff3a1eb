"""Everything a user can cause. Each message names the value at fault and the remedy."""


class KvpackError(Exception):
    """The base of all of kvpack's errors."""


class OptionError(KvpackError):
    """An argument is out of range or contradicts another."""


class DocumentError(KvpackError):
    """A document or a question file cannot be read, or does not fit the model."""


class PackError(KvpackError):
    """A file is not a whole, readable pack, or a pack cannot be written."""


class ModelError(KvpackError):
    """A model cannot be loaded, or kvpack cannot run it correctly."""


class ModelMismatchError(ModelError):
    """A pack was given other weights or another tokenizer than it was built with."""


class NoMatchError(KvpackError):
    """No part has any word of the question, so there is none to prepare."""


class GenerationError(KvpackError):
    """A call to the model would have given a wrong answer from the pack."""


class ExportError(KvpackError):
    """Another engine cannot hold a pack correctly, or did not answer from it."""
