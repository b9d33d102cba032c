"""Text analysis: tokenization, stop words and stemming. It mirrors the analyzer in the mapping of an engine index."""

import json
import threading
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from importlib.resources import files

import regex
import Stemmer

from es_acg.errors import InvalidInputError

DEFAULT_LANGUAGES = ("en",)
# The token between two words that were not adjacent: in different tags or clauses, or around a stop word.
PHRASE_BOUNDARY = "|"
# The number of an image's words that are stored for the concept graph. Text search indexes all of them.
MAX_STORED_WORDS = 160

_MAX_WORD_LENGTH = 40
_LANGUAGES = json.loads(files("es_acg.mappings").joinpath("languages.json").read_bytes())
_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}ー]"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_CJK}]"
_TOKEN = regex.compile(
    rf"({_CJK}+)|(?:\b(?:[cdjlmnst]|qu)['’])?(\p{{Emoji_Presentation}}|{_LETTER}+)(?:['’]s\b)?|[^\s\-_'’]",
    regex.VERSION1,
)
_LATIN_MARKS = regex.compile(r"(?<=\p{Latin})\p{M}+")
_LATIN_FOLDING = str.maketrans({"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "đ": "d", "ð": "d", "ł": "l", "ı": "i"})


class Analyzer:
    """A thread-safe text analyzer.

    Args:
        languages: ISO 639-1 codes. The stemmers of several languages are applied in sequence.
    """

    def __init__(self, languages: Sequence[str]) -> None:
        for code in languages:
            if code not in _LANGUAGES:
                raise InvalidInputError(f"Unknown language {code!r}. Use one of: {', '.join(_LANGUAGES)}.")
        rules = [_LANGUAGES[code] for code in languages]
        self.stemmer_names: list[str] = [rule["stemmer"] for rule in rules if rule["stemmer"]]
        self.stop_words = frozenset(word for rule in rules for word in rule["stop"].split())
        self._tokenize_cached = lru_cache(2**15)(self._tokenize_chunk)  # The pattern is slow, and most words recur.
        self._thread_local = threading.local()  # A Snowball stemmer is not thread-safe.

    def tokenize(self, text: str, *, cjk_unigrams: bool = False) -> list[str]:
        """Split `text` into lowercase words, with `PHRASE_BOUNDARY` in place of punctuation and stop words.

        Chinese, Japanese and Korean give character bigrams, and with `cjk_unigrams` the single characters too.
        """
        tokens: list[str] = []
        for chunk in unicodedata.normalize("NFKC", text).lower().split(" "):
            tokenize_chunk = self._tokenize_cached if len(chunk) <= _MAX_WORD_LENGTH else self._tokenize_chunk
            tokens += tokenize_chunk(chunk, cjk_unigrams)
        return tokens

    def stem_words(self, words: Iterable[str]) -> list[str]:
        """Return the stem of each of `words`. Inflections, and spellings with and without accents, share a stem."""
        if not hasattr(self._thread_local, "stemmers"):
            # A cache size of 0, because PyStemmer's cache is slower than stemming.
            self._thread_local.stemmers = [Stemmer.Stemmer(name, 0) for name in self.stemmer_names]
        stems = [word if word.isascii() else _fold_accents(word) for word in words]
        for stemmer in self._thread_local.stemmers:
            stems = stemmer.stemWords(stems)
        return stems

    def extract_terms(self, text: str, *, cjk_unigrams: bool = False) -> list[str]:
        """Return the stems of `text` that a search matches on. `cjk_unigrams` is as in `tokenize`."""
        tokens = self.tokenize(text, cjk_unigrams=cjk_unigrams)
        return self.stem_words(token for token in tokens if token != PHRASE_BOUNDARY)

    def build_token_string(self, texts: Iterable[str]) -> str:
        """Return the first words of `texts` in their stored form, such as `golden retriever | beach | dogs`."""
        tokens = [PHRASE_BOUNDARY]
        for text in texts:
            for token in [*self.tokenize(text[: MAX_STORED_WORDS * 25]), PHRASE_BOUNDARY]:
                if token != PHRASE_BOUNDARY or tokens[-1] != PHRASE_BOUNDARY:
                    tokens.append(token[:_MAX_WORD_LENGTH])
            if len(tokens) > 2 * MAX_STORED_WORDS:
                break
        word_positions = [position for position, token in enumerate(tokens) if token != PHRASE_BOUNDARY]
        last_position = max(word_positions[:MAX_STORED_WORDS], default=0)
        return " ".join(tokens[1 : last_position + 1])

    def _tokenize_chunk(self, chunk: str, cjk_unigrams: bool) -> list[str]:
        tokens = []
        for cjk_text, word in _TOKEN.findall(chunk):
            if len(cjk_text) > 1:
                tokens += [cjk_text[start : start + 2] for start in range(len(cjk_text) - 1)]
                if cjk_unigrams:
                    tokens += cjk_text
            elif word in self.stop_words:
                tokens.append(PHRASE_BOUNDARY)
            else:
                tokens.append(cjk_text or word or PHRASE_BOUNDARY)
        return tokens


@cache
def get_analyzer(languages: tuple[str, ...] = DEFAULT_LANGUAGES) -> Analyzer:
    """Return the shared analyzer for `languages`."""
    return Analyzer(languages)


def normalize_language_codes(languages: Sequence[str] | None) -> tuple[str, ...]:
    """Return the sorted, distinct ISO 639-1 codes of `languages`, which may be written like `en-GB` or `DE`.

    Raises:
        InvalidInputError: A language is not supported.
    """
    if isinstance(languages, str):
        languages = [languages]
    codes = tuple(sorted({code.lower().replace("_", "-").partition("-")[0] for code in languages or ()}))
    get_analyzer(codes)
    return codes


def _fold_accents(word: str) -> str:
    unmarked: str = _LATIN_MARKS.sub("", unicodedata.normalize("NFD", word))
    return unicodedata.normalize("NFC", unmarked).translate(_LATIN_FOLDING)
