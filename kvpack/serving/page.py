"""What the page at / needs beside answers: its own files, the documents with their states, and a place for mistakes."""

import datetime
import os
import threading
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import Response
from fastapi.responses import FileResponse

from kvpack.ask.options import checked
from kvpack.documents.following import Follower
from kvpack.format.document import document_of
from kvpack.format.files import SUFFIX, read_header
from kvpack.serving.access import Grant, Names
from kvpack.serving.keeper import Keeper
from kvpack.serving.limits import RefusalError
from kvpack.serving.protocol import Json

FILES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
MAX_FEEDBACK_BYTES = 50_000_000
# The page opens a PDF as a blob, which inherits this policy.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; object-src blob:; "
    "frame-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer", "Cache-Control": "no-store"}
_writing = threading.Lock()


def file_of(route: str) -> Response:
    path = Path(__file__).with_name("static") / FILES[route]
    return FileResponse(path, headers=_HEADERS | {"Content-Security-Policy": _POLICY})


def states(grant: Grant, keeper: Keeper | None) -> Json:
    """Each document that the caller may read, or could if it were readable."""
    names, found = grant.names, dict[str, Json]()
    for path, entry in names.library._catalogue.entries():
        if entry.num_parts:
            state = "read" if entry.num_pending == entry.num_parts else "packed"
            own = {"state": state, "parts": entry.num_parts, "packed_parts": entry.num_parts - entry.num_pending}
            found[names.name_of(Path(path))] = own
        elif cause := entry.problem or (None if keeper else entry.withdrawal):
            found[names.name_of(Path(path))] = {"state": "failed", "cause": names.without_folder(cause)}
    if keeper is not None:
        for name, cause in keeper.shelf.failures.items():
            if grant.caller.reads(name):
                found[name] = {"state": "failed", "cause": names.without_folder(cause)}
        found = {name: {"state": "waiting"} for name in keeper.shelf.waiting if grant.caller.reads(name)} | found
    data = [{"name": name, **own} for name, own in sorted(found.items())]
    return {"object": "list", "data": data, "is_indexing": bool(keeper and keeper.num_unembedded)}


def text_of(names: Names, name: str, keeper: Keeper | None) -> Json:
    pack = names.library.load(path := names.pack_of(name))
    document = document_of(pack.header, pack._contents.texts())
    return {"text": document.text, "pages": document.pages, "has_original": _source_of(path, keeper) is not None}


def original_of(names: Names, name: str, keeper: Keeper | None) -> Response:
    """The document's own file, as a download that may run nothing, whatever its type."""
    if (source := _source_of(names.pack_of(name), keeper)) is None:
        raise RefusalError(404, "no_original", "This server does not have that document's own file.")
    headers = _HEADERS | {"Content-Security-Policy": "sandbox; default-src 'none'", "Content-Disposition": "attachment"}
    return FileResponse(source, media_type="application/octet-stream", headers=headers)


def _source_of(pack: Path, keeper: Keeper | None) -> Path | None:
    """Only the very file that the pack mirrors. A record's file would show the other records too."""
    if keeper is None:
        return None
    source, follower = keeper.shelf.folder / str(pack.relative_to(keeper.shelf.packs)).removesuffix(SUFFIX), Follower()
    link = follower.link(str(pack))
    if not (link and link.file and os.path.isfile(source) and source.samefile(Path(link.root, link.file))):
        return None
    return None if follower.status(link, read_header(pack)).problem else source


class Feedback(msgspec.Struct):
    messages: list[dict[str, str]]
    """The conversation, up to the question."""
    answer: Annotated[str, msgspec.Meta(min_length=1, max_length=20_000)]
    right: Annotated[str, msgspec.Meta(max_length=2000)] = ""
    is_open: bool = False
    """Whether the documents do not answer the question."""


def keep_feedback(feedback: Feedback, caller: str, path: Path) -> None:
    """Append the feedback to the file, as a line that read_questions takes."""
    *earlier, last = checked(feedback.messages, None)
    line: Json = {"question": last["content"], "messages": earlier, "reported": feedback.answer}
    if (right := feedback.right.strip()) or feedback.is_open:
        line["answers"] = [] if feedback.is_open else [right]
    line |= {"key": caller, "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _writing, open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if file.tell() > MAX_FEEDBACK_BYTES:
                raise OSError(0, "Its file is full")
            file.write(msgspec.json.encode(line) + b"\n")
    except OSError as error:
        message = f"The server cannot keep this: {error.strerror}. Tell whoever runs it."
        raise RefusalError(422, "feedback_unusable", message) from error
