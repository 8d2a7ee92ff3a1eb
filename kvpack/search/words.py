"""Text as the words that a search matches: in lower case, stemmed, and without the commonest."""

import re
import unicodedata

import tantivy

# Scripts without spaces are searched by pairs of characters. Han is also searched by single ones.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff]+")
_FILLERS = """a about all also am an and any are as at be been being but by can could did do does for from had has have
he her him his how i if in into is it its many me much my of on or our s she should so some t tell than that the their
them then there these they this those to us was we were what when where which who whom whose why will with would you
your 的 了 是 在 有 和 什 么 什么 哪 哪个 哪些 谁 多少 吗 呢 是什"""
ANALYZER = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(r"[\p{L}\p{M}\p{N}]+"))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.custom_stopword(_FILLERS.split()))
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)


# Short words that are common in other languages of the Latin script, and are no English words.
_FOREIGN = """der das und ist wie wer wann welche nicht ein eine den dem von mit für le les des est une du qui que
quel quelle combien el los las del cuál qué quién cuántos una por che di il della het een van wat hoe não qual uma och
är się jest"""


def is_english(text: str) -> bool:
    """A rough test, which takes a few bare words of the Latin script for English."""
    words = re.findall(r"[^\W\d_]+", text[:2000].lower())
    foreign, english = set(_FOREIGN.split()), set(filter(str.isascii, _FILLERS.split()))
    weight = sum(1 if word in foreign else len(word) if max(word) > "\u024f" else 0 for word in words)
    return weight <= 0.05 * len(words) or weight <= sum(word in english for word in words) / 2


def words_of(text: str) -> list[str]:
    return ANALYZER.analyze(spaced(text))


def spaced(text: str) -> str:
    """The text with spaces between the pieces of scripts that have none, ready for the analyzer."""

    def pieces(match: re.Match[str]) -> str:
        run = match[0]
        singles = [character for character in run if len(run) == 1 or "\u3400" <= character <= "\u9fff"]
        return f" {' '.join([*singles, *map(str.__add__, run, run[1:])])} "

    return _UNSPACED.sub(pieces, unicodedata.normalize("NFKC", text))
