"""What kvpack tells from a question's wording: small talk, summaries, follow-ups, and the form of the answer."""

import re
from itertools import pairwise
from typing import Literal

from kvpack.search.words import is_english, words_of

Form = Literal["fact", "yes or no", "several", "steps", "free"]
"""The kind of answer that a question asks for. "free" is for small talk, summaries and the user's own instructions."""

MAX_QUESTIONS = 4  # The most questions of one turn that get a search of their own.
_MAX_CHARACTERS = 1000  # A longer turn, such as a pasted letter, is taken as one question.
_LONGEST_QUESTION = 400  # In characters. A longer turn has instructions of its own, or a text to work on.
INDEPENDENT_WORDS = 3  # With this many words of its own, a question that has a pronoun may still name its subject.

_SMALL_TALK = re.compile(
    r"""(?ix) (?: \W* (?:
        (?:many\ )?thanks? | thank\ you | thx | cheers | much\ appreciated | hi(?:ya)? | hello | hey | how\ are\ you
      | (?:good\ )?(?:morning|afternoon|evening) | good\ night | (?:good)?bye | see\ you
      | have\ a\ (?:good|nice|great)\ \w+ | sorry | never\ mind
      | ok(?:ay)? | great | good | nice | cool | perfect | awesome | excellent | wonderful | fine | alright
      | got\ it | i\ see | understood | noted | (?:that\ )?makes\ sense
      | (?:that|this) (?:['’]s|\ is|\ was)? (?:\ very|\ really)? \ (?:all|clear|great|helpful|useful|helps|helped)
      | danke(?:\ schön)? | vielen\ dank | hallo | merci(?:\ beaucoup)? | bonjour | (?:muchas\ )?gracias | hola
      | grazie | ciao | obrigad[oa] | спасибо | привет | 谢谢你? | 你好 | ありがとう\w* | こんにちは
    ) (?: \W+ (?: a\ lot | (?:so|very)\ much | again | there | all | team | today
                 | for\ (?:your|the|all\ the)\ \w+ | for\ now ) )*
    \b )++ \W*"""
)
_SUMMARISE = re.compile(
    r"""(?ix) \b(?:
        summari[sz]\w+ | sum\b.{0,20}\bup | (?:summary|overview|synopsis)\ of | recap | gist | tl;?dr | retell
      | zusammenfass\w+ | fass\w*\b.{0,30}\bzusammen | résum\w+ | resum(?:e|en|ir)\b(?=\ (?:est|el|la|de))
    )\b | 总结 | 概括 | 摘要 | 要約"""
)
# These ask for a summary only where they are said of a whole document.
_ABOUT = re.compile(
    r"""(?ix) \b(?:
        summary | overview | synopsis | outline | plot | what\ happens\ in
      | (?:main|key|important|major)\ (?:points?|ideas?|themes?|topics?|findings?|takeaways?|events?|messages?)
      | what(?:['’]?s|\ is|\ are|\ does)\b(?=.{0,60}\b(?:about|cover)\W*$) | cover(?=\W*$)
    )\b"""
)
_THROUGHOUT = re.compile(
    r"(?i)\b(?:throughout (?:the|this)|(?:the|this) (?:whole|entire)) (?:story|book|text|document)\b"
)
_LENGTH = re.compile(r"(?i)\b\d+ (?:words|sentences|lines|bullets?|points|paragraphs)\b")
_QUESTION_WORD = "who|whom|whose|what|when|where|which|why|how|is|are|do|does|did|can"
_BETWEEN_QUESTIONS = re.compile(
    rf"(?i)(?<=[?？])\s*|\n+|;\s*|(?:(?<=\w\w\w\.)\s|,?\s(?:and|also)\s+)(?=(?:{_QUESTION_WORD})\b)"
)

_BESIDE_EVENT = re.compile(
    r"""(?isx) \bwhat\ (?: happen(?:s|ed) | will\ happen | c[ao]mes? | (?:did|does|will)\ .{1,40}?\ (?:do|say) )
      (?:\ to\ .{1,40}?)? (?:\ (?:right|just|next|immediately))? \ (after|before)\ (.+)"""
)
_TWO_EVENTS = (
    re.compile(r"(?is)\W*(?:which|what) (?:\w+ ){0,4}(?:first|earlier|later|last)\b[^:,]{0,30}[:,] (.+?),? or (.+)"),
    re.compile(r"(?is)\W*(?:did|does|was|were|is) (.+?)(?: happen| come)? before or after (.+)"),
)
_SHORT_SUMMARY = re.compile(
    r"(?i)\b(?:words|sentences?|lines?|paragraphs?|bullets?|points?|brief\w*|short\w*|quick\w*|tl;?dr|gist|about|cover"
    r"|ideas?|themes?|topics?|findings?|takeaways?|messages?)\b"
)

_PRONOUNS = "it its they them their he him his she her this that these those too else instead same das ça cela eso это"
_OPENERS = "and but or so also about if i my we no yes und et y а"
# These words ask for more, or say how to answer. They name no subject.
_ASKING_WORDS = frozenset(
    words_of(
        """again anything apply ask bit brief briefly bullet case change come detail elaborate else ever exactly
        example exception explain few first five four further give go happen happened important just know last later
        long matter mean more need next no not now often okay ok one other paragraph please point really reason repeat
        right same say sentence short simple simply something still sure terms thanks three time too true two way word
        work write year yes"""
    )
)
# These words mean the document itself, as in "Summarise the whole report".
_DOCUMENT_WORDS = frozenset(
    words_of(
        """article book chapter content contract doc document entire everything file folder list manual page paper
        pdf provide quick report story text thing whole das den dies dieses dokument ce cet cette le el la de este esto
        documento texto texte 一下 这篇 文章 文档 内容 请"""
    )
)

_STEPS = re.compile(
    r"""(?ix) \b(?: how\ (?:do|can|should|would|does)\ (?:i|we|you|one) | how\ to | what\ (?:do|should)\ (?:i|we)\ do
      | steps | procedure | process\ (?:for|of|to) | the\ process(?=\W*$) | instructions
      | (?:walk|talk|take)\ me\ through )\b | ^\W*list\b"""
)
# With these, the user says what to write, or how.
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

# A small model takes an instruction literally, so no one wording suits both a fact and a procedure.
_INSTRUCTIONS: dict[Form, str] = {
    "fact": "Answer in one short sentence",
    "yes or no": "Answer yes or no, and say why in one short sentence",
    "several": "Answer each question in one short sentence",
    "steps": "List them all from the document, briefly",
}


def is_small_talk(text: str) -> bool:
    """Whether the text is only thanks, a greeting or the like."""
    return len(text) < 200 and _SMALL_TALK.fullmatch(text) is not None


def own_words(text: str) -> set[str]:
    """The words that could name a subject."""
    return set(words_of(text)) - _ASKING_WORDS


def summary_subject(text: str) -> str | None:
    """The subject of a request for a summary, which is empty for "Summarise this". None if the text is no request."""
    if len(text) > _MAX_CHARACTERS or not any(each.search(text) for each in (_SUMMARISE, _ABOUT, _THROUGHOUT)):
        return None
    if _THROUGHOUT.search(text):
        return ""
    words = _LENGTH.sub(" ", _ABOUT.sub(" ", _SUMMARISE.sub(" ", text))).split()
    # The word before a number says what it numbers, as in "chapter 3".
    pairs = pairwise([*words, ""])
    return " ".join(word for word, after in pairs if own_words(word) - _DOCUMENT_WORDS or after[:1].isdigit())


def says_summarise(text: str) -> bool:
    """Whether the text asks for a summary outright, whatever its subject."""
    return len(text) <= _MAX_CHARACTERS and _SUMMARISE.search(text) is not None


def asks_to_retell(text: str) -> bool:
    """Whether a request for a summary leaves it room to go through the document from start to end."""
    return _SHORT_SUMMARY.search(text) is None


def event_beside(text: str) -> tuple[str, int] | None:
    """For "What happened after ...?", the event and 1. With "before", the event and -1."""
    match = _BESIDE_EVENT.search(text) if len(text) <= _MAX_CHARACTERS else None
    return None if match is None else (match[2], 1 if match[1].lower() == "after" else -1)


def events_in(text: str) -> list[str]:
    """The two events of a question on which of them came first. Empty for any other."""
    matches = (each.fullmatch(text) for each in _TWO_EVENTS if len(text) <= _MAX_CHARACTERS)
    return next((list(match.groups()) for match in matches if match and all(map(own_words, match.groups()))), [])


def queries_in(text: str) -> list[str]:
    """What to search for one turn: each of its events or questions."""
    return events_in(text) or questions_in(text)


def is_vague(text: str) -> bool:
    """Whether a turn needs the one before it to say what it is about."""
    num_own = len(own_words(text))
    return not num_own or (num_own < INDEPENDENT_WORDS and _has_any(_lowered(text), _PRONOUNS))


def may_go_on(text: str) -> bool:
    """Whether a turn could go on from the one before, as "And on Sundays?" and "I work in Leeds" do."""
    words = _lowered(text)
    return len(own_words(text)) <= 1 or _has_any(words, _PRONOUNS) or _has_any(words[:2], _OPENERS)


def _has_any(words: list[str], cues: str) -> bool:
    return not set(cues.split()).isdisjoint(words)


def _lowered(text: str) -> list[str]:
    """The words in lower case. A word in capitals is a name, such as "IT"."""
    return [word if word.isupper() and len(word) > 1 else word.lower() for word in re.findall(r"\w+", text)]


def questions_in(text: str) -> list[str]:
    """The separate questions of one turn, or else the whole turn. A vague question is joined to the one before it."""
    if len(text) > _MAX_CHARACTERS:
        return [text]
    questions: list[str] = []
    for piece in filter(str.strip, _BETWEEN_QUESTIONS.split(text)):
        if questions and (is_vague(piece) or not own_words(questions[-1])):
            questions[-1] += f" {piece}"
        else:
            questions.append(piece)
        if len(questions) > MAX_QUESTIONS:
            return [text]
    return questions if len(questions) > 1 else [text]


def form_of(question: str) -> Form:
    """What kind of answer the wording asks for. The cues are English, and any other question counts as a fact."""
    if len(question) > _LONGEST_QUESTION:
        return "free"
    is_general = is_small_talk(question) or says_summarise(question) or not own_words(question)
    if is_general or summary_subject(question) == "":
        return "free"
    if _STEPS.search(question):
        return "steps"
    if _FREE.search(question):
        return "free"
    if len(questions_in(question)) > 1:
        return "several"
    return "yes or no" if _YES_OR_NO.search(question) and not _ASKS_WHICH.search(question) else "fact"


def instructed(question: str, form: Form, *, has_list: bool) -> str:
    """The question with an instruction on how to answer. has_list says whether its evidence has several steps."""
    if form == "free":
        return question
    form = "fact" if form == "steps" and not has_list else form  # The model would make up a list.
    language = "" if is_english(question) else ", in the language of the question"
    return f"Question: {question}\n{_INSTRUCTIONS[form]}{language}."
