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


def words_of(text: str) -> list[str]:
    return ANALYZER.analyze(spaced(text))


def spaced(text: str) -> str:
    """The text with spaces between the pieces of scripts that have none, ready for the analyzer."""

    def pieces(match: re.Match[str]) -> str:
        run = match[0]
        singles = [character for character in run if len(run) == 1 or "\u3400" <= character <= "\u9fff"]
        return f" {' '.join([*singles, *map(str.__add__, run, run[1:])])} "

    return _UNSPACED.sub(pieces, unicodedata.normalize("NFKC", text))
