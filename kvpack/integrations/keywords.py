"""Both frameworks drop a keyword that a class does not have, such as temperature. kvpack's classes refuse it."""

from typing import Any

from kvpack.errors import OptionError


class KnownKeywords:
    """A mixin for a pydantic model."""

    def __init__(self, **keywords: Any) -> None:
        model: Any = type(self)
        if unknown := keywords.keys() - model.model_fields.keys():
            raise OptionError(
                f"{model.__name__} does not take {min(unknown)}. Leave it out, or if it is an option of kvpack's, "
                'give it as in options={"retriever": "words"}.'
            )
        super().__init__(**keywords)
