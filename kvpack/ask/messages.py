"""Check a conversation's messages, and put them in the form that follows a document."""

from collections.abc import Mapping

from kvpack.ask.options import Messages
from kvpack.checks import TooLongError, check_question
from kvpack.errors import OptionError

MAX_CONVERSATION_CHARACTERS = 2_000_000
_NAMES = {"user": "The question", "assistant": "An earlier answer", "system": "A system message"}


def checked(messages: Messages | None, question: str | None) -> Messages:
    turns = [*(messages or ()), *([] if question is None else [{"role": "user", "content": question}])]
    for turn in turns:
        if not isinstance(turn, Mapping) or not isinstance(turn.get("content"), str):
            raise OptionError("A question is a string, and a message has a role and a string as its content.")
        if turn.get("role") not in _NAMES:
            raise OptionError(f"A message's role must be user, assistant or system; got {turn.get('role')!r}.")
        if turn["content"].strip() or turn["role"] == "user":
            check_question(turn["content"], _NAMES[turn["role"]])
    if (length := sum(len(turn["content"]) for turn in turns)) > MAX_CONVERSATION_CHARACTERS:
        raise TooLongError(
            f"The messages have {length:,} characters, and the limit is {MAX_CONVERSATION_CHARACTERS:,}. Give fewer."
        )
    if [turn["role"] for turn in turns if turn["role"] != "system"][-1:] != ["user"]:
        raise OptionError("Give a question, or messages that end with the user's turn.")
    return turns


def behind_document(messages: Messages) -> Messages:
    """Turns of the user and the assistant, from the user's first, in which the document stands.

    The system prompt before the document is fixed, so a system message opens the user's next turn, or else the last.
    """
    turns: list[dict[str, str]] = []
    notes: list[str] = []
    for message in messages:
        if message["role"] == "system":
            if message["content"].strip():
                notes.append(message["content"])
        elif message["role"] == "user":
            turns.append({**message, "content": "\n\n".join([*notes, message["content"]])})
            notes = []
        else:
            if not turns:  # Chat front ends like to open with a greeting.
                turns, notes = [{"role": "user", "content": "\n\n".join(notes)}], []
            turns.append(dict(message))
    turns[-1]["content"] = "\n\n".join([*notes, turns[-1]["content"]])
    return turns
