"""Read a document once, shrink its KV cache by attention matching, and answer questions from the saved pack."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvpack.errors import (
    DocumentError,
    GenerationError,
    KvpackError,
    ModelError,
    ModelMismatchError,
    OptionError,
    PackError,
)

if TYPE_CHECKING:
    from kvpack.api.answers import Answer, AnswerStream, Source
    from kvpack.api.build import build
    from kvpack.api.comparison import Outcome, Score
    from kvpack.api.evaluation import Evaluation, evaluate, sweep
    from kvpack.api.files import BuildResult, build_file
    from kvpack.api.models import load_model
    from kvpack.api.pack import Pack, Part, load
    from kvpack.format.container import find_packs, read_header
    from kvpack.format.header import Header
    from kvpack.library.questions import Question, read_questions
    from kvpack.runtime.hooks import detach

__version__ = "0.1.0"

# Imported on first use, since most of them bring in torch, which takes seconds.
_MODULES = {
    "api.answers": ("Answer", "AnswerStream", "Source"),
    "api.build": ("build",),
    "api.comparison": ("Outcome", "Score"),
    "api.evaluation": ("Evaluation", "evaluate", "sweep"),
    "api.files": ("BuildResult", "build_file"),
    "api.models": ("load_model",),
    "api.pack": ("Pack", "Part", "load"),
    "format.container": ("find_packs", "read_header"),
    "format.header": ("Header",),
    "library.questions": ("Question", "read_questions"),
    "runtime.hooks": ("detach",),
}

__all__ = [
    "Answer",
    "AnswerStream",
    "BuildResult",
    "DocumentError",
    "Evaluation",
    "GenerationError",
    "Header",
    "KvpackError",
    "ModelError",
    "ModelMismatchError",
    "OptionError",
    "Outcome",
    "Pack",
    "PackError",
    "Part",
    "Question",
    "Score",
    "Source",
    "build",
    "build_file",
    "detach",
    "evaluate",
    "find_packs",
    "load",
    "load_model",
    "read_header",
    "read_questions",
    "sweep",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"kvpack.{module}"), name)
        raise AttributeError(f"module 'kvpack' has no attribute {name!r}")
