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
    from kvpack.asking.answers import Answer
    from kvpack.asking.chat import Chat
    from kvpack.asking.llama_state import LlamaState
    from kvpack.asking.parts import Part
    from kvpack.asking.session import Session
    from kvpack.asking.streams import AnswerStream
    from kvpack.doctor.checkup import Checkup, check_up
    from kvpack.doctor.models import ModelReport, check_model, tried_models
    from kvpack.documents.passages import Citation, Passage, Source
    from kvpack.documents.questions import Question, read_questions
    from kvpack.documents.reading import read_document
    from kvpack.engines.transformers.hooks import detach
    from kvpack.engines.transformers.loading import load_model
    from kvpack.evaluation.accuracy import Accuracy, compare_with_rag
    from kvpack.evaluation.comparison import Outcome, Score
    from kvpack.evaluation.evaluate import Evaluation, evaluate, sweep
    from kvpack.format.container import find_packs, read_header
    from kvpack.format.document import Document, Heading
    from kvpack.format.header import Header
    from kvpack.jobs.exporting import ExportResult, export_file
    from kvpack.jobs.files import BuildResult, append_file, build_file
    from kvpack.jobs.folders import build_folder
    from kvpack.jobs.freshness import check_sources, keep
    from kvpack.jobs.results import FileResult
    from kvpack.packs.composition import Composition, compose
    from kvpack.packs.library import Library
    from kvpack.packs.pack import Pack, build, load
    from kvpack.retrieval.retriever import Match, Retriever
    from kvpack.serving.server import serve

__version__ = "0.1.0"

# Imported on first use, since most of them bring in torch, which takes seconds.
_MODULES = {
    "asking.answers": ("Answer",),
    "asking.streams": ("AnswerStream",),
    "asking.session": ("Session",),
    "doctor.checkup": ("Checkup", "check_up"),
    "doctor.models": ("ModelReport", "check_model", "tried_models"),
    "asking.chat": ("Chat",),
    "evaluation.comparison": ("Outcome", "Score"),
    "packs.composition": ("Composition", "compose"),
    "evaluation.evaluate": ("Evaluation", "evaluate", "sweep"),
    "jobs.files": ("BuildResult", "append_file", "build_file"),
    "jobs.folders": ("build_folder",),
    "jobs.freshness": ("check_sources", "keep"),
    "jobs.results": ("FileResult",),
    "packs.library": ("Library",),
    "engines.transformers.loading": ("load_model",),
    "packs.pack": ("Pack", "build", "load"),
    "asking.parts": ("Part",),
    "asking.llama_state": ("LlamaState",),
    "jobs.exporting": ("ExportResult", "export_file"),
    "format.container": ("find_packs", "read_header"),
    "format.document": ("Document", "Heading"),
    "format.header": ("Header",),
    "documents.passages": ("Citation", "Passage", "Source"),
    "documents.questions": ("Question", "read_questions"),
    "documents.reading": ("read_document",),
    "engines.transformers.hooks": ("detach",),
    "retrieval.retriever": ("Match", "Retriever"),
    "evaluation.accuracy": ("Accuracy", "compare_with_rag"),
    "serving.server": ("serve",),
}

__all__ = [
    "Accuracy",
    "Answer",
    "AnswerStream",
    "BuildResult",
    "Chat",
    "Checkup",
    "Citation",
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
    "Match",
    "ModelError",
    "ModelMismatchError",
    "ModelReport",
    "NoMatchError",
    "OptionError",
    "Outcome",
    "Pack",
    "PackError",
    "Part",
    "Passage",
    "Question",
    "Retriever",
    "Score",
    "Session",
    "Source",
    "append_file",
    "build",
    "build_file",
    "build_folder",
    "check_model",
    "check_sources",
    "check_up",
    "compare_with_rag",
    "compose",
    "detach",
    "evaluate",
    "export_file",
    "find_packs",
    "keep",
    "load",
    "load_model",
    "read_document",
    "read_header",
    "read_questions",
    "serve",
    "sweep",
    "tried_models",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"kvpack.{module}"), name)
        raise AttributeError(f"module 'kvpack' has no attribute {name!r}")
