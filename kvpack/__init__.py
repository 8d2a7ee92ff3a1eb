"""Read a document once, shrink its KV cache by attention matching, and answer questions from the saved pack."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvpack.errors import (
    DocumentError,
    ExportError,
    GenerationError,
    KvpackError,
    ModelError,
    ModelMismatchError,
    NoMatchError,
    OptionError,
    PackError,
)

if TYPE_CHECKING:
    from kvpack.api.answers import Answer
    from kvpack.api.build import build
    from kvpack.api.chat import Chat
    from kvpack.api.comparison import Outcome, Score
    from kvpack.api.composition import Composition, compose
    from kvpack.api.drafts import AnswerStream
    from kvpack.api.evaluation import Evaluation, evaluate, sweep
    from kvpack.api.library import Library
    from kvpack.api.models import load_model
    from kvpack.api.pack import Pack, load
    from kvpack.api.part import Part
    from kvpack.export.asking import LlamaState
    from kvpack.export.files import ExportResult, export_file
    from kvpack.format.container import find_packs, read_header
    from kvpack.format.document import Document, Heading
    from kvpack.format.header import Header
    from kvpack.jobs.files import BuildResult, append_file, build_file
    from kvpack.jobs.folders import build_folder
    from kvpack.jobs.freshness import check_sources
    from kvpack.jobs.results import FileResult
    from kvpack.library.passages import Passage, Source
    from kvpack.library.questions import Question, read_questions
    from kvpack.library.reading import read_document
    from kvpack.runtime.hooks import detach
    from kvpack.serving.server import serve

__version__ = "0.1.0"

# Imported on first use, since most of them bring in torch, which takes seconds.
_MODULES = {
    "api.answers": ("Answer",),
    "api.drafts": ("AnswerStream",),
    "api.build": ("build",),
    "api.chat": ("Chat",),
    "api.comparison": ("Outcome", "Score"),
    "api.composition": ("Composition", "compose"),
    "api.evaluation": ("Evaluation", "evaluate", "sweep"),
    "jobs.files": ("BuildResult", "append_file", "build_file"),
    "jobs.folders": ("build_folder",),
    "jobs.freshness": ("check_sources",),
    "jobs.results": ("FileResult",),
    "api.library": ("Library",),
    "api.models": ("load_model",),
    "api.pack": ("Pack", "load"),
    "api.part": ("Part",),
    "export.asking": ("LlamaState",),
    "export.files": ("ExportResult", "export_file"),
    "format.container": ("find_packs", "read_header"),
    "format.document": ("Document", "Heading"),
    "format.header": ("Header",),
    "library.passages": ("Passage", "Source"),
    "library.questions": ("Question", "read_questions"),
    "library.reading": ("read_document",),
    "runtime.hooks": ("detach",),
    "serving.server": ("serve",),
}

__all__ = [
    "Answer",
    "AnswerStream",
    "BuildResult",
    "Chat",
    "Composition",
    "Document",
    "DocumentError",
    "Evaluation",
    "ExportError",
    "ExportResult",
    "FileResult",
    "GenerationError",
    "Header",
    "Heading",
    "KvpackError",
    "Library",
    "LlamaState",
    "ModelError",
    "ModelMismatchError",
    "NoMatchError",
    "OptionError",
    "Outcome",
    "Pack",
    "PackError",
    "Part",
    "Passage",
    "Question",
    "Score",
    "Source",
    "append_file",
    "build",
    "build_file",
    "build_folder",
    "check_sources",
    "compose",
    "detach",
    "evaluate",
    "export_file",
    "find_packs",
    "load",
    "load_model",
    "read_document",
    "read_header",
    "read_questions",
    "serve",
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
