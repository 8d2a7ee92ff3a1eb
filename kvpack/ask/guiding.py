"""Guide an answer while it is written: toward the words that answer, and to its end. The model still chooses."""

import re
from collections.abc import Collection, Sequence

from kvpack.ask.focusing import Aim
from kvpack.ask.instruction import Form
from kvpack.engines.prompt import Prompt
from kvpack.search.sentences import split_sentences

# What is added to a token's logit.
ANSWER_LEAN = 6.0  # For the next token of the words that seem to be the answer.
DENIAL_LEAN = 4.0  # For "No", where the evidence is negative. A small model says yes to nearly everything.
END_LEAN = 5.0  # For a stop token, once the answer has repeated the evidence to its end.
_ENDING_WORDS = 3

_NEGATION = re.compile(
    r"(?i)\b(?:not(?! only)|no(?! (?:more|later|less|longer) than|\. ?\d)|never|nobody|none|neither|cannot|\w+n['’]t"
    r"|forbidden|prohibited|banned|rejected|refused|withdrawn|excluded)\b"
)
_SENTENCE_END = re.compile(r"""(?:[^\W\d_]{2}|\d\d|[)%])[.!?؟।]["'”’)]?\s*\Z|[。！？]\s*\Z""")


class Guide:
    """One answer's. It is told the answer's text after each token."""

    def __init__(self, aim: Aim, form: Form, question: str, prompt: Prompt, stop_ids: Collection[int]) -> None:
        self._aim, self._form, self._stop_ids = aim, form, stop_ids
        self._wordings = [prompt.text(f" {aim.answer}"), prompt.text(aim.answer)] if aim.answer else []
        self._ending = _words(aim.evidence)[-_ENDING_WORDS:]
        is_denied = form == "yes or no" and _NEGATION.search(aim.evidence) and not _NEGATION.search(question)
        self._denials = [prompt.text(word)[0] for word in ("No", " No")] if is_denied else []
        self._text, self._has_answered = "", False

    @property
    def is_focused(self) -> bool:
        """Focus that outlasts the answer makes the model say it again."""
        return not self._has_answered

    def follow(self, text: str) -> None:
        self._text = text
        if self._form == "steps" and self._ending:
            self._has_answered |= self._is_at_ending()
        elif _SENTENCE_END.search(text):
            # "Yes." is not all of an answer yet.
            sentences = [each for each in split_sentences(text) if self._form != "yes or no" or len(each.split()) > 1]
            self._has_answered |= len(sentences) >= (2 if self._form == "several" else 1)

    def lean(self, token_ids: Sequence[int]) -> dict[int, float]:
        if not token_ids and self._denials:
            return dict.fromkeys(self._denials, DENIAL_LEAN)
        if self._form != "free" and self._is_at_ending():
            return dict.fromkeys(self._stop_ids, END_LEAN)
        if self._has_answered or self._aim.answer.casefold() in self._text.casefold():
            return {}
        leans = {}
        for number, own in enumerate(self._wordings):
            done = max(count for count in range(len(own)) if not count or list(token_ids[-count:]) == own[:count])
            # Without a space before them, the words can only open the answer. Elsewhere 45 would turn 7:40 into 7:45.
            if not number or done == len(token_ids):
                leans[own[done]] = ANSWER_LEAN * self._aim.sureness
        return leans

    def _is_at_ending(self) -> bool:
        is_whole = self._text.rstrip().endswith(self._aim.evidence.rstrip()[-1:])
        return bool(self._ending) and is_whole and _words(self._text[-200:])[-_ENDING_WORDS:] == self._ending


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
