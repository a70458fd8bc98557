"""Word families: a word together with its inflections.

Each word is linked to every base form that it could have as a noun, verb or adjective. That sometimes joins
unrelated words ("car", "cares"), which only makes their family less rare; it never separates a word from an inflection.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from spacy.language import Language

_PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")
_NOT_IN_WORDNET = {"people": "person", "dice": "die", "shorn": "shear"}
_EXTRA_SUFFIX_RULES = [("ied", "y"), ("ves", "fe"), ("'s", ""), ("’s", "")]


def find_word_families(vocabulary: list[str], nlp: "Language") -> np.ndarray:
    """Group words into families, by union-find over their base forms.

    Args:
        vocabulary: The distinct lower-cased words.
        nlp: A pipeline from `load_model`, for its lemmatizer tables and stop words.

    Returns:
        For each word, the index in `vocabulary` of its family's first word.
    """
    lemmatizer = _Lemmatizer(nlp.get_pipe("lemmatizer").lookups)  # type: ignore[attr-defined]
    parent: dict[str, str] = {}

    def find_root(word: str) -> str:
        while (ancestor := parent.get(word, word)) != word:
            parent[word] = word = parent.get(ancestor, ancestor)
        return word

    for word in vocabulary:
        for variant in _extract_variants(word, nlp.Defaults.stop_words):
            for base in lemmatizer.iter_base_forms(variant):
                parent[find_root(base)] = find_root(word)
    first_indices: dict[str, int] = {}
    return np.array(
        [first_indices.setdefault(find_root(word), index) for index, word in enumerate(vocabulary)], np.int32
    )


def _extract_variants(token: str, stop_words: set[str]) -> set[str]:
    """Return `token`, its NFKC form without format characters, and its embedded words ("giraffe" in "giraffe(s")."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", token) if unicodedata.category(c) != "Cf")
    return {token, visible, *(set(re.findall(r"\w{3,}", visible)) - stop_words)}


class _Lemmatizer:
    """WordNet's irregular forms and suffix rules, from spaCy's lemmatizer tables."""

    def __init__(self, lookups: Any) -> None:
        rules, irregular, lemmas = (lookups.get_table(f"lemma_{name}") for name in ("rules", "exc", "index"))
        self.irregular = [irregular[part] for part in _PARTS_OF_SPEECH]
        self.rules = [*rules["noun"], *rules["verb"], *_EXTRA_SUFFIX_RULES]
        self.comparative_rules = [*rules["adj"], ("ier", "y"), ("iest", "y")]
        self.adjectives = set(lemmas["adj"])
        self.two_letter_lemmas = {word for part in ("noun", "verb") for word in lemmas[part] if len(word) == 2}

    def iter_base_forms(self, word: str) -> Iterator[str]:
        for table in self.irregular:
            yield from table.get(word, ())
        yield _NOT_IN_WORDNET.get(word, word)
        yield from (
            base for base in _apply_suffix_rules(word, self.rules) if len(base) > 2 or base in self.two_letter_lemmas
        )
        yield from (base for base in _apply_suffix_rules(word, self.comparative_rules) if base in self.adjectives)


def _apply_suffix_rules(word: str, rules: list) -> Iterator[str]:
    for suffix, replacement in rules:
        if word.endswith(suffix):
            yield (base := word.removesuffix(suffix) + replacement)
            if suffix != "s" and re.search(r"([^aeiou])\1$", base):  # "blogging"
                yield base[:-1]
