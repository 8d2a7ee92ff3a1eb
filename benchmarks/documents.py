"""The documents that benchmarks run on, and the arguments that they share."""

import argparse
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
import transformers

import kvpack
from kvpack.documents.questions import Question
from kvpack.readers.reading import read_text

SAMPLES = Path(__file__).parents[1] / "samples"
T = TypeVar("T")


class TaskQuestion(Question, frozen=True):
    task: str = ""
    """Questions of different tasks are scored apart."""


class Document(msgspec.Struct, frozen=True):
    id: str
    text: str
    questions: list[TaskQuestion]


class Pair(msgspec.Struct, frozen=True):
    """Two questions about two documents, to ask in one turn."""

    ids: tuple[str, str]
    questions: tuple[Question, Question]

    @property
    def turn(self) -> str:
        return " ".join(each.question.strip() for each in self.questions)


def read_pairs(path: Path, documents: list[Document]) -> list[Pair]:
    ids = {document.id for document in documents}
    return [pair for pair in msgspec.json.Decoder(Pair).decode_lines(path.read_bytes()) if ids.issuperset(pair.ids)]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", nargs="?", type=Path, help="JSON Lines of id, text and questions. Default: samples/.")
    parser.add_argument("--lines", nargs="+", type=int, help="Which documents, counted from 1. -1 is the last.")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    return parser


def read_documents(arguments: argparse.Namespace) -> list[Document]:
    if arguments.data is None:
        decode_questions = msgspec.json.Decoder(TaskQuestion).decode_lines
        documents = [
            Document(path.stem, read_text(path), decode_questions(path.with_suffix(".questions.jsonl").read_bytes()))
            for path in sorted(SAMPLES.glob("*.txt"))
        ]
    else:
        documents = msgspec.json.Decoder(Document).decode_lines(arguments.data.read_bytes())
    return [documents[line - (line > 0)] for line in arguments.lines] if arguments.lines else documents


def longest_document(arguments: argparse.Namespace) -> Document:
    return max(read_documents(arguments), key=lambda document: len(document.text))


def spread(items: Sequence[T], count: int | None) -> list[T]:
    """At most so many of the items, evenly spread."""
    count = min(count or len(items), len(items))
    return [items[number * len(items) // count] for number in range(count)]


def now() -> float:
    """On one thread of a CPU, the process's own time, which other programs disturb less."""
    is_alone = torch.get_num_threads() == 1 and not torch.accelerator.is_available()
    return time.process_time() if is_alone else time.monotonic()


def stock_seconds(model: transformers.PreTrainedModel, token_ids: list[int]) -> float:
    """The time of one prefill, by the model without kvpack."""
    kvpack.detach(model)
    start = now()
    model(torch.tensor([token_ids], device=model.device), logits_to_keep=1).logits.cpu()
    return now() - start


def print_conditions(model: transformers.PreTrainedModel) -> None:
    print(
        f"{model.name_or_path}, {model.dtype} on {model.device} ({platform.machine()}, {torch.get_num_threads()} "
        f"threads), torch {torch.__version__}, transformers {transformers.__version__}",
        flush=True,
    )
