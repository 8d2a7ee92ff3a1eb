"""Tell the model how to answer. The instruction follows the document, so every stored pack gets it.

A small model takes an instruction literally, so no one wording suits both a fact and a procedure.
"""

import re
from typing import Literal

from kvpack.ask import intent
from kvpack.search.words import is_english

Form = Literal["fact", "yes or no", "several", "steps", "free"]

_LONGEST_QUESTION = 400  # In characters. A longer turn has instructions of its own, or a text to work on.
_INSTRUCTIONS: dict[Form, str] = {
    "fact": "Answer in one short sentence",
    "yes or no": "Answer yes or no, and say why in one short sentence",
    "several": "Answer each question in one short sentence",
    "steps": "List them all from the document, briefly",
}
_STEPS = re.compile(
    r"""(?ix) \b(?: how\ (?:do|can|should|would|does)\ (?:i|we|you|one) | how\ to | what\ (?:do|should)\ (?:i|we)\ do
      | steps | procedure | process\ (?:for|of|to) | the\ process(?=\W*$) | instructions
      | (?:walk|talk|take)\ me\ through )\b | ^\W*list\b"""
)
# The user says what to write, or how.
_FREE = re.compile(
    r"""(?ix) ^\W*(?:(?:please|can\ you|could\ you)\W+)*
      (?: explain | describe | compare | write | draft | translate | rewrite | quote | repeat
      | tell\ me\ (?:more|about) )\b | \bin\ (?:more\ )?detail\b
      | \b(?:sentences|paragraphs?|bullet\ points|\d+\ words)\W*$"""
)
_YES_OR_NO = re.compile(
    r"""(?ix) (?:^\W*(?:(?:and|but|so)\ )?|,\ )
      (?: (?:is|are|was|were|do|does|did|has|have|can|could|should|would|must)(?:n['’]?t)?
        | am | will | may | ok\ to )[ ]
      (?!you\ (?:please\ )?(?:tell|give|show|know|say|name|list|help)\b)"""
)
_ASKS_WHICH = re.compile(r"(?i)^\W*(?:and )?(?:what|which|who|whom|whose|when|where|why|how)\b|\bor\b(?! not)")


def form_of(question: str) -> Form:
    """What kind of answer the wording asks for. The cues are English, and any other question counts as a fact."""
    if len(question) > _LONGEST_QUESTION:
        return "free"
    is_general = intent.is_small_talk(question) or intent.says_summarise(question) or not intent.own_words(question)
    if is_general or intent.summary_subject(question) == "":
        return "free"
    if _STEPS.search(question):
        return "steps"
    if _FREE.search(question):
        return "free"
    if len(intent.questions_in(question)) > 1:
        return "several"
    return "yes or no" if _YES_OR_NO.search(question) and not _ASKS_WHICH.search(question) else "fact"


def instructed(question: str, *, has_list: bool) -> str:
    """has_list says whether the text that seems to answer it has several steps."""
    if (form := form_of(question)) == "free":
        return question
    form = "fact" if form == "steps" and not has_list else form  # The model would make up a list.
    language = "" if is_english(question) else ", in the language of the question"
    return f"Question: {question}\n{_INSTRUCTIONS[form]}{language}."
