"""What kind of thing a user has said, told from its words alone. Most of the cues are English."""

import re

from kvpack.retrieval.words import words_of

MAX_QUESTIONS = 4  # The most questions of one turn that get a search of their own.
_MAX_CHARACTERS = 1000  # A longer turn, such as a pasted letter, is taken as one question.
_SHORT_WORDS = 3
_INDEPENDENT_WORDS = 3  # With this many words of its own, a question that has a pronoun may still name its subject.

_SMALL_TALK = re.compile(
    r"""(?ix) (?: \W* (?:
        thanks? | thank\ you | thx | cheers | much\ appreciated | hi | hello | hey | how\ are\ you | (?:good)?bye
      | good\ (?:morning|afternoon|evening|night) | see\ you | have\ a\ (?:good|nice|great)\ \w+ | sorry | never\ mind
      | ok(?:ay)? | great | good | nice | cool | perfect | awesome | excellent | wonderful | fine | alright
      | got\ it | i\ see | understood | noted | (?:that\ )?makes\ sense
      | (?:that|this) (?:['’]s|\ is|\ was)? (?:\ very|\ really)? \ (?:all|clear|great|helpful|useful|helps|helped)
      | danke(?:\ schön)? | vielen\ dank | hallo | merci(?:\ beaucoup)? | bonjour | (?:muchas\ )?gracias | hola
      | grazie | ciao | obrigad[oa] | спасибо | привет | 谢谢你? | 你好 | ありがとう\w* | こんにちは
    ) (?: \W+ (?: a\ lot | (?:so|very)\ much | again | there | for\ (?:your|the|all\ the)\ \w+ | for\ now ) )*
    \b )++ \W*"""
)
_SUMMARY = re.compile(
    r"""(?ix) \b(?:
        summar(?:y|i[sz]\w+) | sum\b.{0,20}\bup | overview | outline | recap | gist | synopsis | tl;?dr | plot | retell
      | (?:main|key|important|major)\ (?:points?|ideas?|themes?|topics?|findings?|takeaways?|events?|messages?)
      | what(?:['’]s|\ is|\ are)\b(?=.{0,60}\babout\W*$) | what\ happens\ in | what\ does(?=.{0,60}\bcover\W*$)
      | zusammenfass\w+ | fass\w*\b.{0,30}\bzusammen | résum\w+ | resum(?:e|en|ir)\b(?=\ (?:est|el|la|de))
    )\b | 总结 | 概括 | 摘要 | 要約"""
)
_THROUGHOUT = re.compile(
    r"(?i)\b(?:throughout (?:the|this)|(?:the|this) (?:whole|entire)) (?:story|book|text|document)\b"
)
_PRONOUN = re.compile(
    r"""(?ix) \bit\b(?!\ (?:is\ )?(?:allowed|permitted|possible|necessary|required|ok|okay|true)\ (?:to|that)\b)
      | \b(?: its | they | them | their | he | him | his | she | her | too | else | instead | same | former | latter
            | those | these | this | that(?=\W*$) )\b
      | \b(?:is|was|does|did|will|would|can|could|of|for|about|to|on|in|with|by|after|before|from|do|explain)\ that\b
      | ^\W*that\b | \b(?:there|then|so)\W*$"""
)
_BARE_THE = re.compile(r"(?i)\W*(?:what|who)(?:['’]s| is| are| was| were) the \w+\W*")
_CONTINUATION = re.compile(r"(?i)\W*(?:and|but|or|so|also|even|only|except|what (?:about|if)|how about|und|et|y|а)\b")
_QUESTION_WORD = "who|whom|whose|what|when|where|which|why|how|is|are|do|does|did|can"
_BETWEEN_QUESTIONS = re.compile(
    rf"(?i)(?<=[?？])\s*|\n+|;\s*|(?:(?<=\w\w\w\.)\s|,?\s(?:and|also)\s+)(?=(?:{_QUESTION_WORD})\b)"
)
_BETWEEN_SUBJECTS = re.compile(r"(?i)\s(?:and|or|than|versus|vs\.?|compared? (?:to|with)|differs? from)\s+")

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
_DOCUMENT_WORDS = frozenset(
    words_of(
        """article book chapter content contract doc document entire everything file folder list manual page paper
        pdf provide quick report story text thing whole das den dies dieses dokument ce cet cette le el la de este esto
        documento texto texte 一下 这篇 文章 文档 内容 请"""
    )
)


def is_small_talk(text: str) -> bool:
    """Whether the text is only thanks, a greeting or the like."""
    return len(text) < 200 and _SMALL_TALK.fullmatch(text) is not None


def own_words(text: str) -> set[str]:
    """The words that could name a subject."""
    return set(words_of(text)) - _ASKING_WORDS


def summary_subject(text: str) -> str | None:
    """What a request for a summary wants summarised, which is empty for "this". None for any other text."""
    if len(text) > _MAX_CHARACTERS:
        return None
    if _THROUGHOUT.search(text):
        return ""
    rest, count = _SUMMARY.subn(" ", text)
    if not count:
        return None
    named = [word for word in rest.split() if not word.isdigit() and own_words(word) - _DOCUMENT_WORDS]
    return " ".join(named)


def has_pronoun(text: str) -> bool:
    """Whether the text may point to an earlier turn, by a pronoun or as "What was the outcome?" does."""
    return (_PRONOUN.search(text) or _BARE_THE.fullmatch(text)) is not None


def is_question(text: str) -> bool:
    """Whether the text asks for something, as against telling something such as "I work part-time"."""
    return "?" in text or "？" in text or re.match(r"(?i)\W*(?:i|i['’]\w+|my|we|our|no|yes)\b", text) is None


def is_vague(question: str) -> bool:
    """Whether a question needs the one before it to say what it is about."""
    num_own = len(own_words(question))
    return not num_own or (num_own < _INDEPENDENT_WORDS and _PRONOUN.search(question) is not None)


def is_fragment(text: str) -> bool:
    """Whether the text goes on from an earlier turn without being a whole question, as "And on Sundays?" does."""
    is_short = len(text.split()) <= _SHORT_WORDS and len(words_of(text)) <= _SHORT_WORDS
    is_whole = re.match(r"(?i)\W*(?:(?:who|what|where|when) )?(?:is|are|was|were|do|does|can) \w", text)
    return _CONTINUATION.match(text) is not None or (is_short and not is_whole)


def questions_in(text: str) -> list[str]:
    """The separate questions of one turn, or the turn alone. One that leans on the one before stays with that one."""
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


def subjects_in(question: str) -> list[str]:
    """The two sides of a question that may compare or list two subjects. Otherwise nothing."""
    sides = _BETWEEN_SUBJECTS.split(question)
    return sides if len(sides) == 2 and all(map(own_words, sides)) else []
